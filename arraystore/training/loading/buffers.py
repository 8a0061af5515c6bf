"""Reading ahead for fields whose chunks hold many rows, so that each is decoded once an epoch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from arraystore.model import items, sizes
from arraystore.model.nodes import ArrayNode
from arraystore.training.loading.background import Task, Threads
from arraystore.training.samples import Samples
from arraystore.units import KIB, MIB

_CHEAP_CHUNK = 16 * KIB  # decoding this much for one row costs about what fetching the row does
_SEQUENTIAL_POOL = 16 * MIB


class Buffering:
    """How each field is read: held whole if it is small, through pools, or a batch at a time.

    The size of a ragged row is estimated from a sample. That sets only how many rows a pool has:
    whatever the estimate, an epoch gives each sample once, and a saved state records its pools.
    """

    def __init__(
        self, nodes: list[ArrayNode], samples: Samples, buffer: int, shuffle: bool
    ) -> None:
        self.held: list[int] = []
        self.pooled: list[int] = []
        self.blocks: np.ndarray | None = None
        weights = {}
        for number, node in enumerate(nodes):
            if node.chunks and node.chunks[0] > 1:
                item = sizes.item_memory(node.dtype, sizes.item_bytes(node))
                weights[number] = math.prod(node.shape[1:]) * item
        room = buffer // 8
        for number in sorted(weights, key=weights.__getitem__):
            node, height = nodes[number], (nodes[number].chunks or (1,))[0]
            if weights[number] * node.shape[0] <= room and not node.dtype.hasobject:
                self.held.append(number)
                room -= weights[number] * node.shape[0]
            elif height * weights[number] > _CHEAP_CHUNK and height > (samples.window or 1):
                self.pooled.append(number)
        self.pool_samples = len(samples) or 1
        if self.pooled and len(samples):
            edges = nodes[self.pooled[-1]].chunk_edges()  # of the field with the most to decode
            assert edges is not None
            self.blocks = np.unique([0, *samples.count_before(edges), len(samples)])
            rows = min(samples.stride, samples.window or 1)
            sample_bytes = 32 * (samples.window or 1) + rows * sum(weights[n] for n in self.pooled)
            longest = int(np.diff(self.blocks).max())
            # One pool is in use while the next is decoded.
            size = (
                buffer // 2
                if shuffle
                else min(buffer // 2, max(_SEQUENTIAL_POOL, 8 * longest * sample_bytes))
            )
            self.pool_samples = max(longest, size // sample_bytes)

    def pools(self, count: int, world_size: int) -> int:
        """A multiple of the number of ranks, so that no two decode the same pool."""
        return world_size * max(1, -(-count // (world_size * self.pool_samples)))


class DecodedRows(NamedTuple):
    """Some decoded rows of each buffered field. `rows` of None means all of them."""

    rows: np.ndarray | None
    values: dict[int, np.ndarray]

    def pick(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        places = rows if self.rows is None else self.rows.searchsorted(rows)
        return {number: _owned(values.take(places, 0)) for number, values in self.values.items()}


def _owned(values: np.ndarray) -> np.ndarray:
    """Copy ragged elements too, which overlapping windows would otherwise share."""
    if values.dtype != object or not values.size or not isinstance(values.flat[0], np.ndarray):
        return values
    return items.objects([row.copy() for row in values.flat], values.shape, values.dtype)


class Decoder:
    """Decodes pools, one at a time, on threads of its own."""

    def __init__(self, nodes: list[ArrayNode]) -> None:
        self._nodes = nodes
        self.thread = Threads(1, "buffer", helped=True)

    def start(self, fields: list[int], rows: np.ndarray | None) -> Task[DecodedRows]:
        return self.thread.start(lambda: self._load(fields, rows))

    def _load(self, fields: list[int], rows: np.ndarray | None) -> DecodedRows:
        rows = None if rows is None else np.unique(rows)
        found = {}
        for number in fields:
            node = self._nodes[number]
            if not self.thread.stopped:
                whole = tuple(slice(0, n) for n in node.shape)
                found[number] = node.read_box(whole) if rows is None else node.take(rows)
        return DecodedRows(rows, found)


class PlannedBatch(NamedTuple):
    """One batch, as stretches of samples with the pool that has the rows of each."""

    position: int
    stretches: list[tuple[np.ndarray, Task[DecodedRows] | None]]


def plan_batches(
    segments: Iterator[tuple[int, np.ndarray]],
    size: int,
    buffering: Buffering,
    samples: Samples,
    decoder: Decoder,
) -> Iterator[PlannedBatch]:
    def started(segment: tuple[int, np.ndarray] | None) -> tuple | None:
        if segment is None or not buffering.pooled:
            return segment and (*segment, None)
        return (*segment, decoder.start(buffering.pooled, samples.rows(segment[1])))

    batch, missing = PlannedBatch(0, []), size
    following = started(next(segments, None))
    while following is not None:
        position, indices, pool = following
        # The next pool is started a little way into this one, when the one before has been let go.
        following, looked, done = None, False, 0
        while done < len(indices):
            if not batch.stretches:
                batch = PlannedBatch(position + done, [])
            stretch = indices[done : done + missing]
            batch.stretches.append((stretch, pool))
            done, missing = done + len(stretch), missing - len(stretch)
            if not looked and 4 * done >= len(indices):
                following, looked = started(next(segments, None)), True
            if not missing:
                yield batch
                batch, missing = PlannedBatch(0, []), size
    if batch.stretches:
        yield batch
