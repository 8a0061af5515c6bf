"""Use the memory of batches again, once nothing can reach them any more.

The kernel clears each fresh page when it is first touched, which costs as much as filling it.
Every view, tensor or `memoryview` of an array made here keeps alive the one flat array beneath
them all. A block is handed out again only when a weak reference shows that this array has gone.
"""

import math
import weakref
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from arraystore.indexing.selection import Shape, blank
from arraystore.units import KIB

_SMALLEST = 128 * KIB  # below this, the C library reuses memory by itself


class Recycler:
    """It watches the last `count` blocks of each field. Older ones are freed in the usual way.

    It needs no lock, since a thread takes a block out of its queue before looking at it.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._blocks: dict[Hashable, deque[tuple[np.ndarray, weakref.ref[np.ndarray]]]] = {}

    def __reduce__(self) -> tuple[type["Recycler"], tuple[int]]:
        return Recycler, (self._count,)

    def blank(self, field: Hashable, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """An array to be filled."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST or dtype.hasobject or dtype.names:
            return blank(shape, dtype)
        blocks, block = self._blocks.setdefault(field, deque(maxlen=self._count)), None
        with suppress(IndexError):  # another thread took the last one
            for _ in range(len(blocks)):
                if (entry := blocks.popleft())[1]() is not None:
                    blocks.append(entry)
                elif size <= len(entry[0]) <= 4 * size:
                    block = entry[0]
                    break
        if block is None:
            block = np.empty(size + size // 256, np.uint8)  # pools differ by a few rows
        # Through a memoryview, so that NumPy makes this the base of all views, and not `block`.
        flat = np.frombuffer(block.data, np.uint8, size)
        blocks.append((block, weakref.ref(flat)))
        return np.ndarray(shape, dtype, flat)
