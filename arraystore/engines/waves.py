"""Fetch the chunks of one read in a few large waves, where each request waits for a server."""

import itertools
import threading
from collections.abc import Callable, Iterator

import numpy as np

from arraystore.indexing.selection import Selection, Shape, pieces
from arraystore.units import MIB

_WAVE_BYTES = 128 * MIB  # when decoded
_MOST_CHUNKS = 1 << 16
_MOST_RAGGED_CHUNKS = 512  # whose sizes are not known beforehand


def needed(selection: Selection, shape: Shape, chunk: Shape) -> Iterator[Shape]:
    """The chunks that a selection touches, in the order in which the engine asks for them."""
    rows = selection.rows(shape) if shape and chunk[1:] == shape[1:] else None
    if isinstance(rows, np.ndarray):
        numbers: list[int] | range = np.unique(rows // chunk[0]).tolist()
    elif rows is not None and rows.step == 1:
        numbers = range(rows.start // chunk[0], -(-rows.stop // chunk[0]))
    else:
        return (piece.chunk for piece in pieces(selection, chunk))
    rest = (0,) * (len(shape) - 1)
    return ((number, *rest) for number in numbers)


class Waves:
    """Stands in for a source's `fetch`, and keeps each chunk only until it is asked for."""

    def __init__(
        self,
        fetch: Callable[[np.ndarray], list[bytes | None]],
        chunks: Iterator[Shape],
        nbytes: int | None,
    ) -> None:
        self._fetch, self._coming, self._lock = fetch, chunks, threading.Lock()
        self._size = min(_WAVE_BYTES // nbytes + 1, _MOST_CHUNKS) if nbytes else _MOST_RAGGED_CHUNKS
        self._held: dict[Shape, bytes | None] = {}

    def fetch(self, chunks: np.ndarray) -> list[bytes | None]:
        wanted = list(map(tuple, chunks.tolist()))
        with self._lock:
            while missing := [chunk for chunk in wanted if chunk not in self._held]:
                wave = list(itertools.islice(self._coming, self._size)) or missing
                places = np.array(wave, np.int64).reshape(len(wave), chunks.shape[1])
                self._held.update(zip(wave, self._fetch(places), strict=True))
            return list(map(self._held.pop, wanted))
