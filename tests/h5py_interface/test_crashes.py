"""An HDF5 file is as of its last flush, whatever happens to the program that has it open."""

import itertools
import os
import pickle
import shutil
import warnings

import h5py
import numpy as np
import pytest

import arraystore as ars
import arraystore.h5py as ours
from fault_injection import KILLED, fault_at, in_child, watching

OLD, NEW = {"x": [0, 1, 2, 3]}, {"x": [0, 9, 2, 3], "y": [5]}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    with h5py.File(tmp_path / "data/a.h5", "w") as f:
        f.create_dataset("x", data=OLD["x"], chunks=(2,), compression="gzip")
    return tmp_path / "data/a.h5"


def contents(path):
    with h5py.File(path) as f:
        return {name: dataset[...].tolist() for name, dataset in f.items()}


def test_after_a_kill_the_file_is_as_last_flushed_and_the_next_open_names_what_was_pending(path):
    def killed():
        f = ours.File(path, "r+")
        f["y"] = [5]
        f["x"][1] = 9
        f.flush()
        f["x"][0] = -1
        f["lost"] = [1]
        os._exit(KILLED)

    assert in_child(killed) == KILLED
    assert contents(path) == NEW
    for mode in ("r", "r+"):
        with pytest.warns(UserWarning, match="pending changes to /x, /lost are not in it"):
            ours.File(path, mode).close()
    assert contents(path) == NEW and os.listdir(path.parent) == ["a.h5"]


@pytest.mark.parametrize("kind", ["torn", "fail"])
def test_a_fault_at_any_call_leaves_the_old_file_or_the_new(path, kind, tmp_path):
    def attempt(number):
        calls, strike = [], fault_at(number, kind)

        def before(call):
            if not call.changes_nothing or (kind == "fail" and call.name == "sync"):
                calls.append(call)
                strike(call)

        try:
            with watching(path.parent, before), ours.File(path, "r+") as f:
                f["x"][1] = 9
                f["y"] = [5]
        except OSError:
            return "failed"
        return "unharmed" if len(calls) <= number else "closed"

    original, seen = shutil.copy(path, tmp_path / "original.h5"), []
    for number in itertools.count():
        outcome = in_child(lambda number=number: attempt(number))
        seen.append(found := contents(path))
        if outcome in ("closed", "unharmed"):
            assert found == NEW
        else:  # A call that raises still lets `with` close the file, as in h5py.
            assert found in (OLD, NEW) or (outcome == "failed" and found == {"x": NEW["x"]})
        with warnings.catch_warnings(), watching(path.parent):
            warnings.simplefilter("ignore")
            ours.File(path, "r+").close()
        assert contents(path) == found
        if outcome == "unharmed":
            break
        shutil.copy(original, path)
    assert OLD in seen and NEW in seen[:-1]


def test_a_worker_killed_in_a_write_leaves_the_file_as_it_was(path):
    def die_in_a_write(f):
        def before(call):
            if call.name == "pwrite" and call.data.startswith(b"\x89HDF"):
                os._exit(KILLED)

        with watching(path.parent, before):
            f["y"] = [5]

    f = ours.File(path, "r+")
    assert in_child(lambda: die_in_a_write(f)) == KILLED
    with pytest.raises(ars.ArrayStoreError, match="killed part way"):
        f.close()
    assert contents(path) == OLD


@pytest.mark.parametrize("shared", [False, True])
def test_only_what_is_touched_is_copied_until_the_flush(path, shared):
    with h5py.File(path, "r+") as f:
        f["large"] = np.ones((2000, 1000), "f4")
    before = path.read_bytes()
    with ours.File(path, "r+") as f:
        (pickle.loads(pickle.dumps(f)) if shared else f)["large"][1000] = 2
        hidden = [p for p in path.parent.rglob("*") if p != path]
        assert sum(p.stat().st_blocks * 512 for p in hidden) < len(before) / 10
        assert path.read_bytes() == before
    assert ars.open(path)["large"][999:1002, -1].tolist() == [1, 2, 1]


def test_a_file_that_was_not_changed_is_not_replaced(path):
    before = path.stat()
    with ours.File(path, "r+") as f:
        assert f["x"][1] == 1
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_file_that_something_else_has_replaced_is_not_overwritten(path):
    f = ours.File(path, "r+")
    f["y"] = [5]
    with h5py.File(path.with_name("b.h5"), "w") as other:
        other["theirs"] = [1]
    os.rename(path.with_name("b.h5"), path)
    with pytest.raises(ars.ArrayStoreError, match="by something else"):
        f.close()
    assert contents(path) == {"theirs": [1]}


def test_a_private_file_stays_private_and_a_link_to_it_stays_a_link(path):
    path.chmod(0o600)
    (link := path.with_name("link.h5")).symlink_to(path)
    with ours.File(link, "r+") as f:
        f["y"] = [5]
        assert not any(p.stat().st_mode & 0o077 for p in path.parent.iterdir())
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and "y" in contents(path)
