"""Tell whether a file has changed, even if it was written through a memory mapping.

A write through a mapping moves the file's time only when it dirties a clean page. So a signature
is taken in three steps: note the times, wait until the clock has moved on, and write the dirty
pages out. Every later write then gives the file another time. A file system in memory never cleans
a page, so there the signature holds a checksum of the contents as well.
"""

import hashlib
import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from arraystore.errors import ReadOnlyError, naming
from arraystore.storage.file import File, Status
from arraystore.storage.location import Location
from arraystore.units import MIB

T = TypeVar("T")
_TICK_NS = 20_000_000  # file times advance in steps of up to 10 ms
_COARSE_TICK_NS = 2 * 10**9  # or, where they have no fractions, of up to two seconds


def take(paths: Iterable[Location]) -> list[Status | None]:
    """For each file, a signature that any later change to it alters; None if it is absent."""
    listed = list(paths)
    found = list(zip(listed, _each(listed, lambda path: path.status()), strict=True))
    now = time.time_ns()
    times = [s.status_changed for _, s in found if s is not None and s.status_changed <= now]
    if (wait := max((t + tick(t) - now for t in times), default=0)) > 0:
        time.sleep(wait / 1e9)
    return [signature and _armed(path, signature) for path, signature in found]


def first_changed(paths: list[Location], taken: list[Status | None]) -> Location | None:
    """The first of some files that `has_changed`."""
    then = dict(zip(paths, taken, strict=True))
    changed = _each(paths, lambda path: has_changed(path, then[path]))
    return next(itertools.compress(paths, changed), None)


def _each(paths: list[Location], work: Callable[[Location], T]) -> list[T]:
    remote = next((path for path in paths if path.remote), None)
    return remote.each(work, paths) if remote else list(map(work, paths))


def has_changed(path: Location, taken: Status | None) -> bool:
    """Whether a file has been written, replaced, made or removed since `take`."""
    if taken is None or taken.checksum is None:
        return path.status() != taken
    return (
        path.status() != replace(taken, checksum=None) or _checksum(path.open()) != taken.checksum
    )


def tick(file_time: int) -> int:
    """How far the clock must move on before a file can be given a later time than this."""
    return _TICK_NS if file_time % 10**9 else _COARSE_TICK_NS


def _armed(path: Location, signature: Status) -> Status:
    if path.remote or not path.is_file():
        return signature
    try:
        file = path.open()
    except ReadOnlyError:  # The job cannot read it either, so its times are enough.
        return signature
    return (
        signature if file.expose_mapped_writes() else replace(signature, checksum=_checksum(file))
    )


def _checksum(file: File) -> str:
    """A digest of the CRC of each MiB. A hole counts as the zeros that a mapped read makes of it."""
    import google_crc32c

    digest, done = hashlib.sha256(), 0
    with naming(file.path):
        for start, stop in file.data_ranges(0, file.size):
            for offset in range(max(done, start - start % MIB), stop, MIB):
                data, done = file.read_some(offset, MIB), offset + MIB
                if np.frombuffer(data, np.uint8).any():
                    digest.update(f"{offset}:{google_crc32c.value(data)} ".encode())
    return digest.hexdigest()
