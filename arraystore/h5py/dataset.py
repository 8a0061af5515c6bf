"""Datasets."""

import math
import os
from collections.abc import Iterator
from typing import Any, Never

import h5py
import numpy as np

from arraystore.caching import cached_property
from arraystore.errors import UnsupportedError, UsageError, WrongTypeError
from arraystore.h5py import indices, links
from arraystore.h5py.dims import DimensionManager
from arraystore.h5py.objects import (
    Forwarded,
    HLObject,
    _Call,
    kinds,
    materialised,
    no_mpi,
)
from arraystore.h5py.reader import MISSED, Reader
from arraystore.h5py.sessions import drafting
from arraystore.h5py.sessions.session import READ, WRITE, Name, Need
from arraystore.indexing.selection import Shape


class Dataset(HLObject):
    """An array in a file or store, with h5py's rules for indices and casts."""

    _called = "dataset"
    _stamp: object = None  # the session's, when `_reader` was asked for
    _reader: Reader | None = None

    chunks = Forwarded[Shape | None]()
    compression = Forwarded[str | None]()
    compression_opts = Forwarded[Any]()
    external = Forwarded[list[tuple[str, int, int]] | None]()
    fillvalue = Forwarded[Any]()
    filter_ids = Forwarded[tuple[int, ...]]()
    filter_names = Forwarded[tuple[str, ...]]()
    fletcher32 = Forwarded[bool]()
    is_scale = Forwarded[bool]()
    is_virtual = Forwarded[bool]()
    maxshape = Forwarded[tuple[int | None, ...] | None]()
    scaleoffset = Forwarded[int | None]()
    shuffle = Forwarded[bool]()

    @cached_property
    def _sources(self) -> set[str] | None:
        """For a virtual dataset, the last part of the name of each file that it maps."""
        with _Call(self, READ) as real:
            if real.id.get_offset() is not None or not real.is_virtual:
                return None
            creation = real.id.get_create_plist()
            names = map(creation.get_virtual_filename, range(creation.get_virtual_count()))
            return set(map(os.path.basename, names))

    def _need(self, need: Need) -> Need:
        """libhdf5 reads a virtual dataset from files, so their pending changes go there first."""
        if self._sources is None:
            return need._replace(native=True) if links.seeks_files(self._place.access) else need
        session = self._handle.session
        for other in list(drafting.by_path.values()):
            named = os.path.basename(other.path) in self._sources and other is not session
            if named and other.pending.journal.names:
                other.flush()
                session.reopen()
        return need._replace(native=True)

    def _using(self, need: Need = READ) -> _Call:
        return _Call(self, need if need.write else self._need(need))

    def _current_reader(self) -> Reader | None:
        handle = self._handle
        if self._stamp != handle.session.stamp() or handle.closed:
            with _Call(self, READ):
                session = handle.session
                is_virtual = (session.writable or drafting.by_path) and self._sources is not None
                self._reader = None if is_virtual else session.reader(self._place)
                self._stamp = session.stamp()
        return self._reader

    @property
    def shape(self) -> Any:
        """A tuple, or None for a dataset without a dataspace."""
        if reader := self._current_reader():
            return reader.shape
        with self._using() as real:
            return real.shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        self.resize(shape)

    @cached_property
    def dtype(self) -> np.dtype:
        with _Call(self, READ) as real:
            return real.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape or ())

    @property
    def size(self) -> int | None:
        return None if (shape := self.shape) is None else math.prod(shape)

    @property
    def nbytes(self) -> int:
        return (self.size or 0) * self.dtype.itemsize

    @property
    def dims(self) -> DimensionManager:
        return DimensionManager(self)

    def len(self) -> int:
        if not (shape := self.shape):
            raise WrongTypeError("Attempt to take len() of scalar dataset")
        return shape[0]  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self.len()

    def __iter__(self) -> Iterator[Any]:
        if not (shape := self.shape):
            raise WrongTypeError("Can't iterate over a scalar dataset")
        return map(self.__getitem__, range(shape[0]))

    def __getitem__(self, args: Any, new_dtype: np.dtype | None = None) -> Any:
        reader = self._current_reader()
        if reader is not None and new_dtype is None and (found := reader.read(args)) is not MISSED:
            return found
        return self._handle.session.read(self._place, args, new_dtype, self._need(READ))

    def __setitem__(self, args: Any, val: Any) -> None:
        self._handle.check_open()
        self._handle.check_writable()
        if self._sources and self._sources != {"."}:
            raise UnsupportedError(
                f"writing to the virtual dataset {self.name} would change other files in place; "
                "open those, and write to its sources"
            )
        val = materialised(val, self.dtype.base)
        self._handle.session.write(self._place, args, val, self._need(WRITE))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise UsageError(
                f"{copy=} was asked for, but memory allocation cannot be avoided on read"
            )
        if self.shape is None:
            raise WrongTypeError("Empty datasets have no numpy representation")
        if dtype is None or np.dtype(dtype) == self.dtype:
            return np.asarray(self[...])
        return np.asarray(self.__getitem__(..., np.dtype(dtype)))

    def read_direct(self, dest: np.ndarray, source_sel: Any = None, dest_sel: Any = None) -> None:
        """Read a selection into part of a C-contiguous array, whose type it is cast to."""
        if self.shape is None:
            raise WrongTypeError("Empty datasets have no numpy representation")
        if not (dest.flags.c_contiguous and dest.flags.writeable):
            raise WrongTypeError("Array must be C-contiguous and writable")
        key = ... if source_sel is None else source_sel
        values = np.asarray(self.__getitem__(key, None if dest.dtype == self.dtype else dest.dtype))
        indices.assign(dest, ... if dest_sel is None else dest_sel, values)

    def write_direct(
        self, source: np.ndarray, source_sel: Any = None, dest_sel: Any = None
    ) -> None:
        """Write part of a C-contiguous array to a selection."""
        if self.shape is None:
            raise WrongTypeError("Empty datasets cannot be written to")
        if not source.flags.c_contiguous:
            raise WrongTypeError("Array must be C-contiguous")
        values = source if source_sel is None else indices.select(source, source_sel)
        self[... if dest_sel is None else dest_sel] = values

    # h5py's views and its iterator ask a dataset for nothing but its public interface.

    def astype(self, dtype: Any) -> Any:
        """A view that casts as it reads."""
        return h5py.Dataset.astype(self, dtype)

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> Any:
        """A view that reads strings as `str`."""
        return h5py.Dataset.asstr(self, encoding, errors)

    def fields(self, names: str | list[str]) -> Any:
        """A view of some fields of a compound type."""
        return h5py.Dataset.fields(self, names)

    def iter_chunks(self, sel: Any = None) -> Iterator[tuple[slice, ...]]:
        """The part of a selection that lies in each chunk."""
        return h5py.Dataset.iter_chunks(self, sel)  # type: ignore[no-any-return]

    def resize(self, size: Any, axis: int | None = None) -> None:
        """Change the shape, or the length of one axis, within `maxshape`."""
        session = self._handle.session
        with self._using(WRITE._replace(settled=True)) as real:
            session.note("elements", self._place)
            real.resize(size, axis)
            session.resized(real)

    def make_scale(self, name: Name = "") -> None:
        """Make this dataset a dimension scale."""
        with self._changing("CLASS", "NAME") as real:
            real.make_scale(name)

    def virtual_sources(self) -> list[Any]:
        with self._using() as real:
            return real.virtual_sources()  # type: ignore[no-any-return]

    def refresh(self) -> None:
        """See what another process has flushed since the file was opened."""
        self._handle.check_open()
        self._handle.session.refresh(self._place)

    def flush(self) -> None:
        """Put the pending changes of the whole file into it."""
        self._handle.flush()

    @property
    def collective(self) -> Never:
        raise no_mpi("collective")


kinds[h5py.Dataset] = Dataset
