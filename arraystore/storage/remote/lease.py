"""One job's turn at a destination in a bucket: an object that it rewrites every few seconds.

Every write of that object is conditional, so it has one owner. A job that sees it unchanged for
`ABANDONED_SECONDS` takes it over. The owner acts only within a third of that time after a renewal.
No clock of one host is compared with another's.
"""

import errno
import os
import threading
import time
from contextlib import suppress

from arraystore.errors import NoSuchFileError, StaleError, StorageError
from arraystore.storage.remote.objects import ABSENT, Conflict, Objects, unconditional

ABANDONED_SECONDS = 15.0


class Lease:
    def __init__(self, objects: Objects, path: str, dest: str) -> None:
        self._objects, self._path, self._dest = objects, path, dest
        self._etag, self._renewed_at = ABSENT, 0.0
        self._lock, self._stop = threading.RLock(), threading.Event()
        self.was_abandoned = self.is_lost = False

    def take(self) -> None:
        """Wait for the turn, and keep it until `stop`."""
        while True:
            try:
                self._write()
                break
            except (Conflict, NoSuchFileError) as error:
                if isinstance(error, NoSuchFileError) and self._etag == ABSENT:
                    message = "its bucket does not exist"
                    raise NoSuchFileError(errno.ENOENT, message, self._dest) from None
                self._etag = self._wait()
                self.was_abandoned |= self._etag != ABSENT
        self._check_conditions()
        threading.Thread(target=self._beat, name="arraystore-heartbeat", daemon=True).start()

    def _write(self) -> None:
        # The wall clock, unlike the monotonic one, runs on while the machine sleeps.
        began = time.time()
        self._etag = self._objects.put(self._path, os.urandom(16).hex().encode(), self._etag)
        self._renewed_at = began

    def _wait(self) -> str:
        """The ETag of an abandoned lease, or `ABSENT` once it has been given up."""
        seen, deadline = "", 0.0
        while found := self._objects.head(self._path):
            if found.etag != seen:
                age = max(0.0, found.age - 1)  # The server's times are in whole seconds.
                seen, deadline = found.etag, time.monotonic() + ABANDONED_SECONDS - age
            if time.monotonic() >= deadline:
                return seen
            time.sleep(ABANDONED_SECONDS / 30)
        return ABSENT

    def _check_conditions(self) -> None:
        for false in (ABSENT, f'"{"0" * 32}"'):
            with suppress(Conflict):
                self._objects.put(self._path, b"", false)
                self._objects.delete(self._path)
                raise unconditional(self._dest)

    def _beat(self) -> None:
        while not self._stop.wait(ABANDONED_SECONDS / 6):
            with suppress(StorageError), self._lock:  # `check` meets the same error.
                if not self._stop.is_set():
                    self.renew()

    def renew(self) -> None:
        with self._lock:
            while not self.is_lost:
                try:
                    return self._write()
                except (Conflict, NoSuchFileError):
                    found = self._objects.head(self._path)
                # A renewal that seemed to fail may have been carried out.
                if found and found.writer == self._objects.name and found.etag != self._etag:
                    self._etag = found.etag
                else:
                    self.is_lost = True
        raise StaleError(
            f"another job took over {self._dest} while this one was stalled, or its work in "
            f"{self._path.rpartition('/')[0]} was removed; this job has stopped"
        )

    def _is_fresh(self) -> bool:
        return not self.is_lost and 0 <= time.time() - self._renewed_at < ABANDONED_SECONDS / 3

    def check(self) -> None:
        """Raise unless the turn is sure to be ours for some time yet."""
        while not self._is_fresh():
            with self._lock:
                if not self._is_fresh():
                    self.renew()

    def stop(self) -> None:
        self._stop.set()

    def give_up(self) -> None:
        self.stop()
        with self._lock:
            self.check()
            self._objects.delete(self._path, self._etag)
