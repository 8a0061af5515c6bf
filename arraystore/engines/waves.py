"""Fetch the chunks of one read in a few large waves, where each request waits for a server."""

import itertools
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from arraystore.engines.chunks import ChunkCoder, ChunkSource
from arraystore.indexing.selection import Selection, Shape, pieces
from arraystore.units import MIB

_WAVE_BYTES = 128 * MIB  # when decoded
_MOST_CHUNKS = 1 << 16
_MOST_RAGGED_CHUNKS = 512  # whose sizes are not known beforehand


def _needed(selection: Selection, shape: Shape, chunk: Shape) -> Iterator[Shape]:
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
    """Stands in for a remote source during one read, and keeps each chunk until it is asked for."""

    remote = mapped = False

    def __init__(
        self, source: ChunkSource, selection: Selection, shape: Shape, coder: ChunkCoder
    ) -> None:
        self._source, self._coming = source, _needed(selection, shape, coder.shape)
        fitting = min(_WAVE_BYTES // coder.nbytes + 1, _MOST_CHUNKS)
        self._size = _MOST_RAGGED_CHUNKS if coder.ragged else fitting
        self._held: dict[Shape, bytes | None] = {}
        self._lock = threading.Lock()
        self._failure: Exception | None = None

    def fetch(self, chunks: np.ndarray) -> list[bytes | None]:
        wanted = list(map(tuple, chunks.tolist()))
        with self._lock:
            while missing := [chunk for chunk in wanted if chunk not in self._held]:
                if self._failure:  # Another thread's wave was to bring these.
                    raise self._failure
                wave = list(itertools.islice(self._coming, self._size)) or missing
                places = np.array(wave, np.int64).reshape(len(wave), chunks.shape[1])
                try:
                    self._held.update(zip(wave, self._source.fetch(places), strict=True))
                except Exception as error:
                    self._failure = error
                    raise
            return list(map(self._held.pop, wanted))

    def fetch_one(self, chunk: Shape) -> bytes | None:
        return self.fetch(np.array([chunk], np.int64))[0]

    def pick(self, rows: list[int], copying: bool) -> None:
        return None

    def describe(self, chunk: Sequence[int]) -> str:
        return self._source.describe(chunk)
