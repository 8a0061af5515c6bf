"""Where the cache gets its elements, whether it may keep them, and whether they are still true."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from arraystore.indexing.selection import (
    Box,
    Selection,
    Shape,
)
from arraystore.storage.file import File

# The references are weak, so that the bound on open files holds. A closed file proves nothing.
Files = tuple[weakref.ref[File], ...]

_local = threading.local()


@contextmanager
def bypassed() -> Iterator[None]:
    """Keep nothing that this thread reads: for jobs, which plan their reads within a budget."""
    before, _local.bypassed = getattr(_local, "bypassed", False), True
    try:
        yield
    finally:
        _local.bypassed = before


def is_bypassed() -> bool:
    return getattr(_local, "bypassed", False)


class Decoder(Protocol):
    """What reads an array when the cache cannot."""

    def files_of(self, box: Box) -> list[File] | None:
        """Open files, one of which any change to a box must change. None if there are no such."""

    def decode(self, selection: Selection) -> np.ndarray: ...

    def decode_chunks(self, chunks: list[Shape]) -> Sequence[np.ndarray]:
        """Whole chunks, by their places in the grid. One at the array's edge may be cut off there."""

    def read_directly(self, key: Any) -> object:
        """What NumPy gives for a key, if that needs no whole chunk in our hands. Else None."""


def are_current(files: Files) -> bool:
    for reference in files:  # noqa: SIM110  `all` would take as long as the test itself.
        if (file := reference()) is None or not file.is_current():
            return False
    return True
