"""Whole HDF5 files, drawn at random, come back from a store the same."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hdf5_oracle import assert_carried
from hdf5_samples import SIMPLE_TYPES, objects, put_attribute, sample, write

names = st.sampled_from(["a", "A", "b", "..", "zarr.json", "c.0", "é", "CLASS"]) | st.text(
    st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=4
).filter(lambda name: name != ".")
shapes = st.lists(st.sampled_from([3, 1, 2, 5, 0]), max_size=3).map(tuple)
simple_types = st.sampled_from([np.dtype(dtype) for dtype in SIMPLE_TYPES.values()])


def record_of(members, padded):
    packed = np.dtype([(f"f{i}", *member) for i, member in enumerate(members)])
    if not padded or packed.hasobject:
        return packed
    offsets = [packed.fields[name][1] + 3 * i for i, name in enumerate(packed.names)]
    formats, size = [packed[name] for name in packed.names], packed.itemsize + 8
    return np.dtype(
        {"names": packed.names, "formats": formats, "offsets": offsets, "itemsize": size}
    )


def records(fields):
    members = st.lists(st.tuples(fields, st.sampled_from([(), (2,)])), min_size=1, max_size=3)
    return st.builds(record_of, members, st.booleans())


dtypes = st.recursive(simple_types, records, max_leaves=4)


@st.composite
def storage(draw, dtype, shape):
    if not shape or 0 in shape or draw(st.booleans()):
        return {}
    options = {
        "chunks": tuple(draw(st.integers(1, n)) for n in shape),
        "maxshape": tuple(draw(st.sampled_from([n, n + 3, None])) for n in shape),
        "compression": draw(st.sampled_from([None, "gzip", "lzf"])),
        "shuffle": draw(st.booleans()),
        "fletcher32": not dtype.hasobject and draw(st.booleans()),
    }
    return options | ({"fillvalue": draw(st.integers(0, 1))} if dtype.kind in "iuf" else {})


def add_dataset(draw, group, name, rng, committed):
    named = draw(st.sampled_from([None, *committed]))
    dtype, shape = named.dtype if named else draw(dtypes), draw(shapes | st.none())
    options = draw(storage(dtype, shape)) | {"track_order": draw(st.booleans())}
    dataset = group.create_dataset(name, shape, named or dtype, **options)
    if dataset.size and draw(st.integers(0, 5)) < 5:
        corner = tuple(draw(st.integers(0, n - 1)) for n in shape)
        rest = tuple(n - at for n, at in zip(shape, corner, strict=True))
        write(dataset, sample(dtype, rest, rng), corner)
    return dataset


def add_member(draw, made, rng):
    group = draw(st.sampled_from([each for each in made if isinstance(each, h5py.Group)]))
    name, target = draw(names), draw(st.sampled_from(made))
    if group.id.links.exists(name.encode()):
        return
    kinds = ["dataset"] * 4 + ["group", "group", "type", "hard", "soft", "dangling", "references"]
    match draw(st.sampled_from(kinds)):
        case "dataset":
            committed = [each for each in made if isinstance(each, h5py.Datatype)]
            made.append(add_dataset(draw, group, name, rng, committed))
        case "group":
            made.append(group.create_group(name, track_order=draw(st.booleans())))
        case "type":
            group[name] = draw(dtypes)
            made.append(group[name])
        case "hard":
            group[name] = target
        case "soft":
            group[name] = h5py.SoftLink(draw(st.just(target.name) | names))
        case "dangling":
            group[name] = h5py.ExternalLink("absent.h5", target.name)
        case "references":
            values = objects([target.ref, h5py.Reference()], h5py.ref_dtype)
            made.append(group.create_dataset(name, data=values))
            target.attrs["user"] = made[-1].ref


def write_tree(draw, path):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    options = {
        "libver": draw(st.sampled_from(["earliest", "latest"])),
        "track_order": draw(st.booleans()),
        "userblock_size": draw(st.sampled_from([0, 512])),
    }
    with h5py.File(path, "w", **options) as file:
        made = [file["/"]]
        for _ in range(draw(st.integers(3, 10))):
            add_member(draw, made, rng)
        for name in draw(st.lists(names, max_size=5, unique=True)):
            owner = draw(st.sampled_from(made))
            put_attribute(owner, name, draw(dtypes), draw(shapes | st.none()), rng)


@given(st.data(), st.sampled_from(["memmap", "zarr"]))
def test_any_tree_comes_back_the_same(data, layout):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "original.h5")
        write_tree(data.draw, path)
        assert_carried(path, layout)
