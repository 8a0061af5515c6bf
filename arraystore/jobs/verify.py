"""Read everything in a file or store, or compare two, whatever their formats."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.errors import ArrayStoreError, DamagedError, WrongTypeError
from arraystore.formats import detect, dtypes, items
from arraystore.formats.attributes import Attribute
from arraystore.formats.nodes import ArrayNode, GroupNode, SoftLink, TypeNode, join_path
from arraystore.indexing.selection import Box, box_shape
from arraystore.jobs import blocks
from arraystore.jobs.budget import COPIES, Budget
from arraystore.jobs.run import Runner
from arraystore.jobs.sources import Source
from arraystore.jobs.tasks import Done, Task
from arraystore.jobs.tree import Item, Tree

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
    return Report(_Check(trees, budget).run(progress))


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
        if self._differs(path, "the kind of object", _kind(a, a.path), _kind(b, b.path)):
            return
        for name in {**a.attributes, **b.attributes}:
            if name not in a.attributes or name not in b.attributes:
                self.problems.append(
                    f"{path}: attribute {name!r} is only in the {_SIDES[name in b.attributes]}"
                )
            else:
                self._compare_attributes(
                    f"{path}: attribute {name!r}", a.attributes[name], b.attributes[name]
                )
        if a.origin.get("user_block", b"") != b.origin.get("user_block", b""):
            self.problems.append(f"{path}: the user block differs")
        if isinstance(a.node, ArrayNode | TypeNode) and isinstance(b.node, ArrayNode | TypeNode):
            alike = self._compare_types(path, a.node.dtype, b.node.dtype, a.origin, b.origin)
            if (
                isinstance(a.node, ArrayNode)
                and not self._differs(path, "the shape", a.node.shape, b.array.shape)
                and alike
            ):
                self.arrays.append((a, b))
        if (
            a.origin.get("ordered")
            and b.origin.get("ordered")
            and a.members.keys() == b.members.keys()
        ):
            self._differs(path, "the order of members", list(a.members), list(b.members))
        for name in sorted({*a.members, *b.members}):
            inner, left, right = join_path(path, name), a.members.get(name), b.members.get(name)
            if left is None or right is None:
                if inner not in self.unreadable:
                    self.problems.append(f"{inner}: only in the {_SIDES[left is None]}")
            elif (
                isinstance(left, Item) and isinstance(right, Item) and a.owns(name) and b.owns(name)
            ):
                self._compare(left, right)
            else:
                self._differs(inner, "the link", _kind(left, inner), _kind(right, inner))

    def _compare_types(self, path: str, a: np.dtype, b: np.dtype, *origins: dict[str, Any]) -> bool:
        if _essence(a) != _essence(b):
            names = [dtypes.show(dtype) for dtype in (a, b)]
            self._differs(
                path, "the type", *(names if names[0] != names[1] else map(_essence, (a, b)))
            )
            return False
        exact = [origin["type"] for origin in origins if "type" in origin]
        if len(set(exact)) == 2:
            from arraystore.formats.hdf5 import types

            if types.decode(exact[0]) != types.decode(exact[1]):
                self.problems.append(f"{path}: the exact HDF5 type differs")
        return True

    def _compare_attributes(self, label: str, a: Attribute, b: Attribute) -> None:
        a, b = a.typed(), b.typed()
        assert a.dtype is not None and b.dtype is not None
        shapes = [None if side.values is None else side.values.shape for side in (a, b)]
        if self._compare_types(label, a.dtype, b.dtype, a.origin, b.origin) and not self._differs(
            label, "the shape", *shapes
        ):
            if a.values is not None and (
                fault := _first_difference(
                    a.values, b.values, a.dtype, b.dtype, [0] * a.values.ndim
                )
            ):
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
        stored = blocks.item_bytes(nodes[0])
        itemsize, grids = (
            blocks.item_memory(nodes[0].dtype, stored),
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
            note=_first_difference(
                found[0], found[1], group[0].array.dtype, group[1].array.dtype, corner
            )
        )


def _paired_roots(a: Tree, b: Tree) -> tuple[Item, Item]:
    """A lone array is compared with the only dataset of a file, which is where `export` puts it."""
    if isinstance(a.root.node, ArrayNode) != isinstance(b.root.node, ArrayNode):
        if len(a.arrays) == len(b.arrays) == 1:
            return a.arrays[0], b.arrays[0]
    return a.root, b.root


def _kind(member: Any, path: str) -> str:
    if not isinstance(member, Item):
        where = "" if isinstance(member, SoftLink) else f" in {member.file}"
        return f"a link to {member.path}{where}"
    if member.path != path:
        return f"a hard link to {member.path}"
    if isinstance(member.node, ArrayNode):
        return "a null dataset" if member.node.null else "an array"
    return "a group" if isinstance(member.node, GroupNode) else "a named type"


def _essence(dtype: np.dtype) -> str:
    """A type, without the differences that are only how each format spells it."""
    kind = dtypes.holds(dtype)
    if dtype.names:
        return json.dumps([(name, _essence(field)) for name, field, _ in dtypes.fields(dtype)])
    if dtype.subdtype:
        return f"{_essence(dtype.subdtype[0])}{dtype.subdtype[1]}"
    if kind in ("ragged", "blob"):
        return f"ragged {_essence(dtypes.base_of(dtype))}"
    if kind in ("text", "string") or dtype.kind == "U":
        return "string"
    labels = sorted((dtype.metadata or {}).get("enum", {}).items())
    return kind if dtype.hasobject else f"{dtype.str}{labels or ''}"


def _differing(a: np.ndarray, b: np.ndarray, a_type: np.dtype, b_type: np.dtype) -> np.ndarray:
    if a_type.names:
        found = np.zeros(a.shape, bool)
        for name in a_type.names:
            inner = _differing(
                a[name], b[name], *(dtypes.split_block(t[name])[0] for t in (a_type, b_type))
            )
            found |= inner.any(axis=tuple(range(a.ndim, inner.ndim)))
        return found
    if a_type.kind not in "OU":
        return items.differing(a, b)
    left, right = (
        items.pack(v, dtypes.TEXT if t.kind == "U" else t) for v, t in ((a, a_type), (b, b_type))
    )
    found = np.array(left != right)
    if (
        dtypes.holds(a_type) == dtypes.holds(b_type) == "ragged"
    ):  # their bytes may differ in padding
        bases = [dtypes.split_block(dtypes.base_of(t))[0] for t in (a_type, b_type)]
        for index in map(tuple, np.argwhere(found)):
            rows = [np.asarray(side[index], base) for side, base in zip((a, b), bases, strict=True)]
            found[index] = (
                rows[0].shape != rows[1].shape or _differing(rows[0], rows[1], *bases).any()
            )
    return found


def _first_difference(
    a: np.ndarray, b: np.ndarray, a_type: np.dtype, b_type: np.dtype, corner: list[int]
) -> tuple[list[int], str] | None:
    unequal = _differing(a, b, a_type, b_type)
    if not unequal.any():
        return None
    local = np.unravel_index(unequal.argmax(), unequal.shape)
    index = [int(at + i) for at, i in zip(corner, local, strict=True)]
    where = f", first at {index}" if index else ""
    return index, f"values differ{where}: {a[local]!s:.100} against {b[local]!s:.100}"
