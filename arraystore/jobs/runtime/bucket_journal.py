"""The journal of a job that writes to a bucket, where nothing is synced and nothing is appended to.

Each checkpoint is an object of its own. An object is whole or absent, so only names are recorded.
"""

import json
import os
from collections.abc import Iterable

from arraystore.errors import StaleError
from arraystore.jobs.runtime.journal import Journal, Line
from arraystore.storage.location import Location


def _with_directories(objects: set[Location]) -> set[Location]:
    """Tasks name the directories of their files too."""
    return objects | {path.parent for path in objects}


class BucketJournal(Journal):
    def __init__(self, directory: Location, resumable: bool) -> None:
        self._written: set[Location] = set()
        super().__init__(directory, resumable)

    def _read(self) -> None:
        """Load the tasks whose objects are all there, and remove the objects of any others."""
        objects = set(self.directory.walk(self.directory))
        present = _with_directories(objects)
        records = [path for path in objects if path.parent == self._path]

        def lines_of(path: Location) -> list[bytes]:
            return path.stream().read().splitlines()[1:]

        for lines in self.directory.each(lines_of, records):
            for key, note, names in map(json.loads, lines):
                if present.issuperset(paths := [self.directory / name for name in names]):
                    self.finished[key] = note
                    self._written.update(paths)
        self.directory.each(lambda p: p.remove(), list(objects.difference(self._written, records)))

    def wrote(self, paths: Iterable[Location], size: int = 0) -> None:
        paths = [path for path in paths if path.remote]  # An HDF5 file is built on the local disk.
        self._written.update(paths)
        super().wrote(paths, size)

    def _synced(self, paths: list[Location], lines: list[Line]) -> str:
        start = len(self.directory) + 1
        return "".join(
            f"\n{json.dumps([key, note, [path[start:] for path in written]])}"
            for key, note, written in lines
        )

    def _record(self, records: str) -> None:
        if records:
            (self._path / os.urandom(8).hex()).create(records.encode())
            self.has_records = True

    def sync(self, more: Iterable[Location]) -> None:
        """Record the last tasks. A piece that has gone missing would be published as zeros."""
        self.settle()
        self._record(self._synced([], self._lines))
        if lost := self._written - _with_directories(set(self.directory.walk(self.directory))):
            raise StaleError(
                f"{min(lost)} was removed, so nothing was published; run the job again"
            )
