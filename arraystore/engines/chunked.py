"""The chunked engine: fetch, decode and scatter only the chunks that a selection needs, on threads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from arraystore.engines import threads
from arraystore.engines.chunks import ChunkCoder
from arraystore.engines.files import Buffer
from arraystore.errors import DamagedError
from arraystore.indexing.selection import Piece, Selection, Shape, blank, pieces
from arraystore.units import KIB, MIB

_SMALLEST_GROUP = 64 * KIB
_LARGEST_GROUP = MIB  # decoded bytes that are still in the CPU's cache when they are scattered
_RAGGED_GROUP = 256


class ChunkSource(Protocol):
    """Where a format keeps its chunks. Each is named by its coordinates in the chunk grid."""

    def fetch(self, chunks: np.ndarray) -> list[bytes | None]:
        """The stored bytes of each chunk, or None for one that was never written."""

    def describe(self, chunk: Sequence[int]) -> str:
        """Name a chunk and its file, for an error."""


class ChunkStore(ChunkSource, Protocol):
    """A source that can be changed, one shard of chunks at a time."""

    def exclusive(self, shard: Shape) -> AbstractContextManager[None]:
        """Keep other writers away from a shard."""

    def replace(self, shard: Shape, chunks: np.ndarray, stored: Sequence[Buffer | None]) -> None:
        """Replace some chunks of a shard in one step."""


class Chunked:
    """Reads and writes an array of a given shape through a chunk source."""

    def __init__(self, shape: Shape, coder: ChunkCoder, source: ChunkSource) -> None:
        self.shape, self.coder, self.source = shape, coder, source
        self._whole_rows = bool(shape) and coder.shape[1:] == shape[1:]

    def _decode(self, chunks: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        stored = self.source.fetch(chunks)
        if out is None:
            out = blank((len(chunks), *self.coder.shape), self.coder.dtype)
        try:
            self.coder.decode(stored, out)
        except ValueError as error:
            if len(chunks) > 1:  # decode them singly, to name the one at fault
                for place in range(len(chunks)):
                    self._decode(chunks[place : place + 1])
            where = self.source.describe(chunks[0].tolist())
            raise DamagedError(f"{where} is damaged: {error}") from None
        return out

    def _group_size(self, count: int) -> int:
        """How many chunks one thread takes at a time."""
        share = -(-count // (threads.helper_count() + 1))
        if self.coder.ragged:
            return max(1, min(max(share, 16), _RAGGED_GROUP, 65536 // self.coder.count))
        size = max(_SMALLEST_GROUP, min(_LARGEST_GROUP, share * self.coder.nbytes))
        return 1 if self.coder.nbytes >= 2 * _SMALLEST_GROUP else size // self.coder.nbytes or 1

    def _row_chunks(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        chunks = np.zeros((len(numbers), len(self.shape)), np.int64)
        chunks[:, 0] = numbers
        return chunks

    def read(self, selection: Selection) -> np.ndarray:
        out = blank(selection.shape, self.coder.dtype)
        if not out.size:
            return out
        rows = selection.rows(self.shape) if self._whole_rows else None
        if isinstance(rows, np.ndarray):
            self._read_rows(rows, out)
        elif rows is not None and rows.step == 1:
            self._read_run(rows.start, rows.stop, out)
        else:
            self._read_pieces(selection, out)
        return out

    def _read_run(self, start: int, stop: int, out: np.ndarray) -> None:
        """Read consecutive rows. Chunks that lie wholly inside are decoded straight into `out`."""
        height = self.coder.shape[0]
        first, last = start // height, -(-stop // height)
        if last - first == 1 and stop - start < height:
            out[...] = self._decode(self._row_chunks([first]))[0, start % height :][: len(out)]
            return
        if last - first == 1:
            self._decode(self._row_chunks([first]), out)
            return
        low = min(last, -(-start // height))
        high = max(low, stop // height)
        edges = sorted({first, *range(low, high, self._group_size(last - first)), high, last})

        def read(span: tuple[int, int]) -> None:
            chunks = self._row_chunks(np.arange(*span))
            top, bottom = span[0] * height, span[1] * height
            into = out[max(top, start) - start : bottom - start]
            if len(into) == bottom - top:
                self._decode(chunks, into)
            else:
                into[...] = self._decode(chunks)[0, max(top, start) - top :][: len(into)]

        threads.spread(read, itertools.pairwise(edges))

    def _read_rows(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Read scattered rows in storage order, decoding each chunk once."""
        height = self.coder.shape[0]
        order = np.argsort(rows)
        numbers, within = np.divmod(rows[order], height)
        is_new = np.ones(len(rows), bool)
        is_new[1:] = numbers[1:] != numbers[:-1]
        starts = [*np.flatnonzero(is_new).tolist(), len(rows)]
        chunks = self._row_chunks(numbers[is_new])
        picks = (np.cumsum(is_new) - 1) * height + within
        size = self._group_size(len(chunks))

        def read(first: int) -> None:
            some = chunks[first : first + size]
            start, stop = starts[first], starts[first + len(some)]
            if height == 1 == stop - start:
                self._decode(some, out[order[start] : order[start] + 1])
                return
            decoded = self._decode(some).reshape(-1, *self.shape[1:])
            if height > 1 or len(some) < stop - start:
                decoded = decoded.take(picks[start:stop] - first * height, 0)
            out[order[start:stop]] = decoded

        threads.spread(read, range(0, len(chunks), size))

    def _read_pieces(self, selection: Selection, out: np.ndarray) -> None:
        def read(group: list[Piece]) -> None:
            decoded = self._decode(_coordinates(group))
            for place, (_, inner, outer) in enumerate(group):
                out[outer] = inner.get(decoded[place, ...])

        size = self._group_size(max(2, out.size // self.coder.count))
        threads.spread(read, _grouped(pieces(selection, self.coder.shape), size))

    def write(
        self, selection: Selection, block: np.ndarray, store: ChunkStore, shards: Shape
    ) -> None:
        """Change the selected elements. A chunk that is partly selected is read under the lock."""
        per_shard = np.array(shards, np.int64) // np.array(self.coder.shape, np.int64)

        def write_shard(piece: Piece) -> None:
            parts = list(pieces(piece.inner, self.coder.shape))
            chunks = _coordinates(parts) + np.array(piece.chunk, np.int64) * per_shard
            values = block[piece.outer]
            stored: list[Buffer | None] = [None] * len(parts)

            def encode(places: list[int]) -> None:
                for place in places:
                    stored[place] = self._changed_chunk(chunks[place], parts[place], values)

            groups = _grouped(iter(range(len(parts))), self._group_size(len(parts)))
            with store.exclusive(piece.chunk):
                threads.spread(encode, groups)
                store.replace(piece.chunk, chunks, stored)

        for piece in pieces(selection, shards):
            write_shard(piece)

    def _changed_chunk(self, chunk: np.ndarray, part: Piece, values: np.ndarray) -> Buffer:
        new = values[part.outer]
        # The array's end does not complete a chunk: another process may have appended to it.
        if not part.inner.point_axes and math.prod(new.shape) == self.coder.count:
            return self.coder.encode(new)
        old = self._decode(chunk[None])[0, ...]
        part.inner.put(old, new)
        return self.coder.encode(old)

    def cut_chunk(self, chunk: np.ndarray, length: int) -> Buffer | None:
        """A stored chunk with its rows from `length` on reset to fill; None if that is all of them."""
        kept = length - int(chunk[0]) * self.coder.shape[0]
        return self.coder.encode(self._decode(chunk[None])[0, :kept]) if kept > 0 else None


def _coordinates(group: Sequence[Piece]) -> np.ndarray:
    return np.array([piece.chunk for piece in group], np.int64).reshape(
        len(group), len(group[0].chunk)
    )


def _grouped(items: Iterator, size: int) -> Iterator[list]:
    while group := list(itertools.islice(items, size)):
        yield group
