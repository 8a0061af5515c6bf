"""The hidden files beside an open file, in which its changes gather until they are published.

    .NAME.arraystore-pending.h5         the draft. It lies here so that relative names work from it
    .NAME.arraystore-pending/owner      locked for as long as the process that opened the file has it
    .NAME.arraystore-pending/lock       held for each call, once other processes have the file too
    .NAME.arraystore-pending/state      a `State`
    .NAME.arraystore-pending/journal    a line for each object changed, written before the change
    .NAME.arraystore-pending/pages      which pages of the original the draft replaces
    .NAME.arraystore-pending/blocks/    a store of the elements that several processes write

None of this is synced. After a crash only the journal is read, to say what was lost.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from arraystore.errors import ExistsError, NoSuchFileError, StorageError, naming
from arraystore.formats.hdf5.sharing import pending_directory
from arraystore.storage.file import File
from arraystore.storage.location import Location

_STATE_BYTES = 512

# "elements": a dataset's values or shape changed. "blocks": some of them lie in the block store,
# until "settled". "removed": an address may be used again, or a path mean something else.
# "kept": an object without a name is kept alive for a handle. "other": any other change.
Change = Literal["elements", "blocks", "settled", "removed", "kept", "other"]


def random_name() -> str:
    return os.urandom(8).hex()


@dataclass
class State:
    """What the processes that have a file open must agree on."""

    lineage: str = field(default_factory=random_name)  # objects keep their addresses while it lasts
    epoch: str = field(default_factory=random_name)  # another after each publication
    version: int = 0  # rises whenever the state is saved
    original: list[int | str] | None = None  # the signature of the file that the draft builds on
    draft: Literal["none", "overlay", "whole"] = "none"
    shared: bool = False  # whether the owner takes turns with others
    writing: bool = False  # libhdf5 has the draft open for writing, or its writer died with it so
    publishing: bool = False


@dataclass
class Journal:
    """What has changed since the last publication."""

    epoch: str = ""
    size: int = 0
    names: dict[str, None] = field(default_factory=dict)
    addresses: dict[str, set[int]] = field(default_factory=dict)

    def of(self, change: Change) -> set[int]:
        return self.addresses.setdefault(change, set())

    def take_in(self, lines: bytes) -> None:
        self.size += len(lines)
        for change, address, name in map(json.loads, lines.split(b"\n")[:-1]):
            self.of(change).add(address)
            if name:
                self.names[name] = None
            if change == "settled":
                self.of("blocks").clear()


class Pending:
    """One process's view of the hidden files. Changing them needs `locked`, or sole use."""

    def __init__(self, path: Location) -> None:
        self.directory = pending_directory(path)
        self.draft, self.pages = path.at(f"{self.directory}.h5"), self.directory / "pages"
        self.blocks = self.directory / "blocks"
        self.state, self.journal = State(), Journal()
        self.owner: File | None = None
        self._state_file: File | None = None
        self._journal_file: File | None = None
        self._loaded = b""

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            while True:
                self.directory.make_private_directory()
                if self.directory.is_link():
                    raise ExistsError(f"{self.directory} is a link where changes gather; remove it")
                with suppress(NoSuchFileError):  # its owner has just removed the directory
                    stack.enter_context((self.directory / "lock").locked())
                    break
            yield

    def claim(self) -> bool:
        """Become the owner, unless there is one."""
        file = (self.directory / "owner").open("a")
        if file.try_lock():
            self.owner = file
        return self.owner is not None

    def has_owner(self) -> bool:
        with suppress(NoSuchFileError):
            return (self.directory / "owner").open().is_locked()
        return False

    def disown(self) -> None:
        if self.owner is not None:
            self.owner.unlock()
        self.owner = None

    def glance(self) -> bytes:
        """Bytes that differ once anyone has saved the state, or none if there is no state."""
        return self._state_file.read_some(0, _STATE_BYTES) if self._state_file else b""

    def load(self) -> bool:
        """Catch up with what others have saved. Return False if there is nothing."""
        found = self.glance()
        if not found:
            try:
                self._open_files("r+")
            except NoSuchFileError:
                return False
            found = self.glance()
        if found and found != self._loaded:
            self.state, self._loaded = State(**json.loads(found)), found
            self._read_journal()
        return bool(found)

    def _open_files(self, mode: Literal["r+", "a"]) -> None:
        self._journal_file = (self.directory / "journal").open(mode)
        self._state_file = (self.directory / "state").open(mode)

    def _read_journal(self) -> None:
        assert self._journal_file is not None
        if self.journal.epoch != self.state.epoch:
            self.journal = Journal(self.state.epoch)
        start = self.journal.size
        self.journal.take_in(
            self._journal_file.read(start, self._journal_file.current_size() - start)
        )

    def save(self) -> None:
        assert self._state_file is not None
        self.state.version += 1
        self._loaded = json.dumps(vars(self.state)).encode().ljust(_STATE_BYTES)
        self._state_file.write(0, self._loaded)

    def note(self, change: Change, address: int, name: str) -> None:
        assert self._journal_file is not None
        line = json.dumps([change, address, name]).encode() + b"\n"
        self._journal_file.write(self.journal.size, line)
        self.journal.take_in(line)
        self.save()

    def restart(self, state: State) -> None:
        """Forget all changes, and begin again from `state`."""
        with naming(self.directory):
            if not self.glance():
                self._open_files("a")
            assert self._journal_file is not None
            self._journal_file.truncate(0)
            self._remove_draft()
        self.state, self.journal = state, Journal(state.epoch)
        self.save()

    def _remove_draft(self) -> None:
        for path in (self.draft, self.pages, self.blocks):
            path.discard()

    def remove(self) -> None:
        """Remove everything. The lock goes last, since whoever waits for it then starts anew."""
        with naming(self.directory):
            if self._state_file is not None:
                self._state_file.truncate(0)  # which tells those who have it open
            self._remove_draft()
            for name in ("state", "journal", "owner", "lock"):
                (self.directory / name).discard()
        self.directory.discard(if_empty=True)
        self._state_file = self._journal_file = None
        self.disown()

    def abandoned(self) -> bool:
        """Load what an earlier owner left. A power cut may have left it unreadable."""
        with suppress(StorageError, ValueError, TypeError):
            return self.load()
        return False
