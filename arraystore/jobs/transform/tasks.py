"""The tasks that call a function on each block of its sources, and what a worker does in one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np

from arraystore.indexing.selection import Box, Selection
from arraystore.jobs.runtime.budget import Budget
from arraystore.jobs.runtime.tasks import Task, TaskResult
from arraystore.jobs.sinks import scratch
from arraystore.jobs.sinks.base import Target
from arraystore.jobs.transform.splitting import COPIES_IN_FUNC, cell_bytes, spanning
from arraystore.jobs.transform.tiling import Tiling
from arraystore.model import dtypes, elements
from arraystore.model.nodes import ArrayNode
from arraystore.sources.streams import Batch, as_batch
from arraystore.storage.location import Location
from arraystore.virtual.memory import MemoryArray

Inputs = Mapping[str | None, tuple[ArrayNode, Box]]  # A lone array has the name None.
Field = list[Any]  # One result's type as JSON, and the lengths of the axes that are not split.
Fields = dict[str, Field]


class SourceBlocks:
    """Aligned arrays, cut by a tiling. `what` is how to name a block if one exceeds the budget."""

    def __init__(
        self, sources: Mapping[str, ArrayNode], tiling: Tiling, budget: Budget, what: str
    ) -> None:
        self.sources, self.tiling = {name or None: node for name, node in sources.items()}, tiling
        self.cell_bytes = cell_bytes(sources.values(), tiling.axes)
        self.nbytes = self.cell_bytes * math.prod(grid.length for grid in tiling.grids)
        # The memory to allow for a task. A block that is short of room runs alone.
        size = self.cell_bytes * tiling.largest
        self.cost = min(COPIES_IN_FUNC * size, max(budget.memory, 2 * size))
        budget.require(self.cost, what)

    def tasks(
        self,
        call: Callable[[int, Inputs], TaskResult],
        numbers: Iterable[int],
        kind: str,
        tag: str = "",
    ) -> Iterator[Task]:
        """A task for each of these blocks. Its key is `kind`, the block's number and `tag`."""
        tiling, sources = self.tiling, self.sources
        local = any(node.local for node in sources.values())
        for n in numbers:
            inputs = {name: a.narrowed(tiling.box(n, a.shape)) for name, a in sources.items()}
            size = tiling.cells(n) * self.cell_bytes
            yield Task(f"{kind} {n}{tag}", call, (n, inputs), size, self.cost, local)


def read_blocks(inputs: Inputs) -> Any:
    """What the function is given: the block of a lone array, or a dict of blocks."""
    # A NumPy source's `read_box` gives a view, and the function is free to change its block.
    given = {
        name: node.read(Selection.of_box(box))
        if isinstance(node, MemoryArray)
        else node.read_box(box)
        for name, (node, box) in inputs.items()
    }
    return given.get(None, given)


@contextmanager
def naming_block(tiling: Tiling, number: int) -> Iterator[None]:
    """Say in any error which block the function was given."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in {tiling.describe(number)}")
        raise


def part_directory(directory: Location, number: int, field: int) -> Location:
    """Where one field of a block's result is saved."""
    return directory / f"parts/{number // 1000}/{number}.{field}"


class BlockNote(TypedDict):
    """What the journal keeps of a block's results."""

    length: int
    fields: Fields
    placed: NotRequired[bool]  # whether they are in the output already
    item_bytes: NotRequired[dict[str, float]]


@dataclass
class TileTask:
    """Calls the function on a tile, and saves the result without its halo."""

    func: Callable[[Any], Any]
    tiling: Tiling
    directory: Location

    def __call__(self, number: int, inputs: Inputs) -> TaskResult:
        result, types, fields = self._compute(number, inputs)
        lengths = [next(iter(result.values())).shape[axis] for axis in self.tiling.axes]
        note = {"lengths": lengths, "fields": dict(sorted(fields.items()))}
        return TaskResult(scratch=self._save(number, result, types), note=note)

    def _compute(self, number: int, inputs: Inputs) -> tuple[Batch, dict[str, np.dtype], Fields]:
        given, axes = read_blocks(inputs), self.tiling.axes
        with naming_block(self.tiling, number):
            result = self.func(given)
            del given
            for grid, at in self.tiling.places(number):
                result = grid.trimmed(at, as_batch(result, grid.axis))
            types = {path: dtypes.inferred(values) for path, values in result.items()}
        fields: Fields = {}
        for path, values in result.items():
            others = [n for axis, n in enumerate(values.shape) if axis not in axes]
            fields[path] = [dtypes.to_json(types[path]), others]
        return result, types, fields

    def _save(self, number: int, result: Batch, types: Mapping[str, np.dtype]) -> list[Location]:
        saved = []
        for field, path in enumerate(sorted(result)):
            place = part_directory(self.directory, number, field)
            saved += scratch.save(place, result[path], types[path])
        return saved


@dataclass
class BlockTask(TileTask):
    """Calls the function on a block along one axis, and writes the result.

    A result that is as `expected` goes straight to its place in the output. Any other is saved in
    the scratch directory, to be joined with the rest once all lengths are known.
    """

    expected: Mapping[str, tuple[Target, Field]] | None = None

    def __call__(self, number: int, inputs: Inputs) -> TaskResult:
        (grid,), (result, types, fields) = self.tiling.grids, self._compute(number, inputs)
        length = next(iter(result.values())).shape[grid.axis]
        note: BlockNote = {"length": length, "fields": fields}
        fits = length == grid.rows_out or number == grid.count - 1
        expected = self.expected or {}
        if expected and fits and fields == {path: spec for path, (_, spec) in expected.items()}:
            rows = {0: range(number * grid.rows_out, number * grid.rows_out + length)}
            done = [
                expected[p][0].put(spanning(rows, v.shape), v) for p, v in result.items() if v.size
            ]
            paths = [path for each in done for path in each.paths]
            return TaskResult(paths, note=note | {"placed": True})
        saved = self._save(number, result, types) if length else []
        note["item_bytes"] = {
            path: elements.mean_size(v[:64], types[path]) for path, v in result.items()
        }
        return TaskResult(scratch=saved, note=note)
