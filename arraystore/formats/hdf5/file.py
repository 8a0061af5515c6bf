"""An HDF5 file, opened on demand in each process and checked to be still the same file."""

import ctypes
import os
import weakref
from collections import deque
from typing import Any

import h5py
import numpy as np
from h5py import h5f, h5g, h5i, h5l, h5o
from h5py._objects import phil

from arraystore.caching import cached_property
from arraystore.errors import DamagedError, NoSuchFileError, StaleError, UnsupportedError, warn
from arraystore.formats.hdf5 import library, values
from arraystore.formats.hdf5.sharing import refuse_if_open_for_writing as refuse_if_open_for_writing
from arraystore.model.references import LOST, UNNAMED, Reference, is_unnamed
from arraystore.storage.cache import Cache
from arraystore.storage.files import File, is_within

# Handles are shared, so that a task which brings its own copy of a file finds it open.
_recent = Cache()
_handles: "weakref.WeakValueDictionary[tuple[int, int], Handle]" = weakref.WeakValueDictionary()
_OBJECT, _REGION = 0, 1  # H5R_OBJECT1 and H5R_DATASET_REGION1


class Handle:
    """A file that libhdf5 has open in this process, with what was learnt about it."""

    def __init__(self, identifier: Any, stamp: tuple[int, ...] = ()) -> None:
        self.id, self.stamp = identifier, stamp
        self.datasets = Cache()
        self.last: tuple[str | None, Any] = None, None

    @cached_property
    def paths(self) -> dict[int, str]:
        """The shortest path to each object, by address. libhdf5 would walk the file for each."""
        root = h5g.open(self.id, b"/")
        found, queue = {library.address(root): "/"}, deque([""])
        while queue:
            path = queue.popleft()
            group = h5g.open(self.id, library.encoded(path or "/"))
            for name, address in _hard_links(group):
                if address not in found:
                    found[address] = f"{path}/{library.decoded(name)}"
                    if h5g.get_objinfo(group, name).type == h5g.GROUP:
                        queue.append(found[address])
        return found

    def path_of(self, address: int) -> str:
        return self.paths.get(address) or f"/{UNNAMED}{address}"

    def _dereference(self, form: int, raw: np.ndarray) -> Any:
        found = library.call(
            "H5Rdereference2", self.id, library.DEFAULT, form, raw, returns=ctypes.c_int64
        )
        return h5i.wrap_identifier(found)

    def open(self, path: str) -> Any:
        start = self.id
        if is_unnamed(path):
            address, _, path = path[2:].partition("/")
            start = self._dereference(_OBJECT, np.array([int(address)], np.uint64))
        return h5o.open(start, library.encoded(path or "."))

    def reference(self, raw: int | bytes) -> Reference:
        if isinstance(raw, int):
            return Reference(self.path_of(raw)) if raw else Reference()
        if not any(raw):
            return Reference()
        buffer = np.frombuffer(raw, np.uint8)
        try:
            path = self.path_of(library.address(self._dereference(_REGION, buffer)))
            space = library.call("H5Rget_region", self.id, _REGION, buffer, returns=ctypes.c_int64)
        except OSError:
            return Reference(LOST)
        return Reference(path, values.describe_region(h5py.h5s.SpaceID(space)))


def _hard_links(group: Any) -> list[tuple[bytes, int]]:
    """Names and addresses, in one pass. Iterating over an h5py group starts anew for each name."""
    found = []

    def note(name: bytes, link: Any) -> None:
        if link.type == h5l.TYPE_HARD:
            found.append((name, link.u))

    group.links.iterate(note, info=True)
    return found


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Hdf5File:
    """Pickles as a path. `tree` is the directory within which other files may be followed."""

    def __init__(self, path: str, tree: str | None, use_map: bool = True) -> None:
        self.path, self.tree, self.use_map = path, tree, use_map
        self.stamp = _stamp(File(path).status)
        self.borrowed: Handle | None = None
        self.on_disk = True

    @classmethod
    def borrow(cls, file: h5py.File, tree: str | None) -> "Hdf5File":
        """Read through the caller's own open file, which may be in memory or open for writing."""
        if file.mode != "r":
            file.flush()
        if file.driver in ("sec2", "stdio", "direct") and os.path.isfile(file.filename):
            status = os.stat(file.filename)
            if file.driver != "sec2" or os.path.samestat(
                status, os.fstat(file.id.get_vfd_handle())
            ):
                self = cls(os.path.realpath(file.filename), tree)
                self.borrowed = Handle(file.id) if file.mode != "r" else None
                return self
        self = cls.__new__(cls)
        self.path, self.tree, self.use_map = str(file.filename), tree, False
        self.stamp = tuple(os.urandom(12))  # nothing tells when it changes, so share no caches
        self.borrowed, self.on_disk = Handle(file.id), False
        return self

    def __getstate__(self) -> dict[str, Any]:
        if not self.on_disk:
            raise UnsupportedError(
                f"{self.path} is not a plain file, so other processes cannot read it"
            )
        return {**vars(self), "borrowed": None}

    def raw(self) -> File:
        """The file for direct reads."""
        file = _recent.get((self.path, self.stamp))
        if file is not None and not file.changed():
            return file
        try:
            file = File(self.path)
        except NoSuchFileError:
            raise StaleError(f"{self.path} was moved or removed after it was opened") from None
        if file.status.st_ino == self.stamp[0] and file.status.st_size < self.stamp[1]:
            raise file.cut_short(self.stamp[1])
        if _stamp(file.status) != self.stamp:
            raise StaleError(
                f"{self.path} was changed or replaced after it was opened; open it again"
            )
        return _recent.keep((self.path, self.stamp), file)

    def handle(self) -> Handle:
        if self.borrowed is not None and (self.borrowed.id.valid or not self.on_disk):
            return self.borrowed
        status = self.raw().status
        key = status.st_dev, status.st_ino
        with phil:
            handle = _handles.get(key)
            if handle is None or handle.stamp != self.stamp:
                if handle is not None:  # libhdf5 would go on using what it cached of the old file
                    h5py.File(handle.id).close()
                handle = _handles[key] = Handle(self._open(), self.stamp)
        recent: object = _recent.get(key)
        if recent is not handle:
            _recent.keep(key, handle, 1 << 20)
        return handle

    def _open(self) -> Any:
        try:
            identifier = h5f.open(os.fsencode(self.path), h5f.ACC_RDONLY, library.private_access())
        except OSError as error:
            if "already open for write" in str(error):
                raise UnsupportedError(
                    f"{self.path} is marked as open for writing; close it first, or pass the open "
                    "h5py object instead. If its writer was killed, 'h5clear -s' removes the mark"
                ) from None
            cause = "is cut short" if "truncated file" in str(error) else "cannot be opened as HDF5"
            raise DamagedError(f"{self.path} {cause}: {error}") from None
        if not self.raw().still_named():
            raise StaleError(f"{self.path} was replaced while it was being opened; open it again")
        return identifier

    def open_object(self, path: str) -> Any:
        """Surveying an object asks for it many times in a row, so the last one stays open."""
        handle = self.handle()
        last_path, found = handle.last
        if last_path != path or not found.valid:
            found = handle.open(path)
            handle.last = path, found
        return found

    def candidates(self, name: str) -> list[str]:
        """Where libhdf5 looks for a file that this one names."""
        here = os.path.dirname(self.path)
        if os.path.isabs(name):
            return [name, os.path.join(here, os.path.basename(name))]
        return [os.path.join(here, name)]

    def locate(self, name: str) -> str | None:
        """The file that this one means by `name`, if it exists. Refuses one outside the tree."""
        found = next(filter(os.path.exists, self.candidates(name)), None)
        if found is None:
            return None
        real = os.path.realpath(found)
        if self.tree is not None and not is_within(real, self.tree):
            raise UnsupportedError(
                f"it needs {real}, which lies outside {self.tree}; to allow that, open or "
                "convert it with follow_external=True (--follow-external)"
            )
        return real

    def sibling(self, path: str) -> "Hdf5File":
        return self if path == self.path else Hdf5File(path, self.tree, self.use_map)

    def user_block(self) -> bytes:
        size = self.handle().id.get_create_plist().get_userblock()
        if not size or self.on_disk:
            return self.raw().read(0, size) if size else b""
        if os.path.isfile(self.path):
            return File(self.path).read(0, size)
        warn(f"h5py cannot reach the user block of {self.path}, so the copy has zeros there")
        return bytes(size)
