"""An open file as the objects of the interface see it, and its plainest form: one that is only read.

Every call is made on h5py's own objects, inside `Session.using`. Between calls a session may close
libhdf5's handle and open another, so an object holds a `Place`, from which it is found again.
"""

import ctypes
import gc
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np
from h5py import h5d, h5g, h5i, h5o
from h5py._hl.dataset import open_dset
from h5py._objects import phil

from arraystore.errors import UnsupportedError, UsageError
from arraystore.formats.hdf5 import library
from arraystore.h5py.reader import Reader
from arraystore.h5py.sessions.pending import Change, random_name
from arraystore.storage.backends import descriptor_status, local
from arraystore.storage.location import Location

Name = str | bytes
Real = Any  # an object of h5py's own, which has no annotations
Options = dict[str, Any]  # arguments for h5py.File
_MOST_READERS = 16
S = TypeVar("S", bound="Session")

by_token: "weakref.WeakValueDictionary[str, Session]" = weakref.WeakValueDictionary()


class Need(NamedTuple):
    """What a call needs of the handle."""

    write: bool = False
    settled: bool = False  # it must hold every element, so none may wait in the block store
    native: bool = False  # libhdf5 will open other files, which it cannot do from an overlay


READ, WRITE = Need(), Need(write=True)


class Exclusive:
    """Holds h5py's own lock, so that there is no second lock to take in the wrong order.

    The garbage collector rests meanwhile. It may start in any thread, and freeing an object of
    h5py's takes that lock, so a helper thread that we are waiting for could otherwise block for ever.
    """

    __slots__ = ("_collecting",)

    def __enter__(self) -> None:
        phil.acquire()
        self._collecting = gc.isenabled()
        gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._collecting:
            gc.enable()
        phil.release()


@dataclass(eq=False)
class Place:
    """How to find an object. `name` is up to date only while `real` is None."""

    name: Name | None
    address: int
    lineage: str
    real: Real = None
    access: Options | None = None  # h5py's arguments for opening a dataset, such as `rdcc_nbytes`

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.name if self.real is None else self.real.name
        return Place, (name, self.address, self.lineage, None, self.access)


def text(name: Name | None) -> str:
    return library.decoded(name) if isinstance(name, bytes) else name or ""


def raw(name: Name) -> bytes:
    if not isinstance(name, Name):
        raise TypeError(f"A name should be string or bytes, not {type(name)}")
    return name if isinstance(name, bytes) else name.encode()


def high_level(identifier: Any, readonly: bool = False) -> Real:
    if isinstance(identifier, h5d.DatasetID):
        return h5py.Dataset(identifier, readonly=readonly)
    return (h5py.Group if isinstance(identifier, h5g.GroupID) else h5py.Datatype)(identifier)


def at_address(file: h5py.File, address: int) -> Real:
    """The object at an address, which the caller must know to be alive."""
    reference = np.array([address], np.uint64)
    found = library.call(
        "H5Rdereference2", file.id, library.DEFAULT, 0, reference, returns=ctypes.c_int64
    )
    return high_level(h5i.wrap_identifier(found))


class Session:
    """An HDF5 file that is only read. Its handle is safe to use after a fork."""

    writable = False
    is_store = False
    follows_links = True  # whether libhdf5 itself may be left to cross external links

    def __init__(self, path: Location, options: Options) -> None:
        self.path, self.options = path, options
        self.identity = str(path.resolved())
        self.token, self.lineage, self.openers = random_name(), "", 0
        self.places: weakref.WeakSet[Place] = weakref.WeakSet()
        self._bound: weakref.WeakSet[Place] = weakref.WeakSet()
        self._readers: dict[int, Reader] = {}
        self._file: h5py.File | None = None
        self._fileno: object = None
        self._tick = 0

    def _open(self) -> h5py.File:
        file = h5py.File(self.path.local_path(), "r", **self.options)
        status = descriptor_status(file.id.get_vfd_handle())
        self.lineage = f"{status.identity} {status.modified}"
        return file

    @property
    def file(self) -> h5py.File:
        if self._file is None:
            self._file = self._open()
        return self._file

    @property
    def fileno(self) -> object:
        """libhdf5's number for the file, which tells it from those that external links lead to."""
        if self._fileno is None:
            self._fileno = h5g.get_objinfo(self.file.id).fileno
        return self._fileno

    def using(self, need: Need = READ) -> AbstractContextManager[object]:
        """Within this block `file` and `bind` may be used, and what they give stays valid."""
        return phil  # type: ignore[no-any-return]

    def place(self, real: Real, address: int | None = None) -> Place:
        address = library.address(real.id) if address is None else address
        place = Place(None, address, self.lineage, real)
        self._bound.add(place)
        return place

    def bind(self, place: Place) -> Real:
        """h5py's object for a place."""
        if place.real is None:
            found = self._find(place, self.file)
            if found is None:
                raise UsageError(f"{text(place.name)!r} in {self.path} has been deleted")
            if place.access and (name := found.name):
                found.id.close()  # Otherwise libhdf5 would keep the settings that this one has.
                found = high_level(open_dset(self.file, raw(name), **place.access))
            place.real, place.address, place.lineage = (
                found,
                library.address(found.id),
                self.lineage,
            )
            self._bound.add(place)
        return place.real

    def _find(self, place: Place, file: h5py.File) -> Real:
        """Look by name, and then by address if addresses still mean what they meant."""
        same = place.lineage == self.lineage
        if place.name is not None:
            with suppress(KeyError):
                found = h5o.open(file.id, raw(place.name))
                if not same or library.address(found) == place.address:
                    return high_level(found, not self.writable)
        return at_address(file, place.address) if same and self._is_alive(place.address) else None

    def _is_alive(self, address: int) -> bool:
        return True

    def path_of(self, real: Real) -> str | None:
        """A path that leads to an object now, or None if there is none."""
        return None if (name := real.name) is None else text(name)

    def release(self) -> None:
        """Close libhdf5's handle. The next call opens another."""
        with phil:
            self._forget_readers()
            self._unbind_all()
            file, self._file, self._fileno = self._file, None, None
            if file is not None:
                file.close()

    def _unbind_all(self) -> None:
        """Let go of h5py's objects. Their names are kept, by which to find them again."""
        for place in list(self._bound):
            place.name, place.real = place.real.name, None
        self._bound.clear()

    def reopen(self) -> None:
        """Make libhdf5 let go of the other files that it has opened for this one."""
        self.release()

    def _forget_readers(self) -> None:
        self._readers = {}
        self._tick += 1

    def stamp(self) -> object:
        """Something that stays equal for as long as what `reader` gave may be used."""
        return self._tick

    def reader(self, place: Place) -> Reader | None:
        """A way to read a dataset outside `using`, if it has one."""
        real = self.bind(place)
        if self.options.get("swmr") or place.access:
            return None
        return self._readers.get(place.address) or self._keep(place, Reader(real, self.path))

    def _keep(self, place: Place, reader: Reader) -> Reader:
        """Remember a few readers, for loops that look their dataset up again each time."""
        if len(self._readers) >= _MOST_READERS:
            del self._readers[next(iter(self._readers))]
        self._readers[place.address] = reader
        return reader

    def read(self, place: Place, key: Any, dtype: np.dtype | None, need: Need) -> Any:
        with self.using(need._replace(settled=True)):
            return self.bind(place).__getitem__(key, new_dtype=dtype)

    def write(self, place: Place, key: Any, value: Any, need: Need) -> None:
        with self.using(need._replace(settled=True)):
            real = self.bind(place)
            self.note("elements", place)
            real[key] = value

    def note(self, change: Change, place: Place, member: Name | None = None) -> None:
        """Announce a change to an object, or to a member of a group."""

    @contextmanager
    def linking(self, group: Real, name: Name | None) -> Iterator[None]:
        """Surround a call that adds a name."""
        yield

    @contextmanager
    def unlinking(self, group: Real, name: Name, moved_to: Name | None = None) -> Iterator[None]:
        """Surround a call that removes or moves a name."""
        yield

    def changed_attributes(self, real: Real, *names: Name) -> None:
        """Learn of attributes that have been set or deleted."""

    def resized(self, real: Real) -> None:
        """Learn of a dataset's new shape."""

    def refresh(self, place: Place) -> None:
        """Catch up with another process's writes, which may have replaced the file."""
        with phil:
            if descriptor_status(self.file.id.get_vfd_handle()).is_same_file(self.path.status()):
                self.bind(place).refresh()
                self._forget_readers()
            else:
                self.release()

    def flush(self) -> None:
        """Put all changes into the file."""

    def leave(self, closing: bool) -> None:
        """One of those who opened it has called `close`, or else has been dropped."""
        self.openers -= 1
        if not self.openers:
            self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        by_token[self.token] = self
        return _revive, (type(self), self.token, self.path, self.options)

    def revived(self) -> None:
        """Called on a session that has come from another process."""


_recent: list[Session] = []


def _revive(kind: type[S], token: str, path: Location, options: Options) -> Session:
    session = by_token.get(token)
    if session is None:
        session = by_token[token] = kind(path, options)
        session.token = token
        session.revived()
    return session


def keep_for_next_task(session: Session) -> None:
    """Keep a session that is costly to set up, since a worker's next task is likely to bring it."""
    session.openers += 1
    _recent.append(session)
    if len(_recent) > 4:
        _recent.pop(0).leave(closing=False)


class Unnamed(Session):
    """A file in memory or in a file object. h5py does all the work, and writes at once."""

    def __init__(self, file: h5py.File) -> None:
        super().__init__(local(file.filename), {})
        self._file, self.writable, self.identity = file, file.mode != "r", self.token

    def reader(self, place: Place) -> None:
        return None

    def reopen(self) -> None:
        """It cannot be opened again."""

    def refresh(self, place: Place) -> None:
        self.bind(place).refresh()

    def flush(self) -> None:
        self.file.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        raise UnsupportedError(
            "a file in memory or in a file object cannot go to another process; open it by its path"
        )
