"""How `transform` cuts its source into blocks, and what a worker does with one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NotRequired, TypedDict

from arraystore.errors import UsageError
from arraystore.indexing import blocks
from arraystore.indexing.selection import Box, Selection, Shape, whole_box
from arraystore.jobs.planning.plan import dask_array
from arraystore.jobs.runtime.tasks import TaskResult
from arraystore.jobs.sinks import scratch
from arraystore.jobs.sinks.base import Target
from arraystore.model import dtypes, elements, sizes
from arraystore.model.nodes import ArrayNode
from arraystore.sources.streams import Batch, as_batch
from arraystore.storage.location import Location
from arraystore.units import KIB, MIB, checked_int
from arraystore.virtual.memory import MemoryArray
from arraystore.virtual.transposing import storage_order

# The block, the function's own temporaries, its result, and the encoded result.
COPIES_IN_FUNC = 6


def as_ratio(ratio: Any) -> Fraction:
    """Output length over input length: a number, a fraction, or `(up, down)`."""
    try:
        found = (
            Fraction(*ratio)
            if isinstance(ratio, tuple)
            else Fraction(ratio).limit_denominator(10**7)
        )
    except (TypeError, ValueError, ArithmeticError):
        found = Fraction(0)
    if found <= 0:
        raise UsageError(
            f"ratio must be a positive number, such as 1/400 to shrink 400-fold, not {ratio!r}"
        )
    return found


@dataclass(frozen=True)
class Grid:
    """Blocks along one axis. They depend on the arrays and the memory, never on the workers."""

    axis: int
    length: int
    block: int
    count: int
    overlap: int
    ratio: Fraction | None

    @classmethod
    def plan(
        cls,
        arrays: list[ArrayNode],
        axis: int,
        overlap: int,
        ratio: Fraction | None,
        block: int | None,
        memory: int,
    ) -> "Grid":
        length, step = arrays[0].shape[axis], ratio.denominator if ratio else 1
        overlap = -(-overlap // step) * step
        if block is not None:
            block = -(-checked_int(block, "block") // step) * step
            return cls(axis, length, block, max(1, -(-length // block)), overlap, ratio)
        size = max(1, slice_bytes(arrays, axis))
        most = max(1, min(128 * MIB, memory // (2 * COPIES_IN_FUNC)) // size - 2 * overlap)
        usual = min(4 * blocks.usual_size(size * length), max(256 * KIB, size * length // 32))
        wanted = max(usual // size, 8 * overlap, 1)
        chunk = (
            min(length, max((array.chunks[axis] for array in arrays if array.chunks), default=1))
            or 1
        )
        if overlap:  # which reaches into a chunk on each side
            wanted = max(wanted, 8 * chunk) if 16 * chunk <= length else wanted
        if (common := math.lcm(step, chunk)) <= min(most, max(4 * wanted, length // 4)):
            step = common
        block = step << max(0, (min(wanted, most) // step).bit_length() - 1)
        # A short remainder joins the last block, as filters fail on very short input.
        return cls(
            axis, length, block, max(1, (length + block - 1 - block // 4) // block), overlap, ratio
        )

    def own(self, number: int) -> range:
        stop = self.length if number == self.count - 1 else (number + 1) * self.block
        return range(number * self.block, stop)

    def padded(self, number: int) -> range:
        own = self.own(number)
        return range(max(0, own.start - self.overlap), min(self.length, own.stop + self.overlap))

    def box(self, number: int, shape: Shape) -> Box:
        return along(self.axis, self.padded(number), shape)

    @property
    def rows_out(self) -> int:
        """The length of a block's result, unless the function drops or adds rows of its own accord."""
        return int(self.block * (self.ratio or 1))

    def crosses(self, array: ArrayNode) -> bool:
        """Whether reading blocks straight from an array would decode or scan it several times."""
        in_memory = array.in_memory and array.chunks is None
        if self.count == 1 or array.dtype.hasobject or in_memory or dask_array(array) is not None:
            return False
        if array.chunks is None:
            order = storage_order(array)
            shape, axis = [array.shape[a] for a in order], order.index(self.axis)
            run = self.block * math.prod(shape[axis + 1 :]) * array.dtype.itemsize
            return math.prod(shape[:axis]) > 1 and run < 4 * KIB
        chunk = min(array.chunks[self.axis], self.length)
        extra = (
            2 * -(-self.overlap // chunk) * chunk
            - 2 * self.overlap
            + (chunk if self.block % chunk else 0)
        )
        return extra > self.block // 2

    def trimmed(self, number: int, result: Batch) -> Batch:
        """A block's result without its overlap."""
        if self.ratio is None:
            return result
        own, padded = self.own(number), self.padded(number)
        found, exact = next(iter(result.values())).shape[self.axis], len(padded) * self.ratio
        if found not in (math.floor(exact), math.ceil(exact)):
            raise UsageError(
                f"func turned {len(padded)} rows along axis {self.axis} into {found}, where "
                f"ratio={self.ratio} means {math.ceil(exact)}. With overlap or several split axes, "
                "declare any change of length as ratio, the output's length over the input's"
            )
        start = int((own.start - padded.start) * self.ratio)
        stop = found if number == self.count - 1 else start + self.rows_out
        return {
            path: values[along(self.axis, range(start, stop), values.shape)]
            for path, values in result.items()
        }


def along(axis: int, span: range, shape: Shape) -> Box:
    return (
        *whole_box(shape[:axis]),
        slice(span.start, span.stop, 1),
        *whole_box(shape[axis + 1 :]),
    )


def slice_bytes(arrays: list[ArrayNode], axis: int) -> int:
    """The memory that one step along the axis takes, in all arrays together."""
    return sum(
        math.prod(a.shape[:axis] + a.shape[axis + 1 :])
        * sizes.item_memory(a.dtype, sizes.item_bytes(a))
        for a in arrays
    )


def block_cost(size: int, memory: int) -> int:
    """The memory to allow for a function of a block. A block that is short of room runs alone."""
    return min(COPIES_IN_FUNC * size, max(memory, 2 * size))


def read_blocks(inputs: Mapping[str | None, tuple[ArrayNode, Box]]) -> Any:
    """What the function is given: the block of a lone array, whose name is None, or a dict."""
    # A NumPy source's `read_box` gives a view, and the function is free to change its block.
    given = {
        name: node.read(Selection.of_box(box))
        if isinstance(node, MemoryArray)
        else node.read_box(box)
        for name, (node, box) in inputs.items()
    }
    return given.get(None, given)


def part_directory(directory: Location, number: int, field: int) -> Location:
    """Where one field of a block's result is saved."""
    return directory / f"parts/{number // 1000}/{number}.{field}"


Field = list[Any]  # One result's type as JSON, and the lengths of its other axes.
Fields = dict[str, Field]


class BlockNote(TypedDict):
    """What the journal keeps of a block's results."""

    length: int
    fields: Fields
    placed: NotRequired[bool]  # whether they are in the output already
    item_bytes: NotRequired[dict[str, float]]


@dataclass
class BlockTask:
    """Calls the function on a block, and writes the result.

    A result that is as `expected` goes straight to its place in the output. Any other is saved in
    the scratch directory, to be joined with the rest once all lengths are known.
    """

    func: Callable[[Any], Any]
    grid: Grid
    directory: Location
    expected: Mapping[str, tuple[Target, Field]] | None = None

    def __call__(
        self, number: int, inputs: Mapping[str | None, tuple[ArrayNode, Box]]
    ) -> TaskResult:
        grid, padded = self.grid, self.grid.padded(number)
        given = read_blocks(inputs)
        try:
            result = self.func(given)
            del given
            result = grid.trimmed(number, as_batch(result, grid.axis))
            types = {path: dtypes.inferred(values) for path, values in result.items()}
        except Exception as error:
            error.add_note(f"in the block {padded.start}:{padded.stop} along axis {grid.axis}")
            raise
        length = next(iter(result.values())).shape[grid.axis]
        fields = {
            path: [
                dtypes.to_json(types[path]),
                [n for a, n in enumerate(values.shape) if a != grid.axis],
            ]
            for path, values in result.items()
        }
        note: BlockNote = {"length": length, "fields": fields}
        fits = length == grid.rows_out or number == grid.count - 1
        expected = self.expected or {}
        if expected and fits and fields == {path: spec for path, (_, spec) in expected.items()}:
            span = range(number * grid.rows_out, number * grid.rows_out + length)
            done = [
                expected[p][0].put(along(0, span, v.shape), v) for p, v in result.items() if v.size
            ]
            paths = [path for each in done for path in each.paths]
            return TaskResult(paths, note=note | {"placed": True})
        saved = []
        for field, path in enumerate(sorted(result) if length else ()):
            saved += scratch.save(
                part_directory(self.directory, number, field), result[path], types[path]
            )
        note["item_bytes"] = {
            path: elements.mean_size(v[:64], types[path]) for path, v in result.items()
        }
        return TaskResult(scratch=saved, note=note)
