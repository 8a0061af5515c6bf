"""The ways of reading that are compared. Each runs alike in this process or in a worker."""

import io
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from arraystore.model import elements
from arraystore.opening import open
from arraystore.storage.backends import spelled
from arraystore.storage.remote.file import Stream
from arraystore.units import KIB, MIB


class Subject(NamedTuple):
    """The first `rows` rows of one array, and the library that is to read them."""

    path: str
    name: str
    follow_external: bool
    rows: int = 0
    row_bytes: int = 0
    through_h5py: bool = False

    def open(self) -> Any:
        if self.through_h5py:
            import h5py
            import hdf5plugin  # noqa: F401

            path = spelled(self.path)
            # h5py makes many small reads, for each of which a large buffer would be fetched anew.
            file = io.BufferedReader(Stream(path.open()), 64 * KIB) if path.remote else self.path
            return h5py.File(file, "r", rdcc_nbytes=64 * MIB)[self.name]
        found = open(self.path, follow_external=self.follow_external)
        return found if self.name == "/" else found[self.name]


def _shuffled(array: Any, subject: Subject, seed: int) -> Iterator[np.ndarray]:
    order = np.random.default_rng(seed).choice(
        subject.rows, min(subject.rows, 1 << 16), replace=False
    )
    size = max(1, min(256, 8 * MIB // subject.row_bytes, subject.rows // 8))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        yield _through_h5py(array, rows, subject.row_bytes) if subject.through_h5py else array[rows]


def _through_h5py(dataset: Any, rows: np.ndarray, row_bytes: int) -> np.ndarray:
    """h5py wants rows sorted, and is quicker with single ones than with a list of large ones."""
    order = np.argsort(rows)
    if row_bytes < KIB or dataset.dtype.hasobject:
        found = dataset[rows[order]]
    else:
        found = np.stack([dataset[row] for row in rows[order].tolist()])
    return found[order.argsort()]


def _scan(array: Any, subject: Subject, seed: int) -> Iterator[np.ndarray]:
    height = (array.chunks or (1,))[0]
    step = max(1, 8 * MIB // subject.row_bytes // height) * height
    for start in range(0, subject.rows, step):
        yield array[start : min(start + step, subject.rows)]


def _columns(array: Any, subject: Subject, seed: int) -> Iterator[np.ndarray]:
    for column in np.random.default_rng(seed).permutation(min(array.shape[1], 1024))[:8].tolist():
        yield array[: subject.rows, column]


_PATTERNS = {"shuffled": _shuffled, "scan": _scan, "columns": _columns}


def patterns(shape: tuple[int, ...]) -> list[str]:
    return [name for name in _PATTERNS if name != "columns" or len(shape) > 1]


def read(subject: Subject, pattern: str, seconds: float, warm: bool, seed: int) -> float:
    """Read for about `seconds`, or once through if the cache is cold. Return elements a second."""
    array, count, blocks = subject.open(), 0, _PATTERNS[pattern]
    if warm:
        next(blocks(array, subject, seed))
    start = time.perf_counter()
    while True:
        seed += 1000
        for block in blocks(array, subject, seed):
            count += block.size
            if (elapsed := time.perf_counter() - start) > seconds:
                return count / elapsed
        if not warm:
            return count / elapsed


def checksum(subject: Subject, dtype: np.dtype) -> int:
    """A digest of a scan and of the first read of each other pattern."""
    array, total = subject.open(), 0
    for name in patterns(array.shape):
        blocks = _PATTERNS[name](array, subject, 0)
        for block in blocks if name == "scan" else [next(blocks)]:
            total = zlib.crc32(_canonical(block, dtype), total)
    return total


def _canonical(block: np.ndarray, dtype: np.dtype) -> bytes:
    if dtype.hasobject:
        return b"".join(len(item).to_bytes(8) + item for item in elements.pack(block, dtype).flat)
    if dtype.names:  # a copy, field by field, leaves out what lies in the padding
        values = np.zeros(block.shape, dtype)
        values[...] = block
        return values.tobytes()
    return block.astype(np.complex128 if dtype.char in "gG" else dtype).tobytes()
