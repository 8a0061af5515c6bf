"""An HDF5 file that is open for writing. The file itself is only ever replaced, in one step.

The draft of an existing file is an overlay that holds the touched pages. That of a new file is the
whole file. Either way libhdf5 makes every change itself, so the result is what h5py would leave.
"""

import errno
import os
import signal
from contextlib import suppress
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from arraystore.errors import NoSuchFileError, StaleError, naming, some, warn
from arraystore.formats.hdf5 import library
from arraystore.formats.hdf5.sharing import heeds_locks, publishing_pending
from arraystore.h5py import elements
from arraystore.h5py.indices import plain_index
from arraystore.h5py.reader import Reader
from arraystore.h5py.sessions.blocks import Blocks
from arraystore.h5py.sessions.drafting import Drafting, by_path, deferring, in_use, open_unlocked
from arraystore.h5py.sessions.pending import Pending, State, random_name
from arraystore.h5py.sessions.session import WRITE, Need, Options, Place, at_address
from arraystore.jobs.publish import clone
from arraystore.storage.file import File, Status
from arraystore.storage.location import Location
from arraystore.storage.overlay import Overlay
from arraystore.storage.stream import FileStream

EVERY_DATASET = -1  # stands for an address, after a write that may have reached any dataset


def _numbers(path: Location) -> list[int | str] | None:
    found = path.status()
    return found.numbers() if found else None


def _original(state: State) -> Status | None:
    return Status(*state.original) if state.original else None  # type: ignore[arg-type]


def report_abandoned(path: Location, pending: Pending) -> None:
    """Say what a process that died with the file open had not yet put into it."""
    if not pending.abandoned() or not (names := list(pending.journal.names)):
        return
    if pending.state.publishing and path.status() != _original(pending.state):
        return  # it died just after the new file had taken the name
    warn(
        f"{path} was not closed by the last program that wrote to it. The file is whole, as of "
        f"that program's last flush, but its pending changes to {some(names, 20)} are not in it"
    )


class Hdf5Session(Drafting):
    def __init__(self, path: Location, options: Options) -> None:
        super().__init__(path, options)
        self._overlay: Overlay | None = None
        self._guard: File | None = None
        self._published: tuple[str, h5py.File] | None = None  # with the epoch that it belongs to
        self._blocks: dict[int, Blocks] = {}

    @publishing_pending()
    def _begin(self, mode: str, options: Options) -> None:
        report_abandoned(self.path, Pending(self.path))
        self._guard_file()
        self._restart(State(original=_numbers(self.path)))
        if (original := _original(self.pending.state)) is not None:
            clone.check_changeable(self.path, original)
        elif mode == "r+":
            raise NoSuchFileError(errno.ENOENT, os.strerror(errno.ENOENT), self.path)
        if original is None or not original.size or mode == "w":
            self._create(options)
            if original is None:  # h5py makes the file at once, and programs rely on that
                self._publish_draft()
                self._create(options)  # A whole draft is quicker than an overlay on an empty file.
        else:  # h5py checks the file and the arguments, and what that writes is thrown away
            with deferring(signal.SIGINT):
                h5py.File(self._new_overlay(), mode, **options).close()
            self._restart(replace(self.pending.state, draft="none"))

    def _guard_file(self) -> None:
        """Hold a shared lock, which keeps libhdf5's writers out and lets its readers in."""
        self._unguard()
        unlocked = self.options.get("locking") in (False, "false")
        if self.path.is_file() and not unlocked:
            self._guard = self.path.open()
            if heeds_locks() and not self._guard.try_lock(shared=True):
                raise in_use(self.path)

    def _unguard(self) -> None:
        if self._guard is not None:
            self._guard.unlock()
        self._guard = None

    def _create_draft(self) -> None:
        self.pending.draft.create()
        if self.pending.state.original:  # so that private data stays private
            self.pending.draft.inherit_access(self.path)

    def _create(self, options: Options) -> None:
        self._create_draft()
        h5py.File(self.pending.draft.local_path(), "w", **options).close()
        self.pending.state.draft = "whole"
        self.pending.note("other", 0, "/")

    def _new_overlay(self) -> Overlay:
        state, original = self.pending.state, self.path.open()
        self._check_original()
        if state.draft == "none":
            self._create_draft()
        overlay = Overlay(original, self.pending.draft, self.pending.pages)
        if state.draft == "none":
            state.draft = "overlay"
            self.pending.save()
        return overlay

    def _check_original(self) -> None:
        if self.path.status() != _original(self.pending.state):
            raise StaleError(
                f"{self.path} was changed, replaced or removed by something else while it was "
                "open for writing; close it, open it again and repeat the changes"
            )

    def _open(self) -> h5py.File:
        draft, mode = self.pending.state.draft, "r+" if self._writing else "r"
        self._overlay = None
        if draft == "whole" and self.shared and not (self._writing or self._brief):
            # The draft will become the file, perhaps while this handle idles. libhdf5 would then
            # answer anyone here who opens that file from this handle's stale cache, unless the
            # handle is on a file object, whose inode it cannot see.
            return h5py.File(FileStream(self.pending.draft.open()), mode, **self.options)
        if draft == "whole":
            return open_unlocked(self.pending.draft, mode, self.options)
        if draft == "none" and not self._writing:
            return self._open_original()
        self._overlay = self._new_overlay()
        return h5py.File(self._overlay, mode, **self.options)

    def _open_original(self) -> h5py.File:
        file = open_unlocked(self.path, "r", self.options)
        self._check_original()
        return file

    def _signals(self) -> tuple[int, ...]:
        # Under an overlay libhdf5 calls Python code, in which Ctrl-C would raise.
        return super()._signals() or (
            () if self.pending.state.draft == "whole" else (signal.SIGINT,)
        )

    def _was_deleted(self) -> bool:
        moved = self._guard is not None and not self._guard.is_deleted()
        return super()._was_deleted() and not moved

    def _check(self) -> None:
        if self._overlay is not None and (failure := self._overlay.failure):
            self._overlay = None
            self._spoil()
            raise failure

    def _prepare(self, need: Need) -> None:
        state = self.pending.state
        if (need.settled or need.native) and self.pending.journal.of("blocks"):
            self._settle()
        if need.native:
            if state.draft == "overlay" or (state.draft == "none" and need.write):
                self.release()
                self._new_overlay().complete()
                state.draft = "whole"
                self.pending.save()
            if self.shared and state.draft == "whole" and not self._brief:
                self.release()
                self._brief = True
            if self._writing and not need.write:  # libhdf5 would open the other files for writing
                self.release()
        super()._prepare(need)

    def _settle(self) -> None:
        """Move the elements that wait in the block store into the draft."""
        with self.using(WRITE):
            for address in self.pending.journal.of("blocks"):
                real = at_address(self.file, address)
                Blocks(self.pending.blocks, address, real).copy_to(real)
            self.pending.note("settled", 0, "")
            self._blocks = {}
            self.pending.blocks.discard()

    def _forget_readers(self) -> None:
        super()._forget_readers()
        self._blocks = {}

    def reader(self, place: Place) -> Reader | None:
        """A reader of the file itself, if the journal proves that the dataset is unchanged."""
        journal, state = self.pending.journal, self.pending.state
        changed = {place.address, EVERY_DATASET}
        if self.pending.owner is not None and by_path.get(self.path) is not self:
            return None  # It owns the file for this one call, and closes it afterwards.
        if journal.of("removed") or 0 in journal.of("other") or place.access:
            return None  # the address may be another object's by now
        if not changed.isdisjoint(journal.of("elements")):
            return None
        name = self.bind(place).name
        if found := self._readers.get(place.address):
            return found
        if self._published is None or self._published[0] != state.epoch:
            self._published = state.epoch, self._open_original()
        real = name and self._published[1].get(name)
        if not real or library.address(real.id) != place.address or real.is_virtual:
            return None
        return self._keep(place, Reader(real, self.path))

    def _blocks_of(self, place: Place) -> Blocks:
        if place.address not in self._blocks:
            self._blocks[place.address] = Blocks(
                self.pending.blocks, place.address, self.bind(place)
            )
        return self._blocks[place.address]

    def read(self, place: Place, key: Any, dtype: np.dtype | None, need: Need) -> Any:
        with self.using(need):
            real = self.bind(place)
            if place.address not in self.pending.journal.of("blocks"):
                return real.__getitem__(key, new_dtype=dtype)
            if dtype is None and (index := plain_index(key, real.shape)):
                return index.result(self._blocks_of(place).read(index, real))
        return super().read(place, key, dtype, need)

    def write(self, place: Place, key: Any, value: Any, need: Need) -> None:
        if self.shared and not need.native and self._write_blocks(place, key, value):
            return
        with self.using(need):
            if place.address in self.pending.journal.of("blocks"):
                self._settle()
            real = self.bind(place)
            self.note("elements", place)
            if need.native:
                self.note("elements", replace(place, address=EVERY_DATASET))
            real[key] = value

    def _write_blocks(self, place: Place, key: Any, value: Any) -> bool:
        """Write to the block store if that suits, which spares libhdf5 rewriting whole chunks."""
        with self.using():
            real, pending = self.bind(place), self.pending
            if pending.owner is None and not pending.has_owner():
                return False
            waiting = place.address in pending.journal.of("blocks")
            if not (waiting or Blocks.suit(real)):
                return False
            index = plain_index(key, real.shape)
            if index is None or not index.size or (index.size == real.size and not waiting):
                return False
            values = index.spread(elements.cast(real, value))
            self.note("elements", place)
            if not waiting:
                Blocks.create(pending.blocks, place.address, real)
                self.note("blocks", place)
            self._blocks_of(place).write(index, values, real)
            return True

    def _publish(self) -> None:
        with self.using(Need(settled=True)):
            self.release()
        if self.pending.journal.names:
            self._publish_draft()

    @publishing_pending()
    def _publish_draft(self) -> None:
        pending, state = self.pending, self.pending.state
        original, renamed = _original(state), None
        state.publishing = True
        pending.save()
        try:
            with (clone.replacing if state.draft == "whole" else clone.cloned)(
                self.path, original
            ) as built:
                if original is None:
                    clone.check_changeable(self.path, None)
                self._build(built)
                renamed = built.status()
        finally:
            if renamed and (now := self.path.status()) and now.identity == renamed.identity:
                self._go_on_from(now)

    def _build(self, built: Location) -> None:
        with naming(self.path):
            if self.pending.state.draft == "whole":
                self.pending.draft.share_as(built)
            else:
                self._new_overlay().apply_to(built)

    def _go_on_from(self, published: Status) -> None:
        kept, state = self.pending.journal.of("kept"), self.pending.state
        self._restart(
            State(state.lineage, random_name(), original=published.numbers(), shared=state.shared)
        )
        for address in kept:
            self.pending.note("kept", address, "")
        if self.pending.owner is not None:
            with suppress(OSError):  # a writer that got in first will show when we next publish
                self._guard_file()

    def _end(self, keep: bool = False) -> None:
        if self._published is not None:
            self._published[1].close()
        self._published = None
        self._unguard()
        super()._end(keep)

    def inherited(self) -> None:
        super().inherited()
        self._guard = None
