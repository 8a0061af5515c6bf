"""Storage that Hypothesis makes up. Read in place, converted and exported, it equals h5py."""

import math
import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p
from hypothesis import given, settings
from hypothesis import strategies as st

import arraystore as ars
from hdf5_oracle import there_and_back

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "fletcher32": True},
    {"compression": "lzf"},
    dict(hdf5plugin.Zstd()),
]
INDEXES = [
    "contiguous", "B-tree 1", "single chunk", "implicit", "fixed array", "extensible array", "B-tree 2"
]  # fmt: skip
DTYPES = st.sampled_from(["<i4", ">i2", "<f8", "u1"])
LAYOUTS = st.sampled_from(["zarr", "memmap"])


def new_file(draw, path, index):
    old = index == "B-tree 1" or (index == "contiguous" and draw(st.booleans()))
    bounds = ["earliest", ("v108", "v108")] if old else ["latest", ("v110", "v110")]
    user_block = draw(st.sampled_from([0, 512, 2048]))
    return h5py.File(path, "w", libver=draw(st.sampled_from(bounds)), userblock_size=user_block)


def shapes(rank, most=9):
    return st.tuples(*[st.integers(1, most)] * rank)


def box_in(draw, shape):
    starts = [draw(st.integers(0, n - 1)) for n in shape]
    return tuple(
        slice(at, draw(st.integers(at + 1, n)), draw(st.sampled_from([1, 1, 2, 3])))
        for at, n in zip(starts, shape, strict=True)
    )


def chunking(draw, shape, index):
    """Options for which libhdf5 chooses this index, in the format of HDF5 1.10."""
    unlimited = {"extensible array": 1, "B-tree 2": 2}.get(index, 0)
    axes = draw(st.permutations(range(len(shape))))[:unlimited]
    room = st.just(0) if index == "single chunk" else st.sampled_from([0, 5])
    limits = tuple(None if axis in axes else n + draw(room) for axis, n in enumerate(shape))
    chunks = (
        shape if index == "single chunk" else tuple(map(min, shape, draw(shapes(len(shape), 4))))
    )
    creation = h5p.create(h5p.DATASET_CREATE)
    if index == "implicit" or draw(st.integers(0, 4)) == 4:
        creation.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    filters = {} if index == "implicit" else draw(st.sampled_from(FILTERS))
    return {"maxshape": limits, "chunks": chunks, "dcpl": creation, **filters}


def write_dataset(draw, file, name, dtype, index):
    shape = draw(shapes(draw(st.integers(1 + (index == "B-tree 2"), 3))))
    options = {"fillvalue": draw(st.sampled_from([None, 7]))}
    if index != "contiguous":
        options |= chunking(draw, shape, index)
    dataset = file.create_dataset(name, shape, dtype, **options)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    for step in draw(st.lists(st.sampled_from(["write", "fill", "resize", "skip"]), max_size=5)):
        if step == "resize" and dataset.chunks:
            dataset.resize([draw(st.integers(1, n or 12)) for n in dataset.maxshape])
        elif step == "skip" and dataset.compression:
            box, chunks = box_in(draw, dataset.shape), dataset.chunks
            corner = [s.start // n * n for s, n in zip(box, chunks, strict=True)]
            raw = random.integers(10, 99, chunks).astype(dtype).tobytes()
            mask = (1 << dataset.id.get_create_plist().get_nfilters()) - 1
            dataset.id.write_direct_chunk(corner, raw, filter_mask=mask)
            break  # A later write could meet the chunk's old mask in libhdf5's cache.
        else:
            box = ... if step == "fill" else box_in(draw, dataset.shape)
            dataset[box] = random.integers(10, 99, np.empty(dataset.shape)[box].shape)
    return dataset


def assert_as_h5py(draw, path):
    with h5py.File(path) as file:
        expected = file["x"][...]
    in_place = ars.open(path)["x"]
    rows = draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=4))
    for key in (box_in(draw, expected.shape), rows, rows[0], ...):
        np.testing.assert_array_equal(in_place[key], expected[key], strict=True)
    store, copy = there_and_back(path, draw(LAYOUTS))
    np.testing.assert_array_equal(store["x"][...], expected, strict=True)
    with h5py.File(copy) as file:
        np.testing.assert_array_equal(file["x"][...], expected, strict=True)


@pytest.mark.parametrize("index", INDEXES)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_generated_storage_equals_h5py(index, data):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "original.h5")
        with new_file(data.draw, path, index) as file:
            write_dataset(data.draw, file, "x", data.draw(DTYPES), index)
        assert_as_h5py(data.draw, path)


def place_for(draw, lengths, shape):
    """A strided box with these lengths, or with as many elements in one row."""
    lengths = [n for n in lengths if n > 1]
    if draw(st.integers(0, 5)) == 5 and math.prod(lengths) <= shape[0]:
        lengths = [math.prod(lengths)]
    while len(lengths) < len(shape):
        lengths.insert(draw(st.integers(0, len(lengths))), 1)
    box = []
    for length, room in zip(lengths, shape, strict=True):
        step = draw(st.integers(1, min(3, room // length)))
        start = draw(st.integers(0, room - 1 - (length - 1) * step))
        box.append(slice(start, start + (length - 1) * step + 1, step))
    return tuple(box)


@given(st.data())
def test_generated_virtual_dataset_equals_h5py(data):
    draw, shape = data.draw, (14, 14, 14)
    with tempfile.TemporaryDirectory() as directory:
        path, dtype = Path(directory, "original.h5"), draw(DTYPES)
        layout = h5py.VirtualLayout(shape, dtype)
        for number in range(draw(st.integers(1, 3))):
            index = draw(st.sampled_from(INDEXES))
            with new_file(draw, path.with_name(f"{number}.h5"), index) as file:
                own = dtype if draw(st.integers(0, 5)) < 5 else draw(DTYPES)
                extent = write_dataset(draw, file, "part", own, index).shape
            source = h5py.VirtualSource(f"{number}.h5", "part", extent)
            box = box_in(draw, extent) if draw(st.booleans()) else ...
            taken = source if box is ... else source[box]
            layout[place_for(draw, np.empty(extent)[box].shape, shape)] = taken
        with h5py.File(path, "w", libver="latest") as file:
            file.create_virtual_dataset("x", layout, draw(st.sampled_from([None, 3])))
        assert_as_h5py(draw, path)
