"""Storage that Hypothesis makes up. Read in place, converted and exported, it equals h5py."""

import math
import tempfile
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from h5py import h5d, h5p
from hypothesis import given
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
FILES = st.fixed_dictionaries(
    {
        "libver": st.sampled_from(["latest", "earliest", ("v110", "v110"), ("v108", "v108")]),
        "userblock_size": st.sampled_from([0, 512, 2048]),
    }
)
DTYPES = st.sampled_from(["<i4", ">i2", "<f8", "u1"])
LAYOUTS = st.sampled_from(["zarr", "memmap"])


def shapes(rank, most=9):
    return st.tuples(*[st.integers(1, most)] * rank)


def box_in(draw, shape):
    starts = [draw(st.integers(0, n - 1)) for n in shape]
    return tuple(
        slice(at, draw(st.integers(at + 1, n)), draw(st.sampled_from([1, 1, 2, 3])))
        for at, n in zip(starts, shape, strict=True)
    )


def write_dataset(draw, file, name, dtype):
    """The choice of limits, chunks and allocation time decides which chunk index it gets."""
    shape = draw(shapes(draw(st.integers(1, 3))))
    options = {"fillvalue": draw(st.sampled_from([None, 7]))}
    if draw(st.integers(0, 5)) < 5:
        limits = tuple(draw(st.sampled_from([n, None, n + 5])) for n in shape)
        chunks = tuple(map(min, shape, draw(shapes(len(shape), 4) | st.just(shape))))
        creation = h5p.create(h5p.DATASET_CREATE)
        if draw(st.integers(0, 4)) == 4:
            creation.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        options |= {"maxshape": limits, "chunks": chunks, "dcpl": creation}
        options |= draw(st.sampled_from(FILTERS))
    dataset = file.create_dataset(name, shape, dtype, **options)
    random = np.random.default_rng(draw(st.integers(0, 99)))
    for step in draw(st.lists(st.sampled_from(["write", "fill", "resize", "skip"]), max_size=5)):
        if step == "resize" and dataset.chunks:
            dataset.resize([draw(st.integers(1, n or 12)) for n in dataset.maxshape])
        elif step == "skip" and dataset.compression:
            corner = [s.start // n * n for s, n in zip(box_in(draw, dataset.shape), chunks)]  # noqa: B905
            raw = random.integers(10, 99, chunks).astype(dtype).tobytes()
            mask = (1 << dataset.id.get_create_plist().get_nfilters()) - 1
            dataset.id.write_direct_chunk(corner, raw, filter_mask=mask)
            break  # libhdf5 goes on to mistake this chunk's mask if it is written again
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


@given(st.data())
def test_generated_storage_equals_h5py(data):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "original.h5")
        with h5py.File(path, "w", **data.draw(FILES)) as file:
            write_dataset(data.draw, file, "x", data.draw(DTYPES))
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
            with h5py.File(path.with_name(f"{number}.h5"), "w", **draw(FILES)) as file:
                own = dtype if draw(st.integers(0, 5)) < 5 else draw(DTYPES)
                extent = write_dataset(draw, file, "part", own).shape
            source = h5py.VirtualSource(f"{number}.h5", "part", extent)
            box = box_in(draw, extent) if draw(st.booleans()) else ...
            taken = source if box is ... else source[box]
            layout[place_for(draw, np.empty(extent)[box].shape, shape)] = taken
        with h5py.File(path, "w", libver="latest") as file:
            file.create_virtual_dataset("x", layout, draw(st.sampled_from([None, 3])))
        assert_as_h5py(draw, path)
