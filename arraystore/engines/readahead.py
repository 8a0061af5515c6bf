"""Tell the kernel about a batch's byte ranges before reading them, but only on a cold cache.

Announced ranges are fetched side by side and exactly, where page faults would fetch one at a time
with a wide margin around each. On a warm cache announcing costs more than the read. The cache
counts as cold if one sampled byte is missing from it, or if this process has gone to the disk
since the last batch, which is what catches a partly cached file.
"""

import functools
from collections.abc import Iterable

from arraystore.storage import system
from arraystore.units import KIB

_LARGEST_ADVICE = 128 * KIB  # Linux cuts a longer one down to the device's read-ahead window
_SEEK_BYTES = 64 * KIB
_last_reads = _swept = 0
_usable_memory = functools.cache(system.usable_memory)


def is_cold(fd: int, offset: int) -> bool:
    global _last_reads
    before, _last_reads = _last_reads, system.disk_reads()
    return before != _last_reads or not system.is_cached(fd, offset)


def announce(fd: int, offsets: Iterable[int], sizes: Iterable[int]) -> None:
    for offset, size in zip(offsets, sizes, strict=False):
        for done in range(0, size, _LARGEST_ADVICE):
            system.will_need(fd, offset + done, min(size - done, _LARGEST_ADVICE))


class Sweep:
    """Reads a whole range in order, a stretch at a time, once it has had many small, cold reads.

    Those cost as much each as `_SEEK_BYTES` read in order. So when they have cost a good part of
    what the whole would, each pays for one more stretch. What cannot stay cached would be read in
    vain, so all the sweeps of a process together cover at most a quarter of its memory.
    """

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._stop = start, stop
        self._next = start - (stop - start) // 2

    def advance(self, fd: int, reads: int) -> None:
        global _swept
        before, self._next = self._next, self._next + reads * _SEEK_BYTES
        start, stop = max(before, self._start), min(self._next, self._stop)
        if start < stop and _swept + self._stop - start <= _usable_memory() // 4:
            _swept += stop - start
            announce(fd, [start], [stop - start])
