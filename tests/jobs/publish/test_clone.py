"""Changing a file through a clone."""

import os
import subprocess
import sys

import h5py
import pytest

from arraystore.errors import ArrayStoreError, StaleError
from arraystore.jobs.publish.clone import cloned, replacing
from arraystore.storage import signatures
from arraystore.storage.backends import locate
from arraystore.storage.local import cloning


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2, 3]
    return locate(tmp_path / "a.h5")


def first(path):
    with h5py.File(path) as file:
        return file["x"][0]


def change(path, value=9):
    with h5py.File(path, "r+") as file:
        file["x"][0] = value


def test_the_file_changes_only_at_the_end_and_keeps_its_mode(path, tmp_path):
    os.chmod(path, 0o640)
    os.utime(path, (1000, 1000))
    with cloned(path) as clone:
        change(clone)
        assert first(path) == 1
    assert first(path) == 9
    assert os.stat(path).st_mode & 0o777 == 0o640
    assert os.stat(path).st_mtime > 1000
    assert os.listdir(tmp_path) == ["a.h5"]


def test_an_error_leaves_the_old_file(path, tmp_path):
    with pytest.raises(ZeroDivisionError), cloned(path) as clone:
        change(clone)
        raise ZeroDivisionError
    assert first(path) == 1
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_change_by_someone_else_is_never_undone(path):
    earlier = signatures.take([path])[0]
    with pytest.raises(StaleError), cloned(path):
        change(path, 5)
    with pytest.raises(StaleError), cloned(path, earlier):
        pytest.fail("the work began")
    assert first(path) == 5


def test_a_read_only_file_is_refused(path):
    os.chmod(path, 0o444)
    with pytest.raises(PermissionError), cloned(path):
        pytest.fail("the work began")


def test_a_file_with_a_writer_is_refused(path):
    code = f"import h5py; f = h5py.File({path!r}, 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(ArrayStoreError, match="open for writing"), cloned(path):
            pytest.fail("the work began")
        writer.communicate(b"\n")
    with h5py.File(path, "r+"), pytest.raises(ArrayStoreError, match="close it"), cloned(path):
        pytest.fail("the work began")


def test_a_new_file_does_not_replace_one_that_appeared_meanwhile(tmp_path):
    with pytest.raises(StaleError), replacing(locate(tmp_path / "new")) as built:
        open(built, "w").close()
        (tmp_path / "new").write_text("theirs")
    assert (tmp_path / "new").read_text() == "theirs"


@pytest.mark.parametrize("in_kernel", [True, False])
def test_a_clone_keeps_holes(in_kernel, tmp_path, monkeypatch):
    if not in_kernel:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    old, new = tmp_path / "old", tmp_path / "new"
    with open(old, "wb") as stream:
        for offset in (5, 3 << 20):
            stream.seek(offset)
            stream.write(os.urandom(9000))
        stream.truncate(8 << 20)
    cloning.clone(locate(old), locate(new))
    assert new.read_bytes() == old.read_bytes()
    assert new.stat().st_blocks <= old.stat().st_blocks + 64
