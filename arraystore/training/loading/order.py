"""The order of an epoch. No I/O.

An epoch is one sequence of positions, and the slot at a position follows from the seed and the
epoch alone. A slot is a sample's number, unless the `Schedule` says otherwise. Each rank takes one
stretch of the positions that remain, so a checkpoint is just the set of positions not yet
delivered, which any number of ranks can divide among themselves.
"""

from collections.abc import Iterator

import numpy as np

from arraystore.indexing.spans import Spans
from arraystore.training.permutation import Permutation
from arraystore.training.sampling.plan import Draw


class Order:
    """The slot at each position. Positions are divided into pools, whose rows are read together."""

    def pool_of(self, position: int) -> tuple[int, int]:
        """The first and the past-the-last position of a position's pool."""
        raise NotImplementedError

    def slots(self, start: int, stop: int) -> np.ndarray:
        """The slots at some positions of one pool."""
        raise NotImplementedError

    def members(self, start: int, stop: int) -> np.ndarray:
        """Ascending slots that include those at some positions of one pool."""
        return np.sort(self.slots(start, stop))

    def runs(self, share: Spans) -> Iterator[tuple[int, int]]:
        """Some positions, cut wherever a pool ends."""
        for start, stop in share:
            while start < stop:
                end = min(stop, self.pool_of(start)[1])
                yield start, end
                start = end


class InOrder(Order):
    def __init__(self, count: int, pools: int) -> None:
        self._count, self._pools = count, pools

    def pool_of(self, position: int) -> tuple[int, int]:
        pool = ((position + 1) * self._pools - 1) // self._count
        return pool * self._count // self._pools, (pool + 1) * self._count // self._pools

    def slots(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop)


class GlobalShuffle(InOrder):
    def __init__(self, count: int, draw: Draw) -> None:
        super().__init__(count, 1)
        self._shuffle = Permutation(count, "epoch", *draw)

    def slots(self, start: int, stop: int) -> np.ndarray:
        return self._shuffle(np.arange(start, stop))


class BlockShuffle(InOrder):
    """Blocks are shuffled, the result is cut into pools, and each pool's slots are shuffled.

    `blocks` has the first slot of each block, and then the total.
    """

    def __init__(self, blocks: np.ndarray, pools: int, draw: Draw) -> None:
        super().__init__(int(blocks[-1]), pools)
        order = Permutation(len(blocks) - 1, "chunks", *draw)(np.arange(len(blocks) - 1))
        self._draw, self._firsts = draw, blocks[order]
        self._offsets = np.concatenate([[0], np.cumsum(np.diff(blocks)[order])])

    def slots(self, start: int, stop: int) -> np.ndarray:
        low, high = self.pool_of(start)
        shuffle = Permutation(high - low, "pool", low, *self._draw)
        mixed = low + shuffle(np.arange(start - low, stop - low))
        block = self._offsets.searchsorted(mixed, "right") - 1
        return self._firsts[block] + mixed - self._offsets[block]

    def members(self, start: int, stop: int) -> np.ndarray:
        low, high = self.pool_of(start)
        if 8 * (stop - start) < high - low:
            return super().members(start, stop)
        # The whole pool can be listed block by block, with no need to shuffle it and sort it again.
        first, last = self._offsets.searchsorted([low, high - 1], "right") - 1
        blocks = first + self._firsts[first : last + 1].argsort()
        begins = self._offsets[blocks].clip(low)
        counts = self._offsets[blocks + 1].clip(None, high) - begins
        starts = self._firsts[blocks] + begins - self._offsets[blocks]
        found = (starts - (counts.cumsum() - counts)).repeat(counts)
        found += np.arange(high - low)
        return found
