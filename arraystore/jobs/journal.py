"""The record of finished tasks, from which a killed job resumes.

A task is recorded only after its files, and the directories above them, are synced. The journal
itself is never synced: losing its end only means doing some tasks again. Syncing as the job goes
also keeps the disk busy alongside the decoding, and the final sync short.
"""

import json
import os
import time
from collections.abc import Iterable
from typing import Any

from arraystore.engines import files
from arraystore.engines.files import File
from arraystore.jobs.tasks import Done, Task
from arraystore.units import MIB

CHECKPOINT_SECONDS = 1.0
CHECKPOINT_BYTES = 128 * MIB


class Journal:
    def __init__(self, directory: str, resumable: bool) -> None:
        self.directory, self.resumable = directory, resumable
        self.finished: dict[str, Any] = {}
        self._path = f"{directory}/journal"
        self._lines: list[list[Any]] = []
        self._dirty: dict[str, None] = {}
        self._dirty_bytes, self._synced_at = 0, time.monotonic()
        if resumable and os.path.exists(self._path):
            self._read()

    def _read(self) -> None:
        with open(self._path, "rb") as stream:
            for line in stream:
                try:
                    key, note, sizes = json.loads(line)
                    if all(os.path.getsize(f"{self.directory}/{p}") >= n for p, n in sizes.items()):
                        self.finished[key] = note
                        continue
                except (ValueError, TypeError, AttributeError):
                    continue  # a line that a crash cut short
                except FileNotFoundError:
                    pass
                # Something has removed staged data. Later tasks would recreate its file with holes.
                self.finished.clear()
                os.unlink(self._path)
                files.sync_paths([self.directory])
                return

    def add(self, task: Task, done: Done) -> None:
        paths = [*done.paths, *(done.scratch if self.resumable else ())]
        self._dirty.update(dict.fromkeys(paths))
        self._dirty_bytes += task.size if paths else 0
        if self.resumable and done.payload is None:
            self._lines.append([task.key, done.note, paths])

    def checkpoint(self) -> None:
        due = time.monotonic() - self._synced_at >= CHECKPOINT_SECONDS
        if not self._dirty or not (due or self._dirty_bytes >= CHECKPOINT_BYTES):
            return
        self.sync()
        lines, self._lines = self._lines, []
        if lines:
            start = len(self.directory) + 1
            records = [
                [k, n, {p[start:]: os.path.getsize(p) for p in paths if os.path.isfile(p)}]
                for k, n, paths in lines
            ]
            file = File(self._path, os.O_RDWR | os.O_CREAT)
            file.write(file.status.st_size, "".join(f"\n{json.dumps(r)}" for r in records).encode())

    def sync(self, more: Iterable[str] = ()) -> None:
        """Sync all that tasks have written so far, and `more`."""
        paths = {**self._dirty, **dict.fromkeys(more)}
        for path in list(paths):
            while (path := os.path.dirname(path)).startswith(self.directory) and path not in paths:
                paths[path] = None
        files.sync_paths(paths)
        self._dirty.clear()
        self._dirty_bytes, self._synced_at = 0, time.monotonic()
