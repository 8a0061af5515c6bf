"""Filters, chunk tables and holes: read as h5py reads them, and restored on export."""

import multiprocessing
import operator
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import arraystore as ars
from hdf5_oracle import (
    allocated_chunks,
    assert_carried,
    assert_same_file,
    filters_of,
    there_and_back,
)
from hdf5_samples import TEXT, libhdf5

SIGNAL = (np.sin(np.arange(60 * 40) / 30) * 1000).reshape(60, 40)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "original.h5"


def create(file, name, values, chunks, prepare):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_chunk(chunks)
    prepare(creation)
    kind, space = h5t.py_create(values.dtype), h5s.create_simple(values.shape)
    dataset = h5py.Dataset(h5d.create(file.id, name.encode(), kind, space, creation))
    dataset[...] = values
    return dataset


LOSSLESS = {
    "gzip": {"compression": "gzip", "compression_opts": 7, "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip", "compression_opts": ("nn", 8)},
    "scale-offset of integers": {"scaleoffset": 0},
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bitshuffle zstd": hdf5plugin.Bitshuffle(cname="zstd", clevel=5),
    "blosc": hdf5plugin.Blosc("zstd", 3, hdf5plugin.Blosc.BITSHUFFLE),
    "blosc snappy": hdf5plugin.Blosc("snappy"),
    "blosc2": hdf5plugin.Blosc2("lz4"),
    "bzip2": hdf5plugin.BZip2(),
    "fcidecomp": hdf5plugin.FciDecomp(),
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(5),
    **({"htj2k": hdf5plugin.Htj2k()} if hasattr(hdf5plugin, "Htj2k") else {}),  # from version 7
}
LOSSY = {
    "scale-offset": {"scaleoffset": 1},
    "ZFP": hdf5plugin.Zfp(accuracy=0.5),
    "SZ": hdf5plugin.SZ(absolute=0.5),
    "SZ3": hdf5plugin.SZ3(absolute=0.5),
    "SPERR": hdf5plugin.Sperr(absolute=0.5),
    "Blosc2": hdf5plugin.Blosc2(filters=hdf5plugin.Blosc2.TRUNC_PREC),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless_filter_is_read_and_restored_with_its_settings(path, layout, name):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=SIGNAL.astype("i2"), chunks=(16, 32), **LOSSLESS[name])
    _, copy = assert_carried(path, layout)
    with h5py.File(path) as want, h5py.File(copy) as got:
        assert got["x"]._filters == want["x"]._filters


@pytest.mark.parametrize("name", LOSSY)
def test_lossy_filter_is_dropped_with_a_warning_and_no_value_changes(path, name):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=SIGNAL.astype("f4"), chunks=(30, 40), **LOSSY[name])
    with pytest.warns(UserWarning, match=rf"/x is written without .*\({name}\)"):
        _, copy = there_and_back(path, "memmap")
    assert_same_file(copy, path, storage=False)


def test_nbit_filter_is_restored(path, layout):
    with h5py.File(path, "w") as file:
        kind, creation = h5t.STD_I16LE.copy(), h5p.create(h5p.DATASET_CREATE)
        kind.set_precision(12)
        creation.set_chunk((16, 16))
        creation.set_filter(h5py.h5z.FILTER_NBIT)
        h5d.create(file.id, b"x", kind, h5s.create_simple(SIGNAL.shape), creation)
        file["x"][...] = SIGNAL.astype("i2")
    assert_carried(path, layout)


def test_chunks_that_skipped_their_filters_read_as_in_h5py(path, layout):
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", data=np.arange(30), chunks=(10,), compression="gzip")
        data.id.write_direct_chunk((10,), np.arange(100, 110).tobytes(), filter_mask=1)
        file.create_dataset("tiny", data=np.arange(4), **hdf5plugin.Blosc())
        noise = np.random.default_rng(0).integers(256, size=4000).astype("u1")
        file.create_dataset("noise", data=noise, chunks=(1000,), **hdf5plugin.Blosc())
    assert_carried(path, layout)


def test_filters_in_an_unusual_order_and_unfiltered_edges_read_as_in_h5py(path, layout):
    def checksum_first(creation):
        creation.set_fletcher32()
        creation.set_shuffle()
        creation.set_deflate(3)

    def plain_edges(creation):
        creation.set_deflate(3)
        libhdf5("H5Pset_chunk_opts", creation, 2)

    with h5py.File(path, "w", libver="latest") as file:
        create(file, "order", SIGNAL, (7, 9), checksum_first)
        create(file, "edges", SIGNAL, (7, 9), plain_edges)
    assert_carried(path, layout)


def test_variable_length_data_keeps_its_filters(path, layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=["a", "bc"] * 50, dtype=TEXT, compression="lzf", shuffle=True)
    assert_carried(path, layout)


def test_plugin_filter_is_read_in_a_spawned_worker(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("blosc", data=SIGNAL, **hdf5plugin.Blosc())
        file.create_dataset("lz4", data=SIGNAL, **hdf5plugin.LZ4())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for array in ars.open(path).values():
            np.testing.assert_array_equal(
                pool.submit(operator.getitem, array, 7).result(), SIGNAL[7]
            )


def test_all_datasets_with_an_unknown_filter_are_refused_at_once_with_a_way_past(path):
    with h5py.File(path, "w") as file:
        file["b1"] = file["fine"] = [1]
        for name in ("a/odd", "b[1]"):
            odd = file.create_dataset(name, (4,), "u1", compression=305, allow_unknown_filter=True)
            odd.id.write_direct_chunk((0,), b"data")
    with pytest.raises(
        ars.ArrayStoreError, match=r"(?s)/a/odd: .*305 \(LZO\).*/b\[1\]: "
    ) as caught:
        ars.convert(path, path.with_suffix(".zarr"))
    assert os.listdir(path.parent) == [path.name]
    with pytest.raises(ars.ArrayStoreError, match="305"):
        ars.open(path)["a/odd"][0]
    advice = ["a/odd", "b[[]1]"]
    assert f"exclude={advice}" in str(caught.value)
    assert list(ars.convert(path, path.with_suffix(".zarr"), exclude=advice)) == ["a", "b1", "fine"]


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_damaged_chunk_is_an_error_naming_its_dataset_and_nothing_is_published(path, compression):
    with h5py.File(path, "w") as file:
        for name in ("first", "second", "third"):
            file.create_dataset(name, data=SIGNAL // 100, chunks=(20, 40), compression=compression)
        chunk = file["second"].id.get_chunk_info(1)
    with open(path, "r+b") as raw:
        raw.seek(chunk.byte_offset)
        raw.write(b"\xff" * 40)
    with pytest.raises(ars.ArrayStoreError, match="second"):
        ars.convert(path, path.with_suffix(".zarr"))
    assert not path.with_suffix(".zarr").exists()


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_kind_of_chunk_index_is_read_and_keeps_its_holes(path, layout, libver, user_block):
    limits = [(60, 40), (None, 40), (60, None), (None, None), (90, 70), (90, None)]
    with h5py.File(path, "w", libver=libver, userblock_size=user_block) as file:
        for number, maxshape in enumerate(limits):
            options = {"chunks": (16, 9), "maxshape": maxshape, "compression": "gzip"}
            file.create_dataset(f"full {number}", data=SIGNAL, **options)
            holes = file.create_dataset(f"holes {number}", SIGNAL.shape, "f8", **options)
            holes[20:30, 10:20] = holes[50:, :3] = 5
        file.create_dataset("single", data=SIGNAL, chunks=SIGNAL.shape)
        create(file, "implicit", SIGNAL, (16, 9), lambda c: c.set_alloc_time(h5d.ALLOC_TIME_EARLY))
        file["contiguous"] = SIGNAL
    store, copy = there_and_back(path, layout)
    with h5py.File(path) as want, h5py.File(copy) as got:
        for name, dataset in want.items():
            for root in (store, ars.open(path), got):
                np.testing.assert_array_equal(root[name][...], dataset[...], err_msg=name)
            if dataset.chunks:
                assert got[name].id.get_num_chunks() == dataset.id.get_num_chunks(), name


def test_hole_reads_as_the_fill_value_and_written_zeros_stay_zeros(path, layout):
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", (8,), "i4", chunks=(2,), fillvalue=-1)
        data.attrs["_FillValue"] = np.int32(-9999)
        data[2:] = [0, 0, 5, 6, -1, -1]
    store, copy = assert_carried(path, layout)
    assert store["x"][:].tolist() == [-1, -1, 0, 0, 5, 6, -1, -1]
    with h5py.File(copy) as file:
        assert allocated_chunks(file["x"]) == {(2,), (4,), (6,)}


def disk_use(directory):
    return sum(entry.stat().st_blocks * 512 for entry in directory.rglob("*"))


@pytest.mark.parametrize(
    ("format", "shape", "chunks", "fill"),
    [
        ("zarr", (10**7, 10**6), (100, 100), -1),
        ("zarr", (2**40,), (1024,), 0),
        ("memmap", (2**33,), (1024,), 0),
    ],
)
def test_huge_sparse_array_stays_sparse(path, format, shape, chunks, fill):
    corners = [tuple(n * k // 4 - 1 for n in shape) for k in range(1, 5)]
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", shape, "i2", chunks=chunks, fillvalue=fill)
        file.create_dataset("unwritten", shape, "i2", fillvalue=fill)
        for corner in corners:
            data[corner] = 7
    store, copy = there_and_back(path, format)
    assert disk_use(path.with_suffix(".zarr")) < 64 << 20 and copy.stat().st_size < 1 << 20
    assert ars.verify(path, store).ok and ars.verify(store, copy).ok
    with h5py.File(copy) as file:
        assert file["x"].id.get_num_chunks() == 4 and not file["unwritten"].id.get_storage_size()
        for array in (file["x"], store["x"]):
            assert [array[corner] for corner in [(0,) * len(shape), *corners]] == [fill, 7, 7, 7, 7]


@pytest.fixture
def mixed(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("gzip", data=SIGNAL // 50, chunks=(7, 9), compression="gzip")
        file.create_dataset("holes", (60, 40), "i4", chunks=(8, 8), fillvalue=3)[9, 9] = 1
        file.create_dataset("rows", (50,), ("f4", (3,)))[...] = np.ones((50, 3))
        file.create_dataset("text", data=["a", "b"] * 20, dtype=TEXT)
        file.create_dataset("unwritten", (60, 40), "i4", fillvalue=3)
        file["plain"], file["scalar"], file["null"] = SIGNAL // 50, 1, h5py.Empty("i4")
        file["empty"] = np.zeros((0, 4))
    return path


@pytest.mark.parametrize(
    ("compression", "numbers"),
    [("none", []), ("gzip:6", [1]), ("zstd", [32015]), ("blosc", [32001]), ("blosc-zstd", [32001])],
)
def test_compression_replaces_the_filters_of_an_export(mixed, compression, numbers):
    copy = mixed.with_name("out.h5")
    ars.export(mixed, copy, compression=compression)
    assert_same_file(copy, mixed, storage=False)
    with h5py.File(copy) as file:
        assert filters_of(file["gzip"]) == filters_of(file["plain"]) == numbers
        assert (file["plain"].id.get_storage_size() < SIGNAL.nbytes) == bool(numbers)
        assert file["gzip"].chunks == (7, 9) and file["holes"].id.get_num_chunks() == 1


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [((5, 10), (5, 10)), ((500, -1), (60, 40)), ("columns", (60, 1)), ({"gzip": (2, 3)}, (2, 3))],
)
def test_chunks_replaces_the_chunks_of_an_export(mixed, chunks, expected):
    copy = mixed.with_name("out.h5")
    ars.export(mixed, copy, chunks=chunks)
    assert_same_file(copy, mixed, storage=False)
    with h5py.File(copy) as file:
        assert (file["gzip"].chunks, file["gzip"].compression) == (expected, "gzip")


@pytest.mark.parametrize("name", LOSSLESS)
def test_filter_either_suits_new_chunks_or_is_dropped_with_a_warning(path, name):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=SIGNAL.astype("i2"), chunks=(16, 32), **LOSSLESS[name])
    copy = path.with_name("out.h5")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ars.export(path, copy, chunks=(50, 3))
    assert_same_file(copy, path, storage=False)
    with h5py.File(path) as want, h5py.File(copy) as got:
        assert filters_of(got["x"]) == ([] if said else filters_of(want["x"]))
