"""The ways of reading that are compared. Each runs alike in this process or in a worker."""

import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from arraystore.formats import items
from arraystore.opening import open
from arraystore.units import MIB


class Subject(NamedTuple):
    """The first `rows` rows of one array, and the library that is to read them."""

    path: str
    name: str
    rows: int
    through_h5py: bool = False
    follow_external: bool = False

    def open(self) -> Any:
        if self.through_h5py:
            import h5py
            import hdf5plugin  # noqa: F401

            return h5py.File(self.path, "r", rdcc_nbytes=64 * MIB)[self.name]
        found = open(self.path, follow_external=self.follow_external)
        return found if self.name == "/" else found[self.name]


def _shuffled(array: Any, subject: Subject, row_bytes: int, seed: int) -> Iterator[np.ndarray]:
    order = np.random.default_rng(seed).choice(
        subject.rows, min(subject.rows, 1 << 16), replace=False
    )
    size = max(1, min(256, 8 * MIB // row_bytes, subject.rows // 8))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        if not subject.through_h5py:
            yield array[rows]
        else:  # h5py wants them sorted, and is quicker with single rows than with a list of large ones
            by_row = np.argsort(rows)
            yield (
                array[rows[by_row]]
                if row_bytes < 1024 or array.dtype.hasobject
                else np.stack([array[i] for i in rows[by_row].tolist()])
            )[by_row.argsort()]


def _scan(array: Any, subject: Subject, row_bytes: int, seed: int) -> Iterator[np.ndarray]:
    height = (array.chunks or (1,))[0]
    step = max(1, 8 * MIB // row_bytes // height) * height
    for start in range(0, subject.rows, step):
        yield array[start : min(start + step, subject.rows)]


def _columns(array: Any, subject: Subject, row_bytes: int, seed: int) -> Iterator[np.ndarray]:
    for column in np.random.default_rng(seed).permutation(min(array.shape[1], 1024))[:8].tolist():
        yield array[: subject.rows, column]


PATTERNS = {"shuffled": _shuffled, "scan": _scan, "columns": _columns}


def read(
    subject: Subject, pattern: str, row_bytes: int, seed: int, seconds: float, warm: bool
) -> float:
    """Read for about `seconds`, or once through if the cache is cold. Return elements a second."""
    array, count = subject.open(), 0
    if warm:
        next(PATTERNS[pattern](array, subject, row_bytes, seed))
    start = time.perf_counter()
    while True:
        seed += 1000
        for block in PATTERNS[pattern](array, subject, row_bytes, seed):
            count += block.size
            if (elapsed := time.perf_counter() - start) > seconds:
                return count / elapsed
        if not warm:
            return count / elapsed


def checksum(subject: Subject, row_bytes: int, dtype: np.dtype) -> int:
    """A digest of a scan and of the first read of each other pattern."""
    array, total = subject.open(), 0
    for name, pattern in PATTERNS.items():
        for block in (
            pattern(array, subject, row_bytes, 0)
            if name != "columns" or len(array.shape) > 1
            else ()
        ):
            total = zlib.crc32(_canonical(block, dtype), total)
            if name != "scan":
                break
    return total


def _canonical(block: np.ndarray, dtype: np.dtype) -> bytes:
    if dtype.hasobject:
        return b"".join(len(item).to_bytes(8) + item for item in items.pack(block, dtype).flat)
    if dtype.names:  # a copy, field by field, leaves out what lies in the padding
        values = np.zeros(block.shape, dtype)
        values[...] = block
        return values.tobytes()
    return block.astype(np.complex128 if dtype.char in "gG" else dtype).tobytes()
