"""Read everything in a file or store, or compare two, whatever their formats."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.errors import ArrayStoreError, DamagedError, WrongTypeError
from arraystore.formats import detect
from arraystore.indexing import blocks
from arraystore.indexing.selection import Box, box_shape
from arraystore.jobs.runtime.budget import COPIES, Budget
from arraystore.jobs.runtime.runner import Runner
from arraystore.jobs.runtime.tasks import Done, Task
from arraystore.jobs.verify.differences import essence, first_difference
from arraystore.model import dtypes, items, sizes
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, TypeNode, join_path
from arraystore.model.references import readable
from arraystore.sources.source import Source
from arraystore.sources.tree import Item, Tree, member_kind

_SIDES = ("first", "second")


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if nothing is wrong."""

    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self.problems) or "ok"


def verify(
    a: Any,
    b: Any = None,
    *,
    follow_external: bool = False,
    workers: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> Report:
    """Read all of `a`, checking its checksums and files, or compare it with `b`.

    A comparison covers structure, links, types, attributes and values, bit for bit, and names the
    first differing element of each array. Chunks and compression may differ.
    """
    budget = Budget.of("threads", workers, memory)
    trees = []
    for given in (a,) if b is None else (a, b):
        source = Source(given, follow_external=follow_external)
        try:
            trees.append(source.survey(comparing=True))
        except DamagedError as error:
            if not all(map(detect.kind_of, source.paths)):
                raise  # it is not a damaged file, but some other thing
            return Report([str(error)])
        if source.stream is not None:
            raise WrongTypeError("verify needs arrays that it can slice, not batches or tables")
    return Report(list(map(readable, _Check(trees, budget).run(progress))))


class _Check:
    def __init__(self, trees: list[Tree], budget: Budget) -> None:
        self.trees, self.budget = trees, budget
        self.problems = [f"{path}: {problem}" for tree in trees for path, problem in tree.problems]
        self.unreadable = {path for tree in trees for path, _ in tree.problems}
        self.arrays: list[tuple[Item, ...]] = []
        self.first: dict[str, tuple[list[int], str]] = {}  # the earliest fault in each array

    def run(self, progress: bool) -> list[str]:
        if len(self.trees) == 1:
            self.arrays = [(item,) for item in self.trees[0].arrays]
        elif "/" not in self.unreadable:
            self._compare(*_paired_roots(*self.trees))
        total = sum(group[0].array.nbytes for group in self.arrays)
        with Runner(self.budget, show=progress) as runner:
            runner.run("verifying", self._tasks(), total, self._accept)
        return self.problems + [
            f"{path}: {fault}" for path, (_, fault) in sorted(self.first.items())
        ]

    def _accept(self, task: Task, done: Done) -> None:
        if done.note is not None:
            self.first[task.key] = min(self.first.get(task.key, done.note), done.note)

    def _differs(self, path: str, what: str, *sides: Any) -> bool:
        if sides[0] != sides[1]:
            self.problems.append(
                f"{path}: {what} differs: {sides[0]!s:.200} against {sides[1]!s:.200}"
            )
        return bool(sides[0] != sides[1])

    def _compare(self, a: Item, b: Item) -> None:
        path = a.path
        if self._differs(
            path, "the kind of object", member_kind(a, a.path), member_kind(b, b.path)
        ):
            return
        for name in {**a.attributes, **b.attributes}:
            label = f"{path}: attribute {name!r}"
            if name in a.attributes and name in b.attributes:
                self._compare_attributes(label, a.attributes[name], b.attributes[name])
            else:
                self.problems.append(f"{label} is only in the {_SIDES[name in b.attributes]}")
        if _both_have("ordered_attributes", a, b) and a.attributes.keys() == b.attributes.keys():
            self._differs(path, "the order of attributes", list(a.attributes), list(b.attributes))
        self._differs(path, "the comment", a.origin.get("comment"), b.origin.get("comment"))
        if a.origin.get("user_block", b"") != b.origin.get("user_block", b""):
            self.problems.append(f"{path}: the user block differs")
        if isinstance(a.node, TypeNode) and isinstance(b.node, TypeNode):
            self._compare_types(path, a.node.dtype, b.node.dtype, a.origin, b.origin)
        elif isinstance(a.node, ArrayNode):
            self._compare_arrays(a, b)
        else:
            self._compare_members(a, b)

    def _compare_members(self, a: Item, b: Item) -> None:
        if _both_have("ordered", a, b) and a.members.keys() == b.members.keys():
            self._differs(a.path, "the order of members", list(a.members), list(b.members))
        for name in sorted({*a.members, *b.members}):
            inner, left, right = join_path(a.path, name), a.members.get(name), b.members.get(name)
            if left is None or right is None:
                if inner not in self.unreadable:
                    self.problems.append(f"{inner}: only in the {_SIDES[left is None]}")
            elif a.owns(name) and b.owns(name):
                assert isinstance(left, Item) and isinstance(right, Item)
                self._compare(left, right)
            else:
                self._differs(
                    inner, "the link", member_kind(left, inner), member_kind(right, inner)
                )

    def _compare_arrays(self, a: Item, b: Item) -> None:
        path, left, right = a.path, a.array, b.array
        alike = self._compare_types(path, left.dtype, right.dtype, a.origin, b.origin)
        if self._differs(path, "the shape", left.shape, right.shape) or not alike:
            return
        self.arrays.append((a, b))
        if _both_have("type", a, b):  # both came from HDF5, which states these too
            self._differs(path, "the maximum shape", _maxshape(a), _maxshape(b))
            if first_difference(left.fill, right.fill, left.dtype, right.dtype, []):
                self.problems.append(
                    f"{path}: the fill value differs: {left.fill} against {right.fill}"
                )

    def _compare_types(self, path: str, a: np.dtype, b: np.dtype, *origins: dict[str, Any]) -> bool:
        if essence(a) != essence(b):
            names = [dtypes.show(dtype) for dtype in (a, b)]
            self._differs(
                path, "the type", *(names if names[0] != names[1] else map(essence, (a, b)))
            )
            return False
        exact = [origin["type"] for origin in origins if "type" in origin]
        if len(set(exact)) == 2:
            from arraystore.formats.hdf5 import types

            if not types.alike(*exact):
                self.problems.append(f"{path}: the exact HDF5 type differs")
        if len(exact) == 2:
            self._differs(path, "the named type", *(o.get("named_type") for o in origins))
        return True

    def _compare_attributes(self, label: str, a: Attribute, b: Attribute) -> None:
        a, b = a.typed(), b.typed()
        assert a.dtype is not None and b.dtype is not None
        shapes = [None if side.values is None else side.values.shape for side in (a, b)]
        alike = self._compare_types(label, a.dtype, b.dtype, a.origin, b.origin)
        if not alike or self._differs(label, "the shape", *shapes) or a.values is None:
            return
        if fault := first_difference(a.values, b.values, a.dtype, b.dtype, [0] * a.values.ndim):
            self.problems.append(f"{label}: {fault[1]}")

    def _tasks(self) -> Iterator[Task]:
        for group in self.arrays:
            try:
                yield from self._array_tasks(group)
            except ArrayStoreError as error:
                self.first[group[0].path] = [], str(error)

    def _array_tasks(self, group: tuple[Item, ...]) -> Iterator[Task]:
        nodes = [item.array for item in group]
        for node in nodes:
            node.check()
        shape, largest = nodes[0].shape, self.budget.largest_block // len(nodes)
        stored = sizes.item_bytes(nodes[0])
        itemsize, grids = (
            sizes.item_memory(nodes[0].dtype, stored),
            [node.chunks for node in nodes],
        )
        block = blocks.block_for(shape, itemsize, grids[0], grids[-1], largest)
        if block is None:  # the two cross, so take as much of the second as fits
            block = blocks.grown(grids[0] or grids[-1] or (), shape, itemsize, largest)
        occupied = [blocks.occupied(shape, block, node.stored()) for node in nodes]
        fills = {items.to_bytes(node.fill, node.dtype) for node in nodes}
        places = (
            None
            if None in occupied or len(fills) > 1
            else sorted({p for each in occupied for p in each or ()})
        )
        for box in blocks.each_box(shape, block, places):
            count = math.prod(box_shape(box))
            yield Task(
                group[0].path,
                self._check_box,
                (group, box),
                count * nodes[0].dtype.itemsize,
                COPIES * len(nodes) * count * itemsize,
            )

    def _check_box(self, group: tuple[Item, ...], box: Box) -> Done:
        corner = [s.start for s in box]
        try:
            found = [
                t.relocated(i.node, i.array.read_box(box), i.array.dtype)
                for t, i in zip(self.trees, group, strict=True)
            ]
        except ArrayStoreError as error:
            return Done(note=(corner, str(error)))
        if len(found) == 1:
            return Done()
        return Done(
            note=first_difference(
                found[0], found[1], group[0].array.dtype, group[1].array.dtype, corner
            )
        )


def _paired_roots(a: Tree, b: Tree) -> tuple[Item, Item]:
    """A lone array is compared with the only dataset of a file, which is where `export` puts it."""
    unlike = isinstance(a.root.node, ArrayNode) != isinstance(b.root.node, ArrayNode)
    if unlike and len(a.arrays) == len(b.arrays) == 1:
        return a.arrays[0], b.arrays[0]
    return a.root, b.root


def _both_have(fact: str, a: Item, b: Item) -> bool:
    return fact in a.origin and fact in b.origin


def _maxshape(item: Item) -> tuple[int | None, ...]:
    """As an export would state it: an array may have outgrown its limit in a store."""
    shape = item.array.shape
    limits = item.origin.get("maxshape", ())
    padded = [*limits, *shape[len(limits) :]]
    return tuple(
        None if most is None else max(most, n) for most, n in zip(padded, shape, strict=True)
    )
