"""An order in which samples of like length share a batch.

Each rank's stretch of another order is cut into pools of whole batches. A pool is sorted by length
and cut into batches, which are then shuffled. The layout is fixed when the epoch begins, so an
epoch that is resumed with another batch size or world size still gives each sample once.
"""

import bisect
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from arraystore.training.loading.order import Order
from arraystore.training.permutation import Permutation
from arraystore.training.sampling.plan import Draw

# For evenly spread lengths, sorting this many batches together leaves about 1% of padding.
_BATCHES_IN_A_POOL = 100


class BucketLayout(NamedTuple):
    batch_size: int
    edges: list[int]  # the first position of each rank, and then the total

    @classmethod
    def restored(cls, saved: Iterable[int], count: int) -> "BucketLayout":
        size, first, *edges = map(int, saved)
        if size < 1 or first or edges != sorted(edges) or edges[-1:] != [count] or edges[0] < 0:
            raise ValueError("its buckets do not cover the dataset")
        return cls(size, [0, *edges])


class Bucketed(Order):
    """`pools` is the number for each rank, if the inner order's pools are read ahead."""

    def __init__(
        self,
        inner: Order,
        lengths: Callable[[np.ndarray], np.ndarray],
        layout: BucketLayout,
        pools: int | None,
        draw: Draw | None,
    ) -> None:
        self._layout, self._pools = layout, pools

        @functools.lru_cache(3)
        def arranged(low: int, high: int) -> np.ndarray:
            slots = np.concatenate([inner.slots(*run) for run in inner.runs([[low, high]])])
            by_length = slots[lengths(slots).argsort(kind="stable")]
            if draw is None:
                return by_length
            return by_length[_shuffled_batches(high - low, layout.batch_size, low, *draw)]

        self._arranged = arranged

    def pool_of(self, position: int) -> tuple[int, int]:
        size, edges = self._layout
        rank = bisect.bisect_right(edges, position) - 1
        first, end = edges[rank], edges[rank + 1]
        batches = -(-(end - first) // size)
        pools = min(batches, self._pools or max(1, batches // _BATCHES_IN_A_POOL))
        pool = (((position - first) // size + 1) * pools - 1) // batches
        low, high = (first + size * (n * batches // pools) for n in (pool, pool + 1))
        return low, min(high, end)

    def slots(self, start: int, stop: int) -> np.ndarray:
        low, high = self.pool_of(start)
        return self._arranged(low, high)[start - low : stop - low]


def _shuffled_batches(count: int, size: int, *key: int) -> np.ndarray:
    """`range(count)` in shuffled runs of `size`. Whichever run comes last is the short one."""
    runs = -(-count // size)
    order = Permutation(runs, "buckets", *key)(np.arange(runs))
    starts = order * size - (order > order[-1]) * (runs * size - count)
    return (starts[:, None] + np.arange(min(size, count))).ravel()[:count]
