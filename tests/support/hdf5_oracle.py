"""Judge HDF5 files, and what arraystore reads from them, with h5py alone."""

import itertools
from contextlib import suppress

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
from h5py import h5s

import arraystore as ars


def assert_same_values(got, want, same_reference=None):
    """Values are alike in type, shape and bits. `same_reference` judges each pair of references."""
    if isinstance(want, h5py.Reference):
        assert bool(got) == bool(want)
        if want:
            same_reference(got, want)
        return
    assert type(got) is type(want)
    if not isinstance(want, np.ndarray | np.generic):
        assert got == want
        return
    assert got.shape == want.shape
    assert got.dtype.names == want.dtype.names
    if want.dtype.names:
        for name in want.dtype.names:
            assert_same_values(got[name], want[name], same_reference)
        return
    assert got.dtype == want.dtype
    if want.dtype.hasobject:
        for left, right in zip(got.flat, want.flat, strict=True):
            assert_same_values(left, right, same_reference)
    elif want.dtype.char in "gG":  # their padding is arbitrary
        np.testing.assert_array_equal(got, want)
    else:
        assert got.tobytes() == want.tobytes()


def filters_of(dataset):
    creation = dataset.id.get_create_plist()
    return [creation.get_filter(i)[0] for i in range(creation.get_nfilters())]


def allocated_chunks(dataset):
    found = set()
    if None in dataset.maxshape[1:]:  # libhdf5 lists these chunks in the wrong places.
        axes = (range(0, n, step) for n, step in zip(dataset.shape, dataset.chunks, strict=True))
        for corner in itertools.product(*axes):
            with suppress(OSError, RuntimeError):
                dataset.id.read_direct_chunk(corner)
                found.add(corner)
        return found
    dataset.id.chunk_iter(lambda chunk: found.add(chunk.chunk_offset))
    return found


def raw_bytes(dataset):
    kind = dataset.id.get_type()
    raw = np.zeros(dataset.shape, f"V{kind.get_size()}")
    dataset.id.read(h5s.ALL, h5s.ALL, raw, kind)
    return raw.tobytes()


class _Walk:
    """Walks two files in step along links, references and named types, pairing their objects."""

    def __init__(self, original, copy, storage):
        self.original, self.copy, self.storage = original, copy, storage
        self.pairs = {}

    def objects(self, got, want):
        if want.id in self.pairs or got.id in self.pairs:
            assert self.pairs.get(want.id) == got.id, f"{want.name} is not linked as it was"
            return
        self.pairs[want.id], self.pairs[got.id] = got.id, want.id
        try:
            assert type(got) is type(want)
            self.attributes(got.attrs, want.attrs)
            if isinstance(want, h5py.Group):
                self.groups(got, want)
            elif isinstance(want, h5py.Dataset):
                self.datasets(got, want)
            else:
                assert got.id.equal(want.id)
        except AssertionError as error:
            error.add_note(f"in {want.name!r}")
            raise

    def types(self, got, want):
        assert got.equal(want)
        assert got.committed() == want.committed()
        if want.committed():
            self.objects(h5py.Datatype(got), h5py.Datatype(want))

    def references(self, got, want):
        self.objects(self.copy[got], self.original[want])
        if isinstance(want, h5py.RegionReference):
            assert_same_values(self.copy[got][got], self.original[want][want], self.references)

    def attributes(self, got, want):
        assert list(got) == list(want)
        for name in want:
            self.types(got.get_id(name).get_type(), want.get_id(name).get_type())
            assert_same_values(got[name], want[name], self.references)

    def groups(self, got, want):
        assert list(got) == list(want)
        for name in want:
            raw = name if isinstance(name, bytes) else name.encode()
            kind = want.id.links.get_info(raw).type
            assert got.id.links.get_info(raw).type == kind
            if kind == h5py.h5l.TYPE_HARD:
                self.objects(got[name], want[name])
            else:
                assert got.id.links.get_val(raw) == want.id.links.get_val(raw)

    def datasets(self, got, want):
        self.types(got.id.get_type(), want.id.get_type())
        assert (got.shape, got.maxshape) == (want.shape, want.maxshape)
        if self.storage:
            assert (got.chunks, filters_of(got)) == (want.chunks, filters_of(want))
            if want.chunks:
                assert allocated_chunks(got) <= allocated_chunks(want)
        try:
            dtype = want.dtype
        except (TypeError, ValueError):
            assert raw_bytes(got) == raw_bytes(want)
            return
        assert h5py.check_string_dtype(got.dtype) == h5py.check_string_dtype(dtype)
        assert_same_values(got[()], want[()], self.references)
        stated = [d.id.get_create_plist().fill_value_defined() for d in (got, want)]
        assert stated[0] == stated[1]
        if stated[1] == h5py.h5d.FILL_VALUE_USER_DEFINED:
            assert_same_values(got.fillvalue, want.fillvalue, self.references)


def assert_same_file(copy, original, storage=True):
    """With `storage`, chunks, filters and holes must be alike too."""
    with h5py.File(original, "r") as want, h5py.File(copy, "r") as got:
        size = want.userblock_size
        assert got.userblock_size == size
        assert copy.read_bytes()[:size] == original.read_bytes()[:size]
        _Walk(want, got, storage).objects(got["/"], want["/"])


def assert_reads_as_h5py(root, original):
    """Every attribute and dataset under an arraystore group gives what h5py gives."""
    with h5py.File(original, "r") as file:
        seen = set()

        def same_reference(got, want):
            assert type(root[got]).__name__ in _KINDS[type(file[want])]
            if isinstance(want, h5py.RegionReference):
                assert_same_values(root[got][got], file[want][want], same_reference)
            if file[want].name is not None:
                assert file[got.path.encode("utf-8", "surrogateescape")] == file[want]

        def visit(got, want):
            if want.id in seen:
                return
            seen.add(want.id)
            assert list(got.attrs) == list(map(_text, want.attrs))
            for name in want.attrs:
                assert_same_values(got.attrs[_text(name)], want.attrs[name], same_reference)
            if isinstance(want, h5py.Group):
                assert list(got) == list(map(_text, want))
                for name in want:
                    raw = name if isinstance(name, bytes) else name.encode()
                    if want.id.links.get_info(raw).type == h5py.h5l.TYPE_HARD:
                        visit(got[_text(name)], want[name])
            elif isinstance(want, h5py.Dataset):
                keys = [(), -1, slice(1, None, 2), [0]] if want.shape and want.size else [()]
                for key in keys:
                    if np.size(np.empty(want.shape or ())[key]) or key == ():
                        assert_same_values(got[key], want[key], same_reference)

        visit(root, file["/"])


_KINDS = {h5py.Group: "Group", h5py.Dataset: "Array", h5py.Datatype: "NamedType"}


def _text(name):
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else name


def there_and_back(original, layout, **options):
    """Convert and export a file. Return the store, and the path of the export."""
    store = ars.convert(original, original.with_suffix(".zarr"), format=layout, **options)
    copy = original.with_name("exported.h5")
    ars.export(store, copy)
    return store, copy


def assert_carried(original, layout):
    """A file reads alike in place and in a store, comes back the same, and `verify` agrees."""
    store, copy = there_and_back(original, layout)
    assert_same_file(copy, original)
    assert_reads_as_h5py(ars.open(original), original)
    assert_reads_as_h5py(store, original)
    assert ars.verify(original, store).problems == []
    assert ars.verify(store, copy).problems == []
    return store, copy
