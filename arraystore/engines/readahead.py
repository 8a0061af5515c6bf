"""Read a whole array ahead, once scattered reads from a cold disk have cost about as much."""

import functools
from collections.abc import Callable

import numpy as np

from arraystore.storage import system
from arraystore.storage.file import File
from arraystore.units import KIB, MIB

_SEEK_BYTES = 64 * KIB
_STRETCH = 8 * MIB  # one look at the page cache stands for this much
_swept = 0
_usable_memory = functools.cache(system.usable_memory)


class Sweep:
    """Reads a whole range in order, piece by piece, once it has had many small, cold reads.

    One such read costs as much as reading `_SEEK_BYTES` in order. Once they have cost half of what
    the whole range would, each further one prefetches the next `_SEEK_BYTES`. What cannot stay cached
    would be read in vain, so the sweeps of a process cover at most a quarter of its memory.
    """

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._stop = start, stop
        self._next = start - (stop - start) // 2

    def preload(self, file: File, is_stopped: Callable[[], bool]) -> None:
        """Read whatever is cold now, for a caller that knows that it will need the whole range.

        Plain reads in order let the kernel fetch large pieces, at less cost than announced pages.
        """
        scratch = np.empty(MIB // 2, np.uint8)
        before, self._next = self._next, self._stop  # which keeps `advance` out of the way
        for start in range(self._start, self._stop, _STRETCH):
            stop = min(start + _STRETCH, self._stop)
            if is_stopped():
                self._next = before
                return
            if file.is_cold(stop - 1):
                for at in range(start, stop, len(scratch)):
                    file.read_into(at, scratch[: stop - at])

    def advance(self, file: File, reads: int) -> None:
        global _swept
        before, self._next = self._next, self._next + reads * _SEEK_BYTES
        start, stop = max(before, self._start), min(self._next, self._stop)
        if start < stop and _swept + self._stop - start <= _usable_memory() // 4:
            _swept += stop - start
            file.announce([start], [stop - start])
