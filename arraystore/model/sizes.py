"""How much room an array's elements take, stored and in memory."""

import math

import numpy as np

from arraystore.indexing.selection import chunk_box, grid_shape, run_shape
from arraystore.model import items
from arraystore.model.nodes import ArrayNode

_OBJECT_OVERHEAD = 120


def item_bytes(node: ArrayNode) -> float:
    """The stored size of an element: for variable lengths, the mean of samples across the array."""
    if node.item_bytes is not None:
        return node.item_bytes
    if not node.dtype.hasobject or 0 in node.shape:
        return node.dtype.itemsize
    sample = run_shape(node.shape, 1, 8)
    grid = grid_shape(node.shape, sample)
    places = np.unique(np.linspace(0, math.prod(grid) - 1, 8, dtype=np.int64))
    found = (
        node.read_box(chunk_box(np.unravel_index(p, grid), sample, node.shape)) for p in places
    )
    return float(np.mean([items.mean_size(values, node.dtype) for values in found]))


def item_memory(dtype: np.dtype, stored: float) -> int:
    return math.ceil(stored) + _OBJECT_OVERHEAD if dtype.hasobject else dtype.itemsize
