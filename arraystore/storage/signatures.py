"""Tell whether a file has changed, even if it was written through a memory mapping.

A write through a mapping moves the file's time only when it dirties a clean page. So a signature
is taken in three steps: note the times, wait until the clock has moved on, and write the dirty
pages out. Every later write then gives the file another time. A file system in memory never cleans
a page, so there the signature holds a checksum of the contents as well.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from arraystore.errors import naming
from arraystore.storage import system
from arraystore.storage.files import File
from arraystore.units import MIB

_TICK_NS = 20_000_000  # file times advance in steps of up to 10 ms
_COARSE_TICK_NS = 2 * 10**9  # or, where they have no fractions, of up to two seconds


@dataclass(frozen=True)
class Signature:
    """The state of one file. Two are equal if its contents are, whatever `chmod` did between."""

    inode: int
    size: int
    modified: int
    status_changed: int = field(compare=False)
    checksum: str | None = None

    def numbers(self) -> list[int]:
        return [self.inode, self.size, self.modified, self.status_changed]


def take(paths: Iterable[str]) -> list[Signature | None]:
    """For each file, a signature that any later change to it alters; None if it is absent."""
    found = [(path, glance(path)) for path in paths]
    now = time.time_ns()
    times = [s.status_changed for _, s in found if s is not None and s.status_changed <= now]
    if (wait := max((t + _tick(t) - now for t in times), default=0)) > 0:
        time.sleep(wait / 1e9)
    return [signature and _armed(path, signature) for path, signature in found]


def glance(path: str) -> Signature | None:
    """A file's times and size alone. A difference proves a change, but equality proves nothing."""
    with naming(path):
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
    return Signature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def has_changed(path: str, taken: Signature | None) -> bool:
    """Whether a file has been written, replaced, made or removed since `take`."""
    if taken is None or taken.checksum is None:
        return glance(path) != taken
    return glance(path) != replace(taken, checksum=None) or _checksum(File(path)) != taken.checksum


def _tick(file_time: int) -> int:
    return _TICK_NS if file_time % 10**9 else _COARSE_TICK_NS


def _armed(path: str, signature: Signature) -> Signature:
    # What cannot be opened cannot be read by the job either, so its times are enough.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return signature
    file = File(path)
    with naming(path):
        if system.clean_pages(file.fd):
            return signature
    return replace(signature, checksum=_checksum(file))


def _checksum(file: File) -> str:
    """A digest of the CRC of each MiB. A hole counts as the zeros that a mapped read makes of it."""
    import google_crc32c

    digest, block = hashlib.sha256(), np.empty(MIB, np.uint8)
    offset, size = 0, file.status.st_size
    with naming(file.path):
        while (offset := system.next_data(file.fd, offset, size)) < size:
            offset -= offset % MIB
            data = block[: os.preadv(file.fd, [block.data], offset)]
            if data.max(initial=0):
                digest.update(f"{offset}:{google_crc32c.value(data)} ".encode())
            offset += MIB
    return digest.hexdigest()
