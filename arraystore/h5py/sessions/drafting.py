"""A session that is changed through a draft, on which any number of processes may take turns.

The process that opened the file owns the session. While it is alone, libhdf5 keeps the draft open
for writing. Once it has forked or pickled an object, every call takes a lock, and one that writes
closes the draft before it lets go. So between calls the draft is a whole HDF5 file, and no process
has a handle that could write out stale metadata.
"""

import errno
import os
import posixpath
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import h5py
from h5py import h5g, h5o
from h5py._objects import phil

from arraystore.errors import StaleError, StorageError
from arraystore.formats.hdf5 import library
from arraystore.h5py.sessions.pending import Change, Pending, State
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
    at_address,
    keep_for_next_task,
    raw,
    text,
)
from arraystore.storage import system
from arraystore.storage.location import Location

# The sessions that this process owns, and those that it has inherited from their owner.
by_path: "weakref.WeakValueDictionary[str, Drafting]" = weakref.WeakValueDictionary()
_CREATION = (
    "userblock_size track_order track_times fs_strategy fs_persist fs_threshold fs_page_size"
)


class InUseError(StorageError, BlockingIOError):
    """Another process has the file open for writing."""


def in_use(path: str) -> InUseError:
    message = "another process has the file open for writing; pass its objects to workers instead"
    return InUseError(errno.EAGAIN, f"unable to lock file, since {message}", path)


def _without_creation(options: Options) -> Options:
    return {name: value for name, value in options.items() if name not in _CREATION.split()}


def open_unlocked(path: Location, mode: str, options: Options) -> h5py.File:
    """Open a file without keeping libhdf5's lock, which would shut our other processes out.

    Asking for no lock will not do: libhdf5 would pass that on to the files that this one names, and
    then refuse those that the program has open with one.
    """
    file = h5py.File(path.local_path(), mode, **options)
    system.unlock(file.id.get_vfd_handle())
    return file


@contextmanager
def deferring(*numbers: int) -> Iterator[None]:
    """Hold signals back until the block ends, since one would leave the draft half written."""
    caught: list[int] = []
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) is not None:  # None is a handler that C code has set
                before[number] = signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for number in caught:
            signal.raise_signal(number)


class Drafting(Session):
    """A subclass says how the draft begins, how it is opened and how it is published."""

    writable = True
    follows_links = False

    def __init__(self, path: Location, options: Options) -> None:
        super().__init__(path, _without_creation(options))
        self.pending = Pending(path)
        self.shared = True  # until it proves to be the owner
        self._writing = False  # whether the handle can write
        self._brief = False  # whether it must be closed when this turn ends, even if it cannot
        self._version: tuple[str, int] | None = None  # of the state, as the handle shows it
        self._depth = 0

    def _begin(self, mode: str, options: Options) -> None:
        """Set the hidden files up for a file that is opened in this mode."""
        raise NotImplementedError

    def _publish(self) -> None:
        """Put the changes into the file, in the caller's turn."""

    def _prepare(self, need: Need) -> None:
        """Release the handle if it will not do for a call, and say whether the next must write."""
        if need.write and not self._writing:
            self.release()
            self.pending.state.writing = self._writing = True
            self.pending.save()

    def _signals(self) -> tuple[int, ...]:
        return (signal.SIGINT, signal.SIGTERM) if self.shared else ()

    def _was_deleted(self) -> bool:
        """Whether the program has removed the file, which discards its changes in h5py too."""
        return not self.path.exists()

    def _check(self) -> None:
        """Raise if the call that has just ended has spoilt the draft."""

    def _changed_elsewhere(self) -> None:
        """Forget what was learnt about the draft, since another process may have changed it."""

    def start(self, mode: str, options: Options) -> None:
        """Become the owner, or else join an owner that takes turns with others already."""
        pending = self.pending
        with Exclusive(), pending.locked():
            if not pending.claim():
                if mode not in ("r+", "a") or not (pending.load() and pending.state.shared):
                    raise in_use(self.path)
                return
            self._start_owning(mode, options)
            self.shared, by_path[self.path] = False, self

    def _start_owning(self, mode: str, options: Options) -> None:
        try:
            self._begin(mode, options)
        except BaseException:
            self._end()
            raise
        self._catch_up()

    def _restart(self, state: State) -> None:
        self.pending.restart(state)
        self._forget_readers()

    def _catch_up(self) -> None:
        state = self.pending.state
        if self._version != (state.epoch, state.version) and not self._writing:
            self.release()
            self._forget_readers()
            self._changed_elsewhere()
        self._version, self.lineage = (state.epoch, state.version), state.lineage

    @contextmanager
    def _turn(self, write: bool) -> Iterator[None]:
        """Exclude other processes. If the owner has closed the file, own it for this one call."""
        pending = self.pending
        with pending.locked():
            if pending.owner is None and not pending.load() and pending.claim():
                self._start_owning("r+", self.options)
                try:
                    yield
                    self._finish()
                finally:
                    self._end()
                return
            if not (pending.load() and pending.state.shared):
                raise in_use(self.path)
            if write and pending.owner is None and not pending.has_owner():
                raise StaleError(f"the process that opened {self.path} has died; open it again")
            self._catch_up()
            try:
                yield
            finally:
                brief, self._brief = self._brief, False
                if self._writing or brief:
                    self.release()
                self._version = pending.state.epoch, pending.state.version

    @contextmanager
    def using(self, need: Need = READ) -> Iterator[None]:
        with Exclusive(), ExitStack() as stack:
            if not self._depth:
                if numbers := self._signals_for(need):
                    stack.enter_context(deferring(*numbers))
                if self.shared:
                    stack.enter_context(self._turn(need.write))
            self._depth += 1
            try:
                if self.pending.state.writing and not self._writing:
                    raise self._spoilt()
                self._prepare(need)
                yield
            finally:
                self._depth -= 1
                self._check()

    def _signals_for(self, need: Need) -> tuple[int, ...]:
        return self._signals() if need.write or need.settled or self._writing else ()

    def _spoilt(self) -> StaleError:
        return StaleError(
            f"a write to {self.path} failed, or its process was killed part way, so the file stays "
            "as it was at the last flush; close it and open it again"
        )

    def _spoil(self) -> None:
        """Close the handle, and leave the mark that says that the draft cannot be trusted."""
        self._writing = False
        if self._file is not None and self._file.driver == "sec2":
            system.discard_writes(self._file.id.get_vfd_handle())  # libhdf5 insists on making them
        with suppress(OSError, RuntimeError, ValueError):
            Session.release(self)

    def release(self) -> None:
        with phil:
            if self._writing:
                with deferring(signal.SIGINT):
                    self._close_draft()
            else:
                super().release()

    def _close_draft(self) -> None:
        try:
            if self._file is not None:
                self._keep_unnamed()
                self._file.flush()
                super().release()
        except (OSError, RuntimeError):
            self._spoil()
            raise
        self._check()
        self.pending.state.writing = self._writing = False
        self.pending.save()

    def _keep_unnamed(self) -> None:
        """Closing would free the objects that have no name, although handles to them live on."""
        for place in self._bound:
            if not h5g.get_objinfo(place.real.id).nlink:
                self._keep_alive(place.real)

    def _keep_alive(self, real: Real) -> None:
        """Until the file is closed, an object then stays at its address even without a name."""
        if (address := library.address(real.id)) not in self.pending.journal.of("kept"):
            library.call("H5Oincr_refcount", real.id)
            self.pending.note("kept", address, "")

    def _is_alive(self, address: int) -> bool:
        def is_it(name: bytes, info: Any) -> bool | None:
            return info.addr == address or None

        kept = self.pending.journal.of("kept")
        tops = [self.file, *(at_address(self.file, each) for each in kept)]
        return address in kept or any(h5o.visit(top.id, is_it, info=True) for top in tops)

    def path_of(self, real: Real) -> str | None:
        """libhdf5 goes on giving the old name when a group above an object has moved."""
        if (name := real.name) is None:
            return None
        own = h5g.get_objinfo(real.id)
        with suppress(KeyError, RuntimeError, ValueError):
            named = h5g.get_objinfo(self.file.id, raw(name))
            if (named.fileno, named.objno) == (own.fileno, own.objno):
                return text(name)
        # For an object that is opened by its address, libhdf5 searches the file.
        return (
            super().path_of(at_address(self.file, library.address(real.id))) if own.nlink else None
        )

    def _bind_under(self, group: Real, name: Name) -> None:
        """Open the objects that are about to lose a name, so that their handles stay with them."""
        path = posixpath.normpath(posixpath.join(text(group.name), text(name)))
        for place in list(self.places):
            if place.real is None and f"{text(place.name)}/".startswith(f"{path}/"):
                with suppress(ValueError):
                    self.bind(place)

    @contextmanager
    def unlinking(self, group: Real, name: Name, moved_to: Name | None = None) -> Iterator[None]:
        self._bind_under(group, name)
        yield

    def note(self, change: Change, place: Place, member: Name | None = None) -> None:
        if member is not None or place.address not in self.pending.journal.of(change):
            name = text(self.bind(place).name)
            name = posixpath.join(name, text(member)) if member is not None else name
            self.pending.note(change, place.address, name or "an object without a name")
            if change != "other":
                self._forget_readers()

    def stamp(self) -> object:
        return (self._tick, self.pending.glance() or object()) if self.shared else self._tick

    def refresh(self, place: Place) -> None:
        """Every call sees what the other processes have written."""

    def flush(self) -> None:
        with Exclusive(), ExitStack() as stack:
            if self.shared:
                stack.enter_context(self._turn(write=True))
            with self._within_call():
                self._publish()

    def _finish(self) -> None:
        """Free the objects that only handles kept alive, and publish."""
        with self._within_call():
            self._free_unnamed()
            self._publish()

    @contextmanager
    def _within_call(self) -> Iterator[None]:
        """The caller has the turn already, so `using` must not take another."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _free_unnamed(self) -> None:
        self._unbind_all()
        if kept := self.pending.journal.of("kept"):
            with self.using(WRITE._replace(settled=True)):
                self.pending.note("other", 0, "objects without names")
                for real in [at_address(self.file, address) for address in kept]:
                    library.call("H5Odecr_refcount", real.id)
                kept.clear()

    def _end(self, keep: bool = False) -> None:
        """Stop owning. With `keep` the hidden files stay, for the next open to report."""
        if self._writing:
            self._spoil()
        self.release()
        if keep:
            self.pending.disown()
        else:
            self.pending.remove()
        self.shared = True
        if by_path.get(self.path) is self:
            del by_path[self.path]

    def leave(self, closing: bool) -> None:
        with Exclusive():
            self.openers -= 1
            if self.openers or self.pending.owner is None:
                if closing and (self.pending.owner or self.pending.has_owner()):
                    self.flush()
                if not self.openers:
                    self.release()
                return
            if self._was_deleted():
                self._end()
                return
            with ExitStack() as stack:
                try:
                    stack.enter_context(self._turn(True) if self.shared else self.pending.locked())
                    self._finish()
                except BaseException:
                    self._end(keep=True)
                    raise
                self._end()

    def share(self) -> None:
        """Begin to take turns with other processes."""
        with phil:
            if not self.shared:
                self.release()
                self.pending.state.shared = self.shared = True
                self.pending.save()

    def __reduce__(self) -> tuple[Any, ...]:
        self.share()
        return super().__reduce__()

    def revived(self) -> None:
        keep_for_next_task(self)

    def inherited(self) -> None:
        """Called in a forked child, which must not keep its parent's locks alive."""
        self.pending.owner, self.shared = None, True


def _before_fork() -> None:
    phil.acquire()
    for session in list(by_path.values()):
        with suppress(OSError, RuntimeError):  # the draft is then marked, and the next call says so
            session.share()


def _in_child() -> None:
    for session in list(by_path.values()):
        session.inherited()
    phil.release()


os.register_at_fork(before=_before_fork, after_in_parent=phil.release, after_in_child=_in_child)
