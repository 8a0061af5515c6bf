"""A file object for libhdf5 that shows a file with changes on top, and never writes to that file.

Pages that are written lie at their own offsets in a sparse draft, and a map has one byte for each
page of the original to say which those are. Whatever lies past the original's end is in the draft.
"""

import itertools
import os
from collections.abc import Iterator

import numpy as np

from arraystore.storage.file import Buffer, File
from arraystore.storage.location import Location

PAGE = 1 << 14
_MAP_STEP = 1 << 20


class Overlay:
    """`failure` is the first error met. libhdf5 cannot close a file whose writes fail, so a failed
    write is only noted there, and the caller must give the draft up."""

    def __init__(self, original: File, draft: Location, page_map: Location) -> None:
        self._original, self._kept = original, original.size
        self._pages = -(-self._kept // PAGE)
        self._draft, self._map = draft.open("r+"), page_map.open("a")
        if not self._map.size:
            self._draft.truncate(self._kept)
            self._map.truncate(self._pages + 1)
        self._size, self._position = self._draft.current_size(), 0
        self.failure: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        """Nothing is buffered here, and a draft need not survive a crash."""

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """Split a range into parts, each with whether it lies in the draft."""
        while start < min(stop, self._kept):
            page = start // PAGE
            count = min(-(-stop // PAGE), self._pages, page + _MAP_STEP) - page
            for touched, run in itertools.groupby(self._map.read(page, count)):
                page += len(bytes(run))
                end = min(page * PAGE, stop, self._kept)
                yield start, end, bool(touched)
                start = end
        if start < stop:
            yield start, stop, True

    def readinto(self, buffer: Buffer) -> int:
        out, first = np.frombuffer(buffer, np.uint8), self._position
        count = max(0, min(len(out), self._size - first))
        out[count:] = 0
        try:
            for start, stop, touched in self._runs(first, first + count):
                file = self._draft if touched else self._original
                file.read_into(start, out[start - first : stop - first])
        except OSError as error:
            self.failure = self.failure or error
            raise
        self._position += len(out)
        return len(out)

    def read(self, size: int) -> bytes:
        self.readinto(buffer := bytearray(size))
        return bytes(buffer)

    def _touch(self, start: int, stop: int) -> None:
        """Move a range's pages to the draft, copying what the range leaves of the outermost."""
        for low, high, touched in list(self._runs(start, stop)):
            if not touched:
                first, last = low // PAGE, -(-high // PAGE)
                for edge in ((first * PAGE, low), (high, min(last * PAGE, self._kept))):
                    self._draft.copy_from(self._original, *edge)
                self._map.write(first, b"\1" * (last - first))

    def write(self, buffer: Buffer) -> int:
        data, start = np.frombuffer(buffer, np.uint8), self._position
        self._position += len(data)
        try:
            self._touch(start, self._position)
            self._draft.write(start, data)
            self._size = max(self._size, self._position)
        except OSError as error:
            self.failure = self.failure or error
        return len(data)

    def truncate(self, size: int) -> None:
        try:
            self._touch(size, self._kept)  # so that growing again brings zeros, not the old bytes
            self._draft.truncate(size)
            self._size = size
        except OSError as error:
            self.failure = self.failure or error

    def apply_to(self, clone: Location) -> None:
        """Give a clone of the original all the changes."""
        file = clone.open("r+")
        file.truncate(min(self._size, self._kept))
        file.truncate(self._size)
        for start, stop, touched in self._runs(0, min(self._size, self._kept)):
            if touched:
                file.copy_from(self._draft, start, stop)
        for start, stop in self._draft.data_ranges(self._kept, self._size):
            file.copy_from(self._draft, start, stop)

    def complete(self) -> None:
        """Copy in the pages that were never touched, so that the draft is a file in its own right."""
        for start, stop, touched in self._runs(0, self._size):
            if not touched:
                for low, high in self._original.data_ranges(start, stop):
                    self._draft.copy_from(self._original, low, high)
