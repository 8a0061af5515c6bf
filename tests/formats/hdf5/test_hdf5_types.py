"""Every kind of HDF5 type, shape and attribute goes through a store and back."""

import ctypes
import json

import h5py
import numpy as np
import pytest
import zarr
from h5py import h5a, h5d, h5s, h5t

import arraystore as ars
from hdf5_oracle import assert_carried, assert_same_file, raw_bytes, there_and_back
from hdf5_samples import TEXT, TYPES, libhdf5, objects, put_attribute, put_dataset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "original.h5"


def write_raw(file, name, kind, data):
    values = np.frombuffer(data, f"V{kind.get_size()}")
    space = h5s.create_simple(values.shape)
    h5d.create(file.id, name.encode(), kind, space).write(h5s.ALL, h5s.ALL, values, kind)
    h5a.create(file.id, name.encode(), kind, space).write(values, kind)


@pytest.mark.parametrize("name", TYPES)
def test_type_is_carried_in_datasets_and_attributes(path, layout, name):
    dtype, rng = TYPES[name], np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        put_dataset(file, "plain", dtype, (5, 2), rng)
        put_dataset(file, "chunked", dtype, (7,), rng, chunks=(3,), compression="gzip")
        put_dataset(file, "scalar", dtype, (), rng)
        file.create_dataset("unwritten", (3,), np.dtype(dtype))
        for label, shape in {"scalar": (), "many": (2, 3), "null": None}.items():
            put_attribute(file, label, dtype, shape, rng)
    assert_carried(path, layout)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_zarr_python_reads_an_array_of_every_type(path, layout):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, dtype in TYPES.items():
            put_dataset(file, name, dtype, (5, 2), rng)
            put_dataset(file, f"scalar {name}", dtype, (), rng)
        file["null"], file["not utf-8"] = h5py.Empty("f4"), objects([b"\xff"], TEXT)
        file.create_dataset("empty", (4, 0), "i2")
        names, numbers = sorted(file), file["big-endian int"][...]
    ars.convert(path, path.with_suffix(".zarr"), format=layout)
    arrays = {name: a[...] for name, a in zarr.open_group(path.with_suffix(".zarr")).arrays()}
    assert sorted(arrays) == names
    np.testing.assert_array_equal(arrays["big-endian int"], numbers)


def changed(kind, **settings):
    kind = kind.copy()
    for name, value in settings.items():
        getattr(kind, f"set_{name}")(*(value if isinstance(value, tuple) else (value,)))
    return kind


def odd_types():
    quad = changed(
        h5t.IEEE_F64LE, size=32, precision=256, fields=(255, 236, 19, 0, 236), ebias=262143
    )
    return {
        "bitfield": (h5t.STD_B16BE, b"\x01\x02\x80\xff"),
        "tagged opaque": (changed(h5t.create(h5t.OPAQUE, 3), tag=b"maker"), b"abc\0\1\2"),
        "time": (h5t.UNIX_D32BE, bytes(range(8))),
        "12-bit": (changed(h5t.STD_U16LE, precision=12, offset=2), b"\x04\x00\xfc\x3f"),
        "3-byte": (changed(h5t.STD_I32LE, size=3), b"\1\2\3\xff\xff\xff"),
        "128-bit": (changed(h5t.STD_I64LE, size=16, precision=128), bytes(range(32))),
        "256-bit float": (quad, bytes(range(64))),
        "terminated": (changed(h5t.C_S1, size=3, strpad=h5t.STR_NULLTERM), b"ab\0abc"),
        "space padded": (changed(h5t.C_S1, size=3, strpad=h5t.STR_SPACEPAD), b"a  abc"),
    }


@pytest.mark.parametrize("name", odd_types())
def test_type_that_numpy_lacks_comes_back_byte_for_byte(path, layout, name):
    kind, data = odd_types()[name]
    with h5py.File(path, "w") as file:
        write_raw(file, "x", kind, data)
    store, copy = there_and_back(path, layout)
    with h5py.File(copy) as file:
        attribute, raw = file.attrs.get_id("x"), np.zeros(2, f"V{kind.get_size()}")
        attribute.read(raw, kind)
        assert file["x"].id.get_type().equal(kind) and attribute.get_type().equal(kind)
        assert raw_bytes(file["x"]) == raw.tobytes() == data
        if name in ("bitfield", "12-bit", "terminated", "space padded"):
            np.testing.assert_array_equal(store["x"][:], file["x"][:], strict=True)
    assert ars.verify(path, copy).ok


def test_value_that_a_narrow_type_would_clip_is_refused_on_export(path):
    with h5py.File(path, "w") as file:
        write_raw(file, "x", *odd_types()["12-bit"])
    ars.convert(path, path.with_suffix(".zarr"))
    store = ars.open(path.with_suffix(".zarr"), "r+")
    store["x"][0] = 5000
    with pytest.raises(ars.ArrayStoreError, match=r"/x.*original HDF5 type"):
        ars.export(store, path.with_name("out.h5"))


def test_scalar_empty_and_null_datasets_keep_their_shapes(path, layout):
    shapes = {"scalar": (), "empty": (0,), "hollow": (1000, 0, 0), "null": None}
    with h5py.File(path, "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "f4")
            file.create_dataset(f"{name} text", shape, TEXT)
        file.create_dataset("growing", (0, 3), "i2", maxshape=(None, 9), compression="gzip")
        file.create_dataset("widening", (2, 0), "i2", maxshape=(2, None))
        file.create_dataset("chunked and empty", (0, 3), "i2", chunks=True)
    store, _ = assert_carried(path, layout)
    assert {name: store[name].shape for name in shapes} == shapes


def test_fill_values_of_every_kind_survive(path, layout):
    record = np.array((1, 2.5), [("a", "i1"), ("b", ">f4")])
    fills = {">i2": -7, "f4": np.nan, "f8": -0.0, "c8": 1j, "?": True, "S3": b"no"}
    with h5py.File(path, "w") as file:
        for number, (dtype, fill) in enumerate((fills | {record.dtype: record}).items()):
            file.create_dataset(f"unwritten {number}", (3,), dtype, fillvalue=fill)
            holes = file.create_dataset(f"holes {number}", (6,), dtype, chunks=(2,), fillvalue=fill)
            holes[2] = np.zeros((), dtype)
        file.create_dataset("never", (4,), "i4", chunks=(2,), fillvalue=3, fill_time="never")[0] = 3
    assert_carried(path, layout)


def test_holes_among_strings_read_as_the_fill_value(path, layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("unwritten", (2,), TEXT, fillvalue="none")
        file.create_dataset("holes", (3, 5), TEXT, chunks=(2, 2), fillvalue="none")[2, 3] = "x"
    store, copy = there_and_back(path, layout)
    with h5py.File(copy, "r+") as file:  # libhdf5 fills these only in a file that it may write
        assert file["holes"].id.get_num_chunks() == 1
        for root in (store, ars.open(path), file):
            assert root["holes"][1:, 1::2].tolist() == [[b"none", b"none"], [b"none", b"x"]]
            assert root["unwritten"][1] == b"none"


def test_awkward_attributes_keep_value_type_and_shape_in_strict_json(path, layout):
    with h5py.File(path, "w", libver="latest") as file:
        for owner in (file, file.create_dataset("x", data=[1.0])):
            owner.attrs.update(
                array=np.arange(6).reshape(2, 3),
                fixed=np.bytes_("abc"),
                binary=np.bytes_(b"\xff\xfe"),
                nan=np.nan,
                infinite=[np.inf, 1],
                complex=1 + 2j,
                largest=np.uint64(2**64 - 1),
                nothing=np.zeros((0, 2)),
                blank="",
                large=np.arange(100_000),
                _nc_arraystore="a name that the store uses too",
                _FillValue=np.nan,
            )
            owner.attrs.create("not utf-8", b"\xff", dtype=TEXT)
            owner.attrs[b"name \xff"] = 1
    assert_carried(path, layout)
    for document in path.with_suffix(".zarr").rglob("zarr.json"):
        shown = json.loads(document.read_text(), parse_constant=pytest.fail)["attributes"]
        assert (shown["largest"], shown["fixed"]) == (2**64 - 1, "abc")


def test_named_types_stay_shared_and_keep_their_attributes(path, layout):
    with h5py.File(path, "w", track_order=True) as file:
        file["early"] = np.dtype([("a", "i4"), ("s", TEXT)])
        file.create_dataset("user", (2,), file["early"])
        file["types/late"] = file["early"]
        del file["early"]
        file["types/late"].attrs["meaning"] = "a record"
        file["types/row"] = np.dtype(("f4", (3,)))
        file["types/number"] = np.dtype(">i2")
        file.attrs.create("typed", 4, dtype=file["types/number"])
    store, _ = assert_carried(path, layout)
    assert store["types/number"].dtype == ">i2"


def test_type_that_lost_its_name_keeps_its_attributes(path, layout):
    with h5py.File(path, "w") as file:
        for name in "ab":
            file["type"] = np.dtype("i4")
            file["type"].attrs["unit"] = name
            file.create_dataset(name, data=[1], dtype=file["type"])
            file.create_dataset(f"{name}2", data=[2], dtype=file["type"])
            del file["type"]
    assert_carried(path, layout)


def test_user_block_creation_order_and_comments_are_kept(path, layout):
    with h5py.File(path, "w", userblock_size=1024, track_order=True) as file:
        for name in "zebra":
            file.create_dataset(name, data=np.arange(4), track_order=True)
            file.attrs[name] = file["z"].attrs[name] = 1
        file["link"] = h5py.SoftLink("z")
        inner = file.create_group("inner", track_order=True)
        for name in "the quickbrown":
            inner.require_group(name)
        file.id.set_comment(b"z", b"the first")
    with open(path, "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file")
    _, copy = assert_carried(path, layout)
    with h5py.File(copy) as file:
        assert file.id.get_comment(b"z") == b"the first"


def test_compact_dataset_stays_compact(path, layout):
    with h5py.File(path, "w") as file:
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_layout(h5d.COMPACT)
        file.create_dataset("x", data=np.arange(9), dcpl=creation)
    with h5py.File(assert_carried(path, layout)[1]) as file:
        assert file["x"].id.get_create_plist().get_layout() == h5d.COMPACT


def test_big_endian_ragged_numbers_keep_their_values(path, layout):
    kind = h5t.vlen_create(h5t.STD_I32BE)
    rows = objects([np.array([1, 2], "i4"), np.array([], "i4")], h5py.vlen_dtype("i4"))
    with h5py.File(path, "w") as file:
        dataset = h5d.create(file.id, b"x", kind, h5s.create_simple((2,)))
        dataset.write(h5s.ALL, h5s.ALL, rows, h5t.py_create(rows.dtype))
        first = file["x"][0]
    store, copy = there_and_back(path, layout)
    assert_same_file(copy, path)
    assert store["x"][0].tobytes() == first.tobytes() and len(store["x"][1]) == 0


def test_references_of_the_later_form_are_refused_by_name(path):
    later = ctypes.c_int64.in_dll(ctypes.PyDLL(h5t.__file__), "H5T_STD_REF_g")
    with h5py.File(path, "w") as file:
        space, default = h5s.create_simple((2,)), ctypes.c_int64(0)
        libhdf5("H5Dcreate1", file.id, b"x", later, space, default)
    with pytest.raises(ars.ArrayStoreError, match=r"/x: .*H5T_STD_REF"):
        ars.convert(path, path.with_suffix(".zarr"))


def test_type_nested_past_the_limit_is_refused_by_name(path):
    dtype = np.dtype("i1")
    for _ in range(34):
        dtype = np.dtype([("inner", dtype)])
    with h5py.File(path, "w") as file:
        file.create_dataset("deep", (1,), dtype)
    with pytest.raises(ars.ArrayStoreError, match=r"/deep: .*32 levels"):
        ars.convert(path, path.with_suffix(".zarr"))
