"""What one call of `File` has opened. All objects that are reached from it close with it."""

import errno
import os
import weakref
from contextlib import AbstractContextManager, suppress
from typing import Any

import h5py

from arraystore.errors import (
    ExistsError,
    NoSuchFileError,
    NoSuchMemberError,
    ReadOnlyError,
    StorageError,
    UsageError,
)
from arraystore.formats.hdf5.opening import recognises
from arraystore.formats.hdf5.places import Place
from arraystore.formats.zarr.documents import metadata_file
from arraystore.h5py.sessions import drafting, remote
from arraystore.h5py.sessions.files import Hdf5Session, report_abandoned
from arraystore.h5py.sessions.pending import Pending, random_name
from arraystore.h5py.sessions.session import Exclusive, Need, Options, Session
from arraystore.h5py.sessions.stores import StoreSession, WritableStoreSession, is_store
from arraystore.storage.backends import local, locate, spelled
from arraystore.storage.location import Location

_MODES = ("r", "r+", "w", "w-", "x", "a")


class ModeError(ReadOnlyError, KeyError, RuntimeError):
    """A change through a handle that only reads. h5py's error for that depends on the call."""


class ClosedError(NoSuchMemberError, UsageError, RuntimeError):
    """A use of a file that has been closed. h5py's error for that depends on the call too."""


class Handle:
    """Holds a session open until it is closed, or dropped, or the interpreter exits."""

    def __init__(self, session: Session, filename: str, mode: str, home: str) -> None:
        """`home` is the directory of the file as it was named, where its external links start."""
        self.session, self.filename, self.mode, self.home = session, filename, mode, home
        self.closed = False
        self._linked: dict[tuple[str, str], Handle] = {}
        self._token, self._copies = random_name(), weakref.WeakSet[Handle]()
        session.openers += 1
        self._dropped = weakref.finalize(self, session.leave, False)

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        _pickled.setdefault(self._token, self)
        return _copy_of, (self._token, self.session, self.filename, self.mode, self.home)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.filename} has been closed (invalid identifier)")

    def using(self, need: Need) -> AbstractContextManager[object]:
        self.check_open()
        if need.write:
            self.check_writable()
        return self.session.using(need)

    def check_writable(self) -> None:
        """A session that cannot write leaves the refusal to h5py, whose errors programs expect."""
        if self.mode == "r" and (self.session.writable or self.session.is_store):
            raise ModeError(f"cannot change {self.filename}: it was opened with mode 'r'")

    def flush(self) -> None:
        self.check_open()
        if self.mode != "r":
            self.session.flush()
        for other in self._linked.values():
            if not other.closed:
                other.flush()

    def close(self) -> None:
        with Exclusive():
            if self._dropped.detach():
                self.closed = True
                for copy in list(self._copies):
                    copy.closed = True
                    copy._dropped()
                linked, self._linked = self._linked, {}
                self.session.leave(self.mode != "r")
                for other in linked.values():
                    if not other.closed:
                        other.flush()

    def _seek(self, name: str) -> Location | None:
        if self.session.path.remote:  # A file on a server may lead only within its own directory.
            found = Place.of(self.session.path, confined=True).locate(name)
            return found.real if found else None
        relative = os.path.basename(name) if os.path.isabs(name) else name
        prefixes = filter(None, os.environ.get("HDF5_EXT_PREFIX", "").split(":"))
        starts = [*prefixes, self.home, "", self.session.path.resolved().parent]
        places = [name] * os.path.isabs(name) + [os.path.join(start, relative) for start in starts]
        return next((place for place in map(local, places) if place.is_reachable()), None)

    def linked(self, name: str, mode: str | None, options: Options) -> "Handle":
        """The file that an external link names, sought where libhdf5 would seek it."""
        if (path := self._seek(name)) is None:
            raise NoSuchMemberError(f"unable to open {name}, to which {self.filename} links")
        key = path.absolute(), mode or self.mode
        if key not in self._linked or self._linked[key].closed:
            inherited = {"locking": self.session.options.get("locking")}
            self._linked[key] = open_path(path, key[1], inherited | options)
        return self._linked[key]


_pickled: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_pickled.clear)


def _copy_of(token: str, session: Session, filename: str, mode: str, home: str) -> Handle:
    """Unpickle a handle. One that has come back to its own process closes with the original."""
    copy = Handle(session, filename, mode, home)
    copy._token = token
    if (original := _pickled.get(token)) is not None:
        original._copies.add(copy)
    return copy


def open_path(filename: str, mode: str, options: Options) -> Handle:
    if mode not in _MODES:
        raise UsageError("Invalid mode; must be one of r, r+, w, w-, x, a")
    location = locate(filename)
    if mode != "r":
        location.check_changeable(f"mode {mode!r}")
    if location.remote:
        with Exclusive():
            return Handle(remote.session_for(location, options), location, mode, "")
    named = spelled(filename).absolute()
    with Exclusive():
        session = (_for_reading if mode == "r" else _for_writing)(named, mode, options)
        return Handle(session, filename, "r" if mode == "r" else "r+", named.parent)


def _joined(live: Session, mode: str, options: Options) -> Session:
    """As in h5py, a second handle shares the first one's settings, and sees what it has not flushed."""
    if options.get("fs_strategy"):
        raise UsageError("Unable to set file space strategy of an existing file")
    if (size := options.get("userblock_size")) is not None:
        with live.using():
            if mode != "a" or size != live.file.userblock_size:
                raise UsageError("User block may only be specified when creating a file")
    if options.get("locking") not in (None, live.options.get("locking")):
        raise StorageError(f"{live.path} is open already, and file locking flag values don't match")
    return live


def _for_reading(named: Location, mode: str, options: Options) -> Session:
    path = named.resolved()
    live = drafting.by_path.get(path)
    if live is not None and (live.pending.owner or live.pending.has_owner()):
        return _joined(live, mode, options)
    session = (StoreSession if path.is_dir() else Session)(named, options)
    session.file  # noqa: B018 (so that errors show now)
    with suppress(PermissionError):  # Another user's pending changes are private.
        pending = Pending(path)
        if not session.is_store and pending.directory.is_dir() and not pending.has_owner():
            report_abandoned(path, pending)
    return session


def _for_writing(named: Location, mode: str, options: Options) -> Session:
    path = named.resolved()
    if mode in ("w-", "x") and named.exists():
        raise ExistsError(errno.EEXIST, os.strerror(errno.EEXIST), named)
    live = drafting.by_path.get(path)
    if live is not None and live.pending.owner is not None:
        if mode not in ("r+", "a"):
            raise ExistsError(f"unable to truncate {named}, which is already open")
        return _joined(live, mode, options)
    if not (path.is_reachable() if mode == "r+" else path.parent.is_dir()):
        raise NoSuchFileError(errno.ENOENT, os.strerror(errno.ENOENT), named)
    session = (WritableStoreSession if is_store(path) else Hdf5Session)(path, options)
    session.start(mode, options)
    return session


def is_hdf5(fname: str | bytes | os.PathLike[str]) -> bool:
    """Whether `File` can open a path: an HDF5 file, or a store."""
    path = spelled(fname)
    if path.remote:
        return recognises(path, path.open()) if path.is_file() else bool(metadata_file(path))
    return bool(metadata_file(path) if path.is_dir() else h5py.is_hdf5(path))
