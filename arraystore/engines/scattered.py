"""Pick small ranges from all over a file that is in the page cache."""

import mmap
from contextlib import suppress
from typing import Any

from arraystore.storage.file import File

_VISITS_BEFORE_MAPPING = 3  # a file that is opened for one batch is not worth a mapping


class Picker:
    """Gives something to slice by byte offsets: a mapping, once the file is in regular use.

    Slicing a mapping needs no system call and keeps the GIL, where a `pread` for each of many
    small chunks would hand it back and forth between threads. The caller has checked the file's size.
    """

    def __init__(self, file: File, use_map: bool, small: bool) -> None:
        """If the ranges are `small`, a page that is missing is fetched without its neighbours."""
        self._file, self._visits = file, 0 if use_map and file.mappable else -(1 << 62)
        self._map: mmap.mmap | None = None
        self._advice = mmap.MADV_RANDOM if small else mmap.MADV_NORMAL

    def __getitem__(self, part: slice) -> bytes:
        return self._file.read(part.start, part.stop - part.start)

    def source(self, copying: bool) -> Any:
        """Slices of the result are `bytes` if `copying`, and else may be views."""
        if self._map is None:
            self._visits += 1
            if self._visits == _VISITS_BEFORE_MAPPING:
                with suppress(OSError, ValueError):  # without a mapping it is only slower
                    self._map = self._file.map(0, self._file.size)
                    self._map.madvise(self._advice)
            return self
        return self._map if copying else memoryview(self._map)
