"""Index maps: for each element of a result, where it lies in the array that was indexed.

Any NumPy index is one such map, and two maps compose into one, so a view of a view costs no
more to read than a single index.
"""

import math
from typing import NamedTuple

import numpy as np

from arraystore.indexing.selection import Selection, Shape, cut


class Stride(NamedTuple):
    """A coordinate that steps evenly along one axis of the result."""

    axis: int
    values: range


# An array coordinate has the result's rank, with length 1 along axes that it does not follow.
Coordinate = int | Stride | np.ndarray


class IndexMap(NamedTuple):
    """The shape of a result, and one coordinate for each axis of the indexed array."""

    shape: Shape
    coordinates: tuple[Coordinate, ...]

    @classmethod
    def of_selection(cls, selection: Selection) -> "IndexMap":
        shape, count = selection.shape, selection.point_axes
        found: dict[int, Coordinate] = {}
        for place, (axis, part) in enumerate(zip(selection.order, selection.key, strict=True)):
            if place < count:
                found[axis] = part.reshape(-1, *[1] * (len(shape) - 1))
            else:
                values = range(part.start, part.stop, part.step)
                found[axis] = Stride(place - count + bool(count), values)
        return cls(shape, tuple(found[axis] for axis in range(len(found))))

    def spelled_out(self, coordinate: Coordinate) -> np.ndarray:
        """Any coordinate as an array coordinate."""
        if isinstance(coordinate, Stride):
            axis, values = coordinate
            shape = [-1 if i == axis else 1 for i in range(len(self.shape))]
            return (np.arange(len(values)) * values.step + values.start).reshape(shape)
        if isinstance(coordinate, int):
            return np.full([1] * len(self.shape), coordinate)
        return coordinate

    def then(self, inner: "IndexMap") -> "IndexMap":
        """The map that indexes this map's result with `inner`."""
        if 0 in inner.shape:
            return IndexMap(inner.shape, (0,) * len(self.coordinates))
        return IndexMap(inner.shape, tuple(_compose(c, inner) for c in self.coordinates))


def _compose(coordinate: Coordinate, inner: IndexMap) -> Coordinate:
    if isinstance(coordinate, int):
        return coordinate
    if isinstance(coordinate, Stride):
        values, index = coordinate.values, inner.coordinates[coordinate.axis]
        if isinstance(index, Stride):
            step = values.step * index.values.step
            start = values[index.values.start]
            return Stride(index.axis, range(start, start + step * len(index.values), step))
        return values.start + values.step * index
    key = tuple(
        inner.spelled_out(index) if length > 1 else 0
        for index, length in zip(inner.coordinates, coordinate.shape, strict=True)
    )
    picked = coordinate[key]
    return int(picked.item()) if picked.size == 1 else picked


class Transfer:
    """The selection that a non-empty map needs, and the moves between its block and the result."""

    def __init__(self, index: IndexMap) -> None:
        self._shape = index.shape
        arrays = [c for c in index.coordinates if isinstance(c, np.ndarray)]
        followed = sorted({axis for c in arrays for axis, n in enumerate(c.shape) if n > 1})
        spanned = [n if axis in followed else 1 for axis, n in enumerate(index.shape)]
        points, slices = {}, {}
        self._axes, self._flips = list(followed), [slice(None)] * len(followed)
        for axis, c in enumerate(index.coordinates):
            if isinstance(c, Stride) and c.axis not in followed:
                values = c.values if c.values.step > 0 else c.values[::-1]
                slices[axis] = slice(
                    values[0], values[-1] + 1, values.step if len(values) > 1 else 1
                )
                self._axes.append(c.axis)
                self._flips.append(slice(None, None, 1 if c.values.step > 0 else -1))
            elif isinstance(c, int) or (isinstance(c, np.ndarray) and c.size == 1):
                at = c if isinstance(c, int) else int(c.item())
                slices[axis] = slice(at, at + 1, 1)
            else:
                points[axis] = np.broadcast_to(index.spelled_out(c), spanned).ravel()
        self.selection = Selection(
            (*points, *slices), (*points.values(), *slices.values()), len(points)
        )

    def to_result(self, block: np.ndarray) -> np.ndarray:
        """Arrange a selected block as NumPy would return it, copying only if its order changes."""
        axes, shape = self._axes, self._shape
        result = cut(block.reshape([shape[axis] for axis in axes]), self._flips)
        result = result.transpose(sorted(range(len(axes)), key=axes.__getitem__))
        result = result.reshape([n if axis in axes else 1 for axis, n in enumerate(shape)])
        if result.size != math.prod(shape):
            return np.broadcast_to(result, shape).copy()
        if not result.flags.c_contiguous:
            return result.copy()
        return block if block.shape == shape and result.strides == block.strides else result

    def to_block(self, values: np.ndarray) -> np.ndarray:
        """Arrange values of the result's shape as the selected block."""
        axes = self._axes
        kept = values[(*(slice(None) if a in axes else -1 for a in range(values.ndim)), ...)]
        ranks = sorted(axes)
        arranged = cut(kept.transpose([ranks.index(axis) for axis in axes]), self._flips)
        return arranged.reshape(self.selection.shape)
