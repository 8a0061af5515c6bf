"""Measure every variable-length element of an array, so that no block of them is too large.

A mean would not do, since the long elements may all lie together. What is kept is a few straight
lines, each of which lies above the bytes in every run of consecutive elements: a run of `n` holds
at most `slope * n + burst`. The lowest of the lines is close for runs of any length.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from arraystore.indexing import blocks
from arraystore.indexing.selection import Box, Selection, Shape
from arraystore.model import elements, sizes
from arraystore.model.nodes import ArrayNode
from arraystore.units import MIB
from arraystore.virtual.memory import MemoryArray, is_dask

_SLOPES = np.array([0, *(1 << power for power in range(3, 31))])
_ELEMENTS_A_READ = 128  # few, since their size is not known until they have been read
_ELEMENTS_A_LOOK = 8192  # of an array that is in memory already, or knows their sizes
_LARGEST_CHUNK = 4 * MIB


@dataclass(frozen=True)
class RunSizes:
    mean: float  # the stored bytes of an element
    lines: list[tuple[int, int]]  # each one's slope and burst

    def memory(self, count: int) -> int:
        """The most memory that so many consecutive elements take."""
        return min((slope + sizes.OBJECT_OVERHEAD) * count + burst for slope, burst in self.lines)

    def longest_within(self, memory: int) -> int:
        """How many consecutive elements are sure to fit, or else 1."""
        fitting = (
            (memory - burst) // (slope + sizes.OBJECT_OVERHEAD) for slope, burst in self.lines
        )
        return max(1, *fitting)

    def longest_chunk(self) -> int:
        """How many elements a chunk may have, since reading any of them decodes them all.

        A lone large element is allowed for, or it would make every chunk of the array tiny.
        """
        return self.longest_within(max(_LARGEST_CHUNK, 2 * self.memory(1)))


def measure(node: ArrayNode) -> RunSizes:
    """Read an array through if need be. One that is yet to be computed or to arrive can only be estimated."""
    data = node.data if isinstance(node, MemoryArray) else None
    if node.item_bytes is not None or is_dask(data) or 0 in node.shape:
        mean = sizes.item_bytes(node)
        return RunSizes(mean, [(math.ceil(mean), 0)])
    if (known := without_reading(node)) is not None:
        return known
    count = _ELEMENTS_A_LOOK if isinstance(data, np.ndarray) else _ELEMENTS_A_READ
    meter = _Meter()
    for box in _stored_boxes(node, None if node.splits_chunks else node.chunks, count):
        meter.add(sizes.of_each(node.read_box(box), node.dtype))
    return meter.result(_fill_size(node))


def without_reading(node: ArrayNode) -> RunSizes | None:
    """The measure of an array that knows its `element_sizes`."""
    # Long steps through a sparse array would take in many holes for each stored chunk.
    meter, count = _Meter(), _ELEMENTS_A_LOOK if node.stored() is None else _ELEMENTS_A_READ
    for box in _stored_boxes(node, node.chunks, count):
        if (known := node.element_sizes(Selection.of_box(box))) is None:
            return None
        meter.add((known.ravel() + sizes.LENGTH_BYTES).tolist())
    return meter.result(_fill_size(node))


def _stored_boxes(node: ArrayNode, unit: Shape | None, count: int) -> Iterator[Box]:
    step = blocks.grown(unit or (1,) * len(node.shape), node.shape, 1, count)
    return blocks.each_box(node.shape, step, blocks.occupied(node.shape, step, node.stored()))


def _fill_size(node: ArrayNode) -> int:
    """What was never written reads as the fill value, which may lie anywhere in a run."""
    return 0 if node.stored() is None else math.ceil(elements.mean_size(node.fill, node.dtype))


class _Meter:
    """For each slope, the most by which any run of the sizes so far exceeds it."""

    def __init__(self) -> None:
        self._bursts = np.zeros_like(_SLOPES)
        self._open = np.zeros_like(_SLOPES)  # the same, of the runs that end at the latest element
        self._count = self._largest = 0
        self._waiting: list[int] = []

    def add(self, found: list[int]) -> None:
        self._waiting += found
        if len(self._waiting) >= _ELEMENTS_A_LOOK:
            self._take_in()

    def _take_in(self) -> None:
        waiting, self._waiting = self._waiting, []
        for start in range(0, len(waiting), _ELEMENTS_A_LOOK):
            found = np.array(waiting[start : start + _ELEMENTS_A_LOOK])
            self._count += len(found)
            self._largest = max(self._largest, int(found.max()))
            low = self._largest > _SLOPES  # no run can exceed the others
            excess = self._open[low, None] + np.cumsum(found - _SLOPES[low, None], axis=1)
            excess -= np.minimum(np.minimum.accumulate(excess, axis=1), 0)  # a run starts afresh
            self._bursts[low] = np.maximum(self._bursts[low], excess.max(axis=1))
            self._open[low] = excess[:, -1]

    def result(self, fill: int) -> RunSizes:
        self._take_in()
        lines = [*zip(_SLOPES.tolist(), self._bursts.tolist(), strict=True), (self._largest, 0)]
        total = int(self._bursts[0])
        mean = total / self._count if self._count else fill
        return RunSizes(mean, [(slope + fill, burst) for slope, burst in lines])
