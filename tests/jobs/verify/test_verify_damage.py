"""`verify` names every damaged chunk and missing shard, and counts those past a screenful."""

import re

import h5py
import numpy as np
import pytest
import zarr

import arraystore as ars

VALUES = np.random.default_rng(0).integers(0, 9, (64, 500))


def flip(path, offset):
    with open(path, "r+b") as raw:
        raw.seek(offset)
        byte = raw.read(1)[0]
        raw.seek(offset)
        raw.write(bytes([byte ^ 0xFF]))


def named_rows(report):
    return [int(row) for row in re.findall(r"chunk \((\d+), 0\)", str(report))]


def damaged_store(path, rows):
    ars.convert(VALUES, path, chunks=(1, 500))
    index = np.fromfile(path / "c.0.0", "<u8", 2 * 64).reshape(64, 2)
    for offset, size in index[rows].tolist():
        flip(path / "c.0.0", offset + size // 2)
    return path


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_every_damaged_hdf5_chunk_is_named(tmp_path, compression):
    path, rows = tmp_path / "in.h5", [3, 4, 35, 63]
    with h5py.File(path, "w") as file:
        options = {"chunks": (1, 500), "compression": compression, "fletcher32": True}
        data = file.create_dataset("x", data=VALUES, **options)
        offsets = [data.id.get_chunk_info_by_coord((row, 0)).byte_offset for row in rows]
    for offset in offsets:
        flip(path, offset + 20)
    for report in (ars.verify(path), ars.verify({"x": VALUES}, path)):
        assert named_rows(report) == rows and len(report.problems) == len(rows)


def test_every_damaged_chunk_of_a_store_is_named(tmp_path):
    path = damaged_store(tmp_path / "store", [0, 1, 40])
    joined = ars.concat([VALUES[:3], ars.open(path)])
    for report in (ars.verify(path), ars.verify(VALUES, path), ars.verify(joined)):
        assert named_rows(report) == [0, 1, 40]


def test_damage_past_a_screenful_is_counted(tmp_path):
    report = ars.verify(damaged_store(tmp_path / "store", list(range(0, 64, 2))))
    assert named_rows(report) == list(range(0, 40, 2))
    assert report.problems[20:] == ["/: and 12 more damaged chunks or files"]


def test_every_missing_shard_is_named_once(tmp_path):
    group = ars.open(tmp_path / "store", "a")
    array = group.create_array("x", (2**30,), "u1", chunks=(2**16,))
    array[:: 2**28] = 1
    shards = sorted((tmp_path / "store/x").glob("c.*"))
    assert len(shards) == 4
    for shard in shards[1:]:
        shard.unlink()
    for report in (ars.verify(array), ars.verify(array, array)):
        assert sorted(re.findall(r"/: (\S+) is missing", str(report))) == list(map(str, shards[1:]))


def test_emptied_shard_of_another_writer_is_not_taken_for_fill(tmp_path):
    zarr.create_array(tmp_path / "z", data=VALUES, chunks=(1, 500), shards=(32, 500))
    (tmp_path / "z/c/1/0").write_bytes(b"")
    report = ars.verify(tmp_path / "z", tmp_path / "z")
    assert len(report.problems) == 1 and "cut short" in str(report)
