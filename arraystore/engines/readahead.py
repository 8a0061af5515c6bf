"""Read a whole array ahead, once scattered reads from a cold disk have cost about as much."""

import functools
import math
import mmap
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
        self._allowance = math.inf  # what scattered reads may still cost during a preload, in bytes

    def preload(self, file: File, mapped: np.ndarray, is_stopped: Callable[[], bool]) -> None:
        """Read whatever is cold now, for a caller that knows that it will need the whole range.

        Touching each page of the `mapped` bytes in order lets the kernel fetch large pieces, and
        copies nothing. That takes much less CPU than reads do, and less than announced pages.
        """
        before, self._next = self._next, self._stop  # which keeps `advance` out of the way
        self._allowance = len(mapped) // 4
        try:
            for start in range(0, len(mapped), _STRETCH):
                stretch = mapped[start : start + _STRETCH]
                stop = self._start + start + len(stretch)
                if is_stopped() or file.current_size() < stop:
                    self._next = before
                    return
                if file.is_cold(stop - 1):
                    stretch[:: mmap.PAGESIZE].max()
        finally:
            self._allowance = math.inf

    def allows_exact(self, reads: int, size: int) -> bool:
        """Whether to ask the disk for just these scattered reads, each of this size.

        That brings the first batches soon, but holds up a preload. So once such reads have cost a
        quarter of what the preload will, they are left to the kernel, which also reads around each.
        """
        self._allowance -= reads * max(size, _SEEK_BYTES)
        return self._allowance > 0

    def advance(self, file: File, reads: int) -> None:
        global _swept
        before, self._next = self._next, self._next + reads * _SEEK_BYTES
        start, stop = max(before, self._start), min(self._next, self._stop)
        if start < stop and _swept + self._stop - start <= _usable_memory() // 4:
            _swept += stop - start
            file.announce([start], [stop - start])
