"""What a handle has cached never outlives the files that it came from."""

import json
import os
import pickle
import shutil
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import arraystore as ars
from arraystore.errors import DamagedError, StaleError
from arraystore.storage import system
from arraystore.storage.backends import locate
from arraystore.storage.local import files
from fault_injection import in_child
from fault_stores import edited
from sharing import overlay

DATA = np.arange(1, 2401, dtype="i4").reshape(300, 8)
KINDS = {"memmap": ("d", {}), "zarr": ("d", {"chunks": (2, 8)}), "npy": ("d.npy", {})}
KEYS = [0, [0, 1], [299, 0], np.s_[:2], np.s_[0, 3], np.s_[::2, 1], ...]


def assert_reads(array, expected):
    for key in KEYS * 2:
        np.testing.assert_array_equal(array[key], expected[key])


def settle():
    time.sleep(0.03)  # Nothing is cached from a file that has only just been written.


def make(directory, kind):
    name, options = KINDS[kind]
    directory.mkdir(exist_ok=True)
    ars.convert(DATA, directory / name, **options)
    settle()
    return name


@pytest.mark.parametrize("writer", ["itself", "another handle", "another process"])
@pytest.mark.parametrize("kind", KINDS)
def test_write_to_an_overlay_is_seen_by_a_handle_that_read_the_lower_layer(tmp_path, kind, writer):
    name, expected = make(tmp_path / "lower", kind), DATA.copy()
    with overlay(tmp_path / "lower") as merged:
        array = ars.open(merged / name, "r+" if writer == "itself" else "r")

        def change(action):
            if writer == "another process":
                in_child(lambda: action(ars.open(merged / name, "r+")))
            else:
                action(array if writer == "itself" else ars.open(merged / name, "r+"))

        assert_reads(array, expected)
        for number in (9, 10):
            expected[0] = number
            change(lambda target: target.__setitem__(0, number))  # noqa: B023
            assert_reads(array, expected)
            settle()
            assert_reads(array, expected)
        if kind != "npy":
            change(lambda target: target.append(DATA[:2]))
            change(lambda target: target.attrs.update(unit="m"))
            assert_reads(array, np.r_[expected, DATA[:2]])
            assert array.attrs["unit"] == "m"


def test_member_in_the_lower_layer_of_an_overlay_can_be_deleted(tmp_path):
    (tmp_path / "lower").mkdir()
    ars.convert({"g/x": DATA, "y": DATA}, tmp_path / "lower" / "s")
    with overlay(tmp_path / "lower") as merged:
        reader = ars.open(merged / "s")
        assert list(reader) == ["g", "y"]
        del ars.open(merged / "s", "r+")["g"]
        assert list(reader) == ["y"]
        assert sorted(os.listdir(merged / "s")) == ["y", "zarr.json"]


def test_copy_up_that_leaves_no_trace_on_descriptors_is_seen(tmp_path, layout, monkeypatch):
    """Needs no mount: the files are swapped for copies, and `fstat` of the old ones stands still."""
    monkeypatch.setattr(system, "is_layered", lambda fd: True)
    monkeypatch.setattr(files, "_devices", weakref.WeakValueDictionary())
    path = tmp_path / make(tmp_path, layout)
    assert_reads(array := ars.open(path), DATA)
    lower, real = {file.stat().st_ino: file.stat() for file in path.iterdir()}, os.fstat
    monkeypatch.setattr(os, "fstat", lambda fd: lower.get(real(fd).st_ino) or real(fd))
    for file in list(path.iterdir()):
        shutil.copy2(file.rename(tmp_path / file.name), file)
    writer = ars.open(path, "r+")
    writer[0] = 9
    writer.append(DATA[:1])
    assert_reads(array, np.r_[np.full((1, 8), 9), DATA[1:], DATA[:1]])


@pytest.fixture(params=[shutil.copy, os.link], ids=["cp -r", "cp -al"])
def backed_up(request, tmp_path):
    """A store of several shards that holds `-DATA`, and a function that restores `DATA`."""
    path = tmp_path / "s"
    array = ars.open(path, "a").create_array("x", (2, 8), "i4", chunks=(2, 8))
    array.resize(300)
    array[...] = DATA
    shutil.copytree(path, tmp_path / "backup", copy_function=request.param)
    array[...] = -DATA
    assert len(list(path.glob("x/c.*"))) > 1
    settle()

    def restore():
        path.rename(tmp_path / "aside")
        (tmp_path / "backup").rename(path)

    return path, restore


def test_store_swapped_for_its_backup_never_gives_shards_of_both(backed_up):
    path, restore = backed_up
    array = ars.open(path)["x"]
    np.testing.assert_array_equal(array[0], -DATA[0])
    asleep = pickle.dumps(array)
    restore()
    with pytest.raises(StaleError):
        array[...]
    if system_keeps_inode_numbers(path):
        with pytest.raises(StaleError):
            pickle.loads(asleep)[...]
    np.testing.assert_array_equal(ars.open(path)["x"], DATA)


def system_keeps_inode_numbers(path):
    return not locate(path / "zarr.json").open().layered


def test_pickled_handle_works_on_a_host_that_numbers_the_files_otherwise(backed_up, monkeypatch):
    path, restore = backed_up
    asleep = pickle.dumps(ars.open(path)["x"])
    restore()
    monkeypatch.setattr(system, "host_id", lambda: "elsewhere")
    np.testing.assert_array_equal(pickle.loads(asleep), DATA)


@pytest.mark.parametrize("name", ["zarr.json", "c.0.0"])
def test_rewrite_that_sets_the_file_time_back_is_seen(tmp_path, name):
    for directory, sign in (("a", 1), ("b", -1)):
        zarr.create_array(
            tmp_path / directory,
            data=sign * DATA,
            shards=DATA.shape,
            chunks=(2, 8),
            compressors=None,
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes={"n": 2 + sign},
        )
    settle()
    assert_reads(array := ars.open(tmp_path / "a"), DATA)
    before = (file := tmp_path / "a" / name).stat()
    file.write_bytes((tmp_path / "b" / name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert array.attrs["n"] == (1 if name == "zarr.json" else 3)
    assert_reads(array, DATA if name == "zarr.json" else -DATA)


def test_rewrite_within_one_tick_of_the_clock_is_seen(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "a", data=DATA, attributes={"n": 1})
    file = tmp_path / "a" / "zarr.json"
    status, real = file.stat(), os.fstat
    monkeypatch.setattr(files, "time", SimpleNamespace(time_ns=lambda: status.st_ctime_ns))
    monkeypatch.setattr(os, "fstat", lambda fd: status if real(fd)[1] == status[1] else real(fd))
    array = ars.open(tmp_path / "a")
    file.write_text(file.read_text().replace('"n": 1', '"n": 2'))
    assert array.attrs["n"] == 2


def test_single_rows_of_a_memmap_array_follow_another_writers_resize(tmp_path):
    assert_reads(array := ars.open(path := tmp_path / make(tmp_path, "memmap")), DATA)
    array[0]
    zarr.open_array(path, mode="r+").resize((200, 8))
    np.testing.assert_array_equal(array[-1], DATA[199])


@pytest.mark.parametrize("shape", [[200, 8], [301, 8], [300, 7]])
def test_check_reports_a_memmap_shape_that_disagrees_with_the_records(tmp_path, shape):
    ars.open(path := tmp_path / make(tmp_path, "memmap"))._node.check()
    with edited(path) as document:
        document["shape"] = shape
    with pytest.raises(DamagedError, match=r"records of .*zarr.json disagree"):
        ars.open(path)._node.check()
    np.testing.assert_array_equal(ars.open(path)[:200], DATA[:200, : shape[1]])


def test_check_tells_a_shortened_shape_from_a_shrink_of_a_sharded_array(backed_up):
    path = backed_up[0] / "x"
    text = (path / "zarr.json").read_text()
    (path / "zarr.json").write_text(json.dumps(json.loads(text) | {"shape": [2, 8]}))
    with pytest.raises(DamagedError, match="disagree"):
        ars.open(path)._node.check()
    (path / "zarr.json").write_text(text)
    zarr.open_array(path, mode="r+").resize((2, 8))
    ars.open(path)._node.check()


@pytest.mark.parametrize("version", [2, 3])
def test_empty_array_with_chunks_of_no_length_reads_and_refuses_to_grow(tmp_path, version):
    zarr.create_array(tmp_path / "a", shape=(0, 3), chunks=(1, 3), dtype="i2", zarr_format=version)
    file = tmp_path / "a" / ("zarr.json" if version == 3 else ".zarray")
    file.write_text(json.dumps(json.loads(file.read_text())).replace("[1, 3]", "[0, 3]"))
    array, empty = ars.open(tmp_path / "a", "r+"), np.empty((0, 3), "i2")
    np.testing.assert_array_equal(array[...], empty, strict=True)
    np.testing.assert_array_equal(ars.convert(array, tmp_path / "b")[...], empty, strict=True)
    with pytest.raises(ars.ArrayStoreError, match="convert"):
        array.append(np.ones((1, 3), "i2"))
