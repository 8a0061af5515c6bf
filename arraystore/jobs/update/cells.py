"""Find the cells in which arrays differ from those that they are to be written into.

A cell is the unit in which an array is compared and written: a chunk, or else a run of elements.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from arraystore.errors import DamagedError
from arraystore.indexing import blocks
from arraystore.indexing.selection import (
    Box,
    Shape,
    box_shape,
    box_within,
    cut,
    run_shape,
    whole_box,
)
from arraystore.jobs.copy.transfer import run_copy
from arraystore.jobs.planning.plan import ArrayPlan, Plan
from arraystore.jobs.runtime.runner import Runner
from arraystore.jobs.runtime.tasks import TaskResult
from arraystore.jobs.sinks.base import Filled, Hints, Sink, Target
from arraystore.jobs.update import likeness
from arraystore.model import elements
from arraystore.model.nodes import ArrayNode
from arraystore.sources.tree import Tree, TreeObject
from arraystore.storage.location import Location
from arraystore.units import KIB

_PLAIN_CELL = 256 * KIB  # the bytes that are written together, where there are no chunks


def cell_of(old: ArrayNode) -> Shape:
    if old.chunks is not None:
        return old.chunks
    rank = len(old.shape) - len(old.origin().get("type_shape", ()))
    extent, element = old.shape[:rank], old.shape[rank:]
    itemsize = KIB if old.dtype.hasobject else old.dtype.itemsize
    return run_shape(extent, itemsize * math.prod(element), _PLAIN_CELL) + element


class _OldArray(Target):
    """`put` writes nothing, and returns the numbers of the cells that it would change."""

    unit: Shape

    def __init__(self, old: ArrayNode, shape: Shape) -> None:
        self._old, self._shape, self.unit = old, shape, cell_of(old)

    def put(self, box: Box, values: np.ndarray) -> TaskResult:
        old, changed = self._old, np.ones(values.shape, bool)
        shared = box_within(box, old.shape)
        inner = whole_box(box_shape(shared))
        with suppress(DamagedError):  # what cannot be read is written again
            if 0 not in box_shape(shared):
                changed[inner] = likeness.differing(
                    cut(values, inner), old.read_box(shared), old.dtype
                )
        if not changed.any():
            return TaskResult()
        places = np.argwhere(blocks.any_in_cells(changed, self.unit))
        return TaskResult(note=blocks.ordinals_of(places, box, self._shape, self.unit).tolist())


class _ComparingSink(Sink):
    activity = "comparing"

    def __init__(self, old: Mapping[TreeObject, ArrayNode]) -> None:
        self._old = old
        self.found: dict[TreeObject, list[np.ndarray]] = {}

    def target(self, item: TreeObject, hints: Hints) -> Target:
        return _OldArray(self._old[item], item.array.shape)

    def start(self, tree: Tree, path: Location) -> None:
        pass

    def accept(self, item: TreeObject, done: TaskResult) -> None:
        self.found.setdefault(item, []).append(np.array(done.note, np.int64))

    def finish(self, tree: Tree, filled: Filled, mark: str | None) -> list[Location]:
        return []


def _skip_shared_holes(array: ArrayPlan, old: ArrayNode) -> None:
    """Where neither side has stored anything, both read as their fill values."""
    new = array.source
    if (stored := new.stored()) is None or (old_stored := old.stored()) is None:
        return
    if elements.to_bytes(new.fill, new.dtype) == elements.to_bytes(old.fill, old.dtype):
        inside = old_stored[1][(old_stored[1] * old_stored[0] < array.shape).all(axis=1)]
        sides = stored, (old_stored[0], inside)
        each = (blocks.occupied(array.shape, array.block, side) or () for side in sides)
        array.places = sorted({place for places in each for place in places})


def changed_cells(
    tree: Tree, old: Mapping[TreeObject, ArrayNode], runner: Runner, scratch: Location
) -> dict[TreeObject, np.ndarray]:
    """The sorted numbers of the cells that differ, for each array that differs or changes shape."""
    sink = _ComparingSink(old)
    plan = Plan(tree.part(tree.root, list(old)), sink, runner.budget)
    for array in plan.arrays:
        _skip_shared_holes(array, old[array.item])
    run_copy(plan, runner, scratch, scratch, None)
    return {
        item: np.sort(np.concatenate(sink.found.get(item, [np.zeros(0, np.int64)])))
        for item in old
        if item in sink.found or item.array.shape != old[item].shape
    }
