"""The order of an epoch, and each rank's share of it. No I/O.

An epoch is one sequence of positions, and the sample at a position follows from the seed and the
epoch alone. Each rank takes one stretch of the positions that remain, so a checkpoint is just the
set of positions not yet delivered, which any number of ranks can divide among themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arraystore.indexing import spans
from arraystore.indexing.spans import Spans
from arraystore.training.permutation import Permutation

_SEGMENT = 1 << 15


class Order:
    """The sample at each position.

    With `blocks`, the first sample of each chunk and then the total, the shuffle has two levels:
    chunks are shuffled, the result is cut into `pools`, and each pool's samples are shuffled.
    """

    def __init__(
        self, count: int, key: tuple[int, int] | None, blocks: np.ndarray | None, pools: int
    ) -> None:
        self._count, self._key, self._blocks, self._pools = count, key, blocks, pools
        if key is not None and blocks is None:
            self._shuffle = Permutation(count, "epoch", *key)
        elif key is not None and blocks is not None:
            order = Permutation(len(blocks) - 1, "chunks", *key)(np.arange(len(blocks) - 1))
            self._firsts = blocks[order]
            self._offsets = np.concatenate([[0], np.cumsum(np.diff(blocks)[order])])

    def _pool_of(self, position: int) -> tuple[int, int]:
        pool = ((position + 1) * self._pools - 1) // self._count
        return pool * self._count // self._pools, (pool + 1) * self._count // self._pools

    def segments(self, share: Spans) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of positions that lie in one pool: the first position of each, and its samples."""
        for start, stop in share:
            size = _SEGMENT // 16  # small at first, so that the first batch comes at once
            while start < stop:
                end = min(stop, start + size if self._blocks is None else self._pool_of(start)[1])
                yield start, self._samples(start, end)
                start, size = end, _SEGMENT

    def _samples(self, start: int, stop: int) -> np.ndarray:
        positions = np.arange(start, stop)
        if self._key is None:
            return positions
        if self._blocks is None:
            return self._shuffle(positions)
        low, high = self._pool_of(start)
        mixed = low + Permutation(high - low, "pool", low, *self._key)(positions - low)
        block = self._offsets.searchsorted(mixed, "right") - 1
        return self._firsts[block] + mixed - self._offsets[block]


@dataclass(frozen=True)
class Sharing:
    """How ranks divide positions into batches."""

    batch_size: int
    world_size: int
    even: bool
    drop_last: bool

    def _stretch(self, remaining: Spans, rank: int) -> Spans:
        left = spans.count(remaining)
        return spans.cut(
            remaining, rank * left // self.world_size, (rank + 1) * left // self.world_size
        )

    def share(self, remaining: Spans, rank: int, total: int) -> Spans:
        """The positions that a rank delivers, in order."""
        own, left = self._stretch(remaining, rank), spans.count(remaining)
        if self.drop_last:
            usable = left // self.world_size if self.even else spans.count(own)
            return spans.cut(own, 0, usable // self.batch_size * self.batch_size)
        if self.even and spans.count(own) < -(-left // self.world_size):
            repeated = (total - 1 - rank) % total
            return [*own, [repeated, repeated + 1]]
        return own

    def after(self, remaining: Spans, steps: int) -> Spans:
        """What remains once every rank has delivered `steps` batches."""
        stretches = (self._stretch(remaining, rank) for rank in range(self.world_size))
        return spans.union(*(spans.cut(own, steps * self.batch_size, 1 << 62) for own in stretches))
