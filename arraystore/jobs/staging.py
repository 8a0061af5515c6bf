"""The hidden directory beside a destination in which one job at a time builds it.

    .NAME.arraystore-partial/lock
    .NAME.arraystore-partial/HOST-RANDOM/    job, journal, out, scratch/, old

On one host a file lock decides whose turn it is. No job relies on a lock reaching other hosts:
the owner of a work directory touches it every second, and others wait for as long as it changes.
A job that takes over abandoned work renames it first, so a former owner that was only slow can
no longer reach it.
"""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from arraystore.engines import files, locks, system
from arraystore.errors import NoSuchFileError, WorkerLostError, naming
from arraystore.formats.detect import STAGING_SUFFIX

HEARTBEAT_SECONDS = 1.0
ABANDONED_SECONDS = 10.0
_LONG_ABANDONED_SECONDS = 600  # more than the clocks of two hosts differ


def directory_for(dest: str) -> str:
    parent, name = os.path.split(dest)
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return f"{parent}/.{name}{STAGING_SUFFIX}"


class Staging:
    """The right to build a destination. Get one from `claim`."""

    def __init__(self, dest: str, has_lock: bool) -> None:
        self.dest, self._has_lock, self._top = dest, has_lock, directory_for(dest)
        self._host = system.host_id() if has_lock else "unlocked"
        self.work = f"{self._top}/{self._host}-{os.urandom(6).hex()}"
        self.resumable = False
        self._abandoned: list[str] = []

    @property
    def inherited(self) -> bool:
        """Whether an earlier job's work is here, not yet taken over or removed."""
        return bool(self._abandoned)

    def _others(self) -> dict[str, int]:
        found = {}
        with suppress(FileNotFoundError):
            for name in os.listdir(self._top):
                with suppress(FileNotFoundError):
                    if name != "lock" and f"{self._top}/{name}" != self.work:
                        found[f"{self._top}/{name}"] = os.stat(f"{self._top}/{name}").st_mtime_ns
        return found

    def _is_dead(self, path: str, touched: int) -> bool:
        ours = self._has_lock and os.path.basename(path).startswith(f"{self._host}-")
        return ours or time.time() - touched / 1e9 > _LONG_ABANDONED_SECONDS

    def take_turn(self) -> None:
        """Wait until no other job is at work here, and make our own work directory."""
        while True:
            seen, since = self._others(), time.monotonic()
            while time.monotonic() - since < ABANDONED_SECONDS:
                if all(self._is_dead(*other) for other in seen.items()):
                    break
                time.sleep(HEARTBEAT_SECONDS / 4)
                if (now := self._others()) != seen:
                    seen, since = now, time.monotonic()
            with suppress(FileNotFoundError):  # a job that is just leaving removes the top
                os.makedirs(self.work)
                if all(path in seen or path > self.work for path in self._others()):
                    break
                os.rmdir(self.work)  # of two that start together, the first by name goes on
        self._abandoned = list(seen)
        for path in self._abandoned:
            # A replacement was killed between its two renames: put the old version back.
            if os.path.lexists(f"{path}/old") and not os.path.lexists(self.dest):
                os.rename(f"{path}/old", self.dest)
                files.sync_paths([os.path.dirname(self.dest)])

    def adopt(self, fingerprint: str | None) -> None:
        """Take over abandoned work of the same job, and remove any other."""
        self.resumable = fingerprint is not None
        adopted = False
        for path in self._abandoned:
            same = False
            with suppress(OSError), open(f"{path}/job", "rb") as stream:
                same = fingerprint is not None and stream.read(128) == fingerprint.encode()
            with suppress(FileNotFoundError):
                if same and not adopted:
                    os.rename(path, self.work)
                    adopted = True
                else:
                    _discard(path)
        self._abandoned = []
        if fingerprint is not None and not adopted:
            files.create(f"{self.work}/job", fingerprint.encode())
        os.makedirs(f"{self.work}/scratch", exist_ok=True)

    def leave(self, keep: bool) -> None:
        if keep:
            os.utime(self.work, (0, 0))  # so that no one waits for it
            return
        if not os.path.lexists(f"{self.work}/old") or os.path.lexists(self.dest):
            for path in (*self._abandoned, self.work):
                _discard(path)
        with suppress(OSError):
            os.unlink(f"{self._top}/lock")
        os.rmdir(self._top)


def _discard(work: str) -> None:
    """Remove a work directory, beginning with what would let it be resumed."""
    with suppress(FileNotFoundError):
        os.unlink(f"{work}/job")
    shutil.rmtree(work, ignore_errors=True)


def _lock(stack: ExitStack, top: str) -> bool:
    while True:
        with suppress(FileExistsError):
            os.mkdir(top)
        try:
            stack.enter_context(locks.locked(f"{top}/lock"))
        except locks.LocksUnsupportedError:
            return False
        except NoSuchFileError:
            continue  # the job before ours has just cleared up
        except OSError:
            with suppress(OSError):
                os.rmdir(top)
            raise
        return True


@contextmanager
def claim(dest: str) -> Iterator[Staging]:
    """Wait for the turn to build `dest`. Work is kept only if it is interrupted and can resume."""
    with ExitStack() as stack:
        with naming(dest):
            staging = Staging(dest, _lock(stack, directory_for(dest)))
        stop, keep = threading.Event(), False

        def beat() -> None:
            while not stop.wait(HEARTBEAT_SECONDS):
                with suppress(OSError):
                    os.utime(staging.work)

        heart = threading.Thread(target=beat, name="arraystore-heartbeat", daemon=True)
        heart.start()
        try:
            with naming(dest):
                staging.take_turn()
            yield staging
        except (KeyboardInterrupt, SystemExit, WorkerLostError) as error:
            keep = staging.resumable or staging.inherited
            if staging.resumable:
                error.add_note(
                    f"Run the same call again to resume; the work so far is in {directory_for(dest)}"
                )
            raise
        finally:
            stop.set()
            heart.join()
            with suppress(OSError):
                staging.leave(keep)
