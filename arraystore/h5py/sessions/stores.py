"""A store behind h5py's interface. Changes reach it at once, so nothing is ever pending."""

import errno
import os
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, cast

import h5py
import numpy as np

from arraystore import opening
from arraystore.array import Array
from arraystore.errors import NoSuchFileError, UnsupportedError, UsageError
from arraystore.formats import suffixes
from arraystore.formats.zarr import editing
from arraystore.formats.zarr.group import ZarrGroup
from arraystore.group import Group
from arraystore.h5py import elements
from arraystore.h5py.reader import StoreReader
from arraystore.h5py.sessions import mirror
from arraystore.h5py.sessions.drafting import Drafting, open_unlocked
from arraystore.h5py.sessions.pending import State, random_name
from arraystore.h5py.sessions.session import (
    READ,
    WRITE,
    Exclusive,
    Name,
    Need,
    Options,
    Place,
    Real,
    Session,
    keep_for_next_task,
    text,
)
from arraystore.indexing.selection import whole_box
from arraystore.jobs.copy.api import convert
from arraystore.model import dtypes
from arraystore.model.nodes import ArrayNode, join_path
from arraystore.storage.backends import scratch_directory
from arraystore.storage.location import Location


class StoreSession(Session):
    """A store that is only read. Each process makes a skeleton of its own."""

    is_store = True
    follows_links = False  # the skeleton lies elsewhere, so relative names would not work from it
    _store: Group | None = None

    @property
    def store(self) -> Group:
        if self._store is None:
            found = opening.open(self.path, "r+" if self.writable else "r")
            if not isinstance(found, Group) or found["/"] != found:
                raise UnsupportedError(
                    f"{self.path} is not the root group of a store; open it with arraystore.open"
                )
            self._store = found
        return self._store

    @property
    def root(self) -> ZarrGroup:
        node = self.store._node
        if not isinstance(node, ZarrGroup):
            raise UnsupportedError(f"{self.path} is neither HDF5 nor a store; use arraystore.open")
        return node

    def using(self, need: Need = READ) -> AbstractContextManager[object]:
        return Exclusive()

    def _open(self) -> h5py.File:
        with scratch_directory() as directory:
            mirror.make_skeleton(self.root, path := directory / "skeleton.h5")
            self.lineage = random_name()
            return h5py.File(path, "r", **self.options)

    def _node_of(self, real: Real) -> ArrayNode | None:
        path = self.path_of(real)
        return None if path is None else cast(ArrayNode, self.store._node.find(path))

    def reader(self, place: Place) -> StoreReader | None:
        """None if the elements lie in the skeleton: references, or a dataset yet to be named."""
        real = self.bind(place)
        if (found := self._readers.get(place.address)) is None:
            node = None if real.shape is None else self._node_of(real)
            if node is None or dtypes.has_references(node.dtype):
                return None
            found = self._keep(place, StoreReader(real, Array(node)))
        assert isinstance(found, StoreReader)
        return found

    def read(self, place: Place, key: Any, dtype: np.dtype | None, need: Need) -> Any:
        with self.using():
            if reader := self.reader(place):
                return elements.read(reader.array, self.bind(place), key, dtype)
            return self.bind(place).__getitem__(key, new_dtype=dtype)

    def refresh(self, place: Place) -> None:
        self._store = None
        self.release()

    def revived(self) -> None:
        keep_for_next_task(self)


class WritableStoreSession(Drafting, StoreSession):
    """The skeleton is the draft, which all processes share. Elements are written outside its lock."""

    _kept_mirror: mirror.Mirror | None = None

    def _begin(self, mode: str, options: Options) -> None:
        self._store = self._kept_mirror = None
        self._restart(State(draft="whole"))
        draft, absent = self.pending.draft, self.path.is_vacant()
        if absent and mode == "r+":
            raise NoSuchFileError(errno.ENOENT, os.strerror(errno.ENOENT), self.path)
        if absent or mode == "w":
            h5py.File(draft, "w", **options).close()
            with warnings.catch_warnings():  # Mode "w" is meant to remove the members.
                warnings.filterwarnings("ignore", "replacing ")
                convert(draft, self.path, overwrite=True, workers=1)
        else:
            editing.forget_moves(self.root)
            mirror.make_skeleton(self.root, draft)
            h5py.File(draft, mode, **options).close()  # which checks the arguments

    def _open(self) -> h5py.File:
        return open_unlocked(self.pending.draft, "r+" if self._writing else "r", self.options)

    def _end(self, keep: bool = False) -> None:
        super()._end()

    @property
    def _mirror(self) -> mirror.Mirror:
        self._kept_mirror = self._kept_mirror or mirror.Mirror(self.root, self.pending.blocks)
        self._kept_mirror.skeleton = self.file
        return self._kept_mirror

    def _changed_elsewhere(self) -> None:
        self._kept_mirror = None

    def _node_of(self, real: Real) -> ArrayNode | None:
        path = self.path_of(real)
        return cast(ArrayNode, self._mirror.find(path)) if path else self._mirror.deleted(real)

    @contextmanager
    def _following(self) -> Iterator[None]:
        """If the store cannot follow a change, the skeleton no longer describes it."""
        try:
            yield
        except BaseException:
            self._spoil()
            raise
        finally:
            self._forget_readers()

    def _path(self, group: Real, name: Name) -> str | None:
        start = "/" if text(name).startswith("/") else self.path_of(group)
        return None if start is None else posixpath.join(start, text(name))

    @contextmanager
    def linking(self, group: Real, name: Name | None) -> Iterator[None]:
        path = None if name is None else self._path(group, name)
        new = path and self._mirror.first_missing(path)
        try:
            yield
        finally:  # even a call that fails may have made the groups on the way
            if new and self.file.get(new.encode(errors="surrogateescape"), getlink=True):
                self._add(new)

    def _add(self, path: str) -> None:
        if self.pending.journal.of("kept"):  # An array that was set aside may be coming back.
            self._forget_readers()
        try:
            self._mirror.add(path)
        except BaseException:
            with self._following():
                del self.file[path.encode(errors="surrogateescape")]
                if not self._mirror.first_missing(path):
                    self._mirror.remove(path)
            raise

    @contextmanager
    def unlinking(self, group: Real, name: Name, moved_to: Name | None = None) -> Iterator[None]:
        path = self._path(group, name)
        new_path = None if moved_to is None else self._path(group, moved_to)
        if moved_to is not None and (path is None) != (new_path is None):
            raise UnsupportedError(
                "in a store, link a group that has no name before moving members"
            )
        if (
            path
            and new_path
            and f"{posixpath.normpath(new_path)}/".startswith(f"{posixpath.normpath(path)}/")
        ):
            raise UsageError(f"cannot move {path} into itself")
        held = self._held() if path and not new_path else []
        yield
        with self._following():
            if path and new_path:
                self._mirror.move(path, new_path)
            elif path:
                for real, old_path in held:
                    if self.path_of(real) is None:
                        self._set_aside(real, old_path)
                self._mirror.remove(path)

    def _held(self) -> list[tuple[Real, str]]:
        """The objects that have a name and to which this process has handles, with their paths."""
        found = {}
        for place in list(self.places):
            with suppress(UsageError):  # Another process has deleted it.
                found[place.address] = self.bind(place)
        return [(real, path) for real in found.values() if (path := self.path_of(real))]

    def _set_aside(self, real: Real, old_path: str) -> None:
        """As in h5py, a deleted object works for as long as there is a handle to it."""
        members = [(old_path, real)]
        if isinstance(real, h5py.Group):
            real.visititems(
                lambda name, each: members.append((join_path(old_path, text(name)), each))
            )
        for path, member in members:
            if isinstance(member, h5py.Dataset):
                self._keep_alive(member)
                self._mirror.set_aside(path, member)

    def changed_attributes(self, real: Real, *names: Name) -> None:
        if path := self.path_of(real):
            with self._following():
                self._mirror.copy_attributes(path, names)

    def resized(self, real: Real) -> None:
        if (node := self._node_of(real)) is not None:
            with self._following():
                self._mirror.resize(node, real)

    def note(self, *change: object) -> None:  # type: ignore[override]
        """Nothing is pending, so there is nothing to record."""

    def write(self, place: Place, key: Any, value: Any, need: Need) -> None:
        with self.using(READ):
            if reader := self.reader(place):
                assignment = elements.prepare_write(reader.array, self.bind(place), key, value)
        if reader is None:
            self._write_to_skeleton(place, key, value)
        elif assignment:
            reader.array[assignment[0]] = assignment[1]

    def _write_to_skeleton(self, place: Place, key: Any, value: Any) -> None:
        with self.using(WRITE):
            real = self.bind(place)
            real[key] = value
            if (path := self.path_of(real)) and (box := elements.bounds(real, key)) is not None:
                with self._following():
                    self._mirror.copy_elements(path, box + whole_box(real.dtype.shape))


def is_store(path: Location) -> bool:
    """Whether a path is a store, or is named like one that is yet to be made."""
    return path.is_dir() if path.is_reachable() else suffixes.named_kind(path) == "zarr"
