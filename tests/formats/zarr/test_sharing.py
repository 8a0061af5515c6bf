"""Stores that several users write, that are made of links, or that may not be read in part."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import arraystore as ars
from arraystore.errors import DamagedError
from sharing import as_user, contents, move_into_cache, needs_root, not_shared, share, umask

DATA = np.arange(1, 81, dtype="i4").reshape(10, 8)


def make(path, kind):
    """A group with an array `x`: in one of our layouts, or zarr-python's with nested directories."""
    if kind in ("memmap", "zarr"):
        ars.convert({"x": DATA}, path, format=kind)
    else:
        filters = [zarr.codecs.TransposeCodec(order=(1, 0))] * (kind == "fallback")
        values = np.where(DATA > 16, DATA, 0)  # The first chunk has no file.
        zarr.open_group(path).create_array("x", data=values, chunks=(2, 8), filters=filters)
    return path


def change_everything(path, name):
    store = ars.open(path, "r+")
    with store["x"].locked():
        store["x"][:3] = 7
    if store["x"]._node.route != "zarr-python":
        store["x"].append(np.ones((400 if store["x"].chunks != (2, 8) else 9, 8), "i4"))
    store["x"].attrs[name] = np.full(300_000, len(name), "u1")  # which needs a side file
    store.attrs[name] = 1
    store.create_group(name).create_array("y", (4,), "i4", fill_value=3)[0] = 1


@pytest.fixture
def public():
    """A directory that other users can reach, as pytest's own cannot be."""
    os.chmod(directory := tempfile.mkdtemp(), 0o755)
    yield Path(directory)
    shutil.rmtree(directory)


@pytest.mark.parametrize("mask", [0o000, 0o077])
@pytest.mark.parametrize("kind", ["memmap", "zarr", "foreign", "fallback"])
def test_new_files_take_the_permissions_of_their_neighbours(tmp_path, kind, mask):
    share(path := make(tmp_path / "s", kind))
    with umask(mask):
        change_everything(path, "new")
        ars.convert({"g/v": DATA}, path / "converted")
    assert not_shared(path) == {}


def test_replaced_file_keeps_its_own_mode(tmp_path):
    path = make(tmp_path / "s", "foreign")
    modes = {path / "x/zarr.json": 0o640, path / "x/c/1/0": 0o600, path / "zarr.json": 0o664}
    for file, mode in modes.items():
        file.chmod(mode)
    change_everything(path, "new")
    assert {file: file.stat().st_mode & 0o777 for file in modes} == modes


@needs_root
def test_colleagues_with_strict_umasks_do_not_lock_each_other_out(public, layout):
    change_everything(make(public / "rehearsal", layout), "new")
    share(path := make(public / "s", layout))
    with umask(0o077):
        for uid in (5001, 5002):
            as_user(uid, lambda: change_everything(path, f"by{uid}"))  # noqa: B023
    assert as_user(5001, lambda: ars.open(path)["by5002/y"][...].tolist()) == [1, 3, 3, 3]
    assert not_shared(path) == {}


@needs_root
@pytest.mark.parametrize(
    ("kind", "denied"),
    [
        ("memmap", "x"),
        ("zarr", "x/c.0.0"),
        ("foreign", "x"),
        ("foreign", "x/c/1"),
        ("fallback", "x/c"),
    ],
)
def test_what_may_not_be_read_is_neither_lost_nor_fill(public, kind, denied):
    ars.convert(make(public / "s", kind), public / "rehearsal")
    share(public)
    (public / "s" / denied).chmod(0)

    def attempt():
        store = ars.open(public / "s", missing="fill")
        assert list(store) == ["x"]
        for read in (lambda: store["x"][...], lambda: ars.convert(public / "s", public / "copy")):
            with pytest.raises((PermissionError, ars.ArrayStoreError), match="Permission denied"):
                read()

    as_user(5001, attempt)


@pytest.mark.parametrize("kind", ["memmap", "zarr", "foreign", "fallback"])
def test_store_made_of_links_opens_with_follow_external(tmp_path, kind):
    expected = ars.open(path := make(tmp_path / "s", kind))["x"][...]
    move_into_cache(path, tmp_path / "cache")
    with pytest.raises(DamagedError, match="follow_external=True"):
        ars.open(path)
    np.testing.assert_array_equal(ars.open(path, follow_external=True)["x"], expected)
    np.testing.assert_array_equal(ars.open(path / "x", follow_external=True), expected)
    copy = ars.convert(path, tmp_path / "copy", follow_external=True)
    np.testing.assert_array_equal(copy["x"], expected)


@pytest.mark.parametrize(
    ("mode", "link"),
    [(0o444, os.symlink), (0o644, os.symlink), (0o444, os.link)],
    ids=["git-annex", "Hugging Face", "DVC hard links"],
)
@pytest.mark.parametrize("kind", ["memmap", "zarr", "foreign", "fallback"])
def test_writing_never_reaches_a_cached_file(tmp_path, kind, mode, link):
    before = move_into_cache(path := make(tmp_path / "s", kind), tmp_path / "cache", mode, link)
    store = ars.open(path, "r+", follow_external=True)
    changes = [lambda: store["x"].__setitem__(5, 0), lambda: store["x"].append(DATA)]
    changes += [lambda: store["x"].attrs.update(n=1), lambda: store.__delitem__("x")]
    for change in changes + [lambda: store["x"].memmap()] * (kind == "memmap"):
        with pytest.raises(PermissionError, match="dvc unprotect"):
            change()
    assert contents(tmp_path / "cache") == before
    np.testing.assert_array_equal(store["x"][2:], DATA[2:])


def test_npy_file_in_a_cache_is_not_written(tmp_path):
    (tmp_path / "s").mkdir()
    np.save(tmp_path / "s/x.npy", DATA)
    move_into_cache(tmp_path / "s", tmp_path / "cache")
    with pytest.raises(PermissionError):
        ars.open(tmp_path / "s/x.npy", "r+")


@pytest.mark.parametrize("name", ["c/1/0", "c/1", "c"])
@pytest.mark.parametrize("kind", ["foreign", "fallback"])
def test_linked_chunks_are_found_and_a_dangling_link_is_not_fill(tmp_path, kind, name):
    path = make(tmp_path / "s", kind) / "x"
    (path / name).symlink_to((path / name).rename(tmp_path / "away"))
    copy = ars.convert(path, tmp_path / "copy", follow_external=True)
    np.testing.assert_array_equal(copy[2:], DATA[2:])
    (tmp_path / "away").rename(tmp_path / "dropped")
    with pytest.raises(DamagedError, match="git annex get"):
        ars.open(path, follow_external=True)[...]
