"""The arithmetic of statistics: what one block contributes, and how two contributions merge.

Every array here keeps the rank of the block, with length 1 along the reduced axes.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from arraystore.indexing.selection import Shape

LONG_LOOP = 2048  # elements, over which the cost of starting NumPy's inner loop vanishes
_SHORT_ROW = 16
_SHORT_SUM = 1 << 15  # so many integers of 16 bits cannot overflow 32


def fold(ufunc: np.ufunc, values: np.ndarray, axes: Shape, dtype: np.dtype | None) -> np.ndarray:
    """`ufunc.reduce` with `keepdims`, arranged so that NumPy's inner loop is long.

    NumPy loops innermost over the last axis, so it is many times slower than it need be when that
    is a short one which is kept, such as the three channels of an image.
    """
    shape = list(values.shape)
    for _, adjacent in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
        run = [axis for _, axis in adjacent]
        start, stop = run[0], run[-1] + 1
        before, after = math.prod(shape[:start]), math.prod(shape[stop:])
        values = values.reshape(before, -1, after)
        width = LONG_LOOP // after
        if (after > 1 or _sums_small_integers(values, dtype)) and 1 < width < values.shape[1] // 4:
            even = values.shape[1] // width * width
            folded = _along_middle(
                ufunc, values[:, :even].reshape(before, -1, width * after), dtype
            )
            rest = values[:, even:].astype(folded.dtype)
            values = np.concatenate([folded.reshape(before, width, after), rest], axis=1)
        values = _along_middle(ufunc, values, dtype)
        shape[start:stop] = [1] * len(run)
    return values.astype(dtype or values.dtype, copy=not axes).reshape(shape)


def _sums_small_integers(values: np.ndarray, dtype: np.dtype | None) -> bool:
    small = values.dtype.kind in "biu" and values.itemsize <= 2
    return small and dtype is not None and dtype.itemsize > 4


def _along_middle(ufunc: np.ufunc, values: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    if values.shape[1] * values.shape[2] <= _SHORT_ROW < len(values):
        return ufunc.reduce(np.ascontiguousarray(values.transpose(1, 2, 0)), 0, dtype).T
    if _sums_small_integers(values, dtype) and values.shape[1] <= _SHORT_SUM:
        return ufunc.reduce(values, 1, np.int32).astype(dtype)  # exact, and quicker
    return ufunc.reduce(values, 1, dtype)


def _count(values: np.ndarray, axes: Shape, mask: np.ndarray | None) -> Any:
    if mask is None:
        return math.prod(values.shape[axis] for axis in axes)
    return fold(np.add, mask, axes, np.dtype(np.int64))


class Total(NamedTuple):
    """A sum, least or greatest value, and how many elements went into it."""

    value: np.ndarray
    size: Any


@dataclass(frozen=True)
class Folding:
    """A sum, minimum or maximum."""

    ufunc: np.ufunc
    dtype: np.dtype | None  # to accumulate in; None for the elements' own
    neutral: Any  # what stands for an element that is masked out

    def of(self, values: np.ndarray, axes: Shape, mask: np.ndarray | None) -> Total:
        if mask is not None:
            values = np.where(mask, values, self.neutral)
        return Total(fold(self.ufunc, values, axes, self.dtype), _count(values, axes, mask))

    def merge(self, a: Total, b: Total) -> Total:
        return Total(self.ufunc(a.value, b.value), a.size + b.size)


class Moments(NamedTuple):
    """The mean is `shift + offset`. Apart, they keep the digits that a large mean would lose."""

    shift: np.ndarray
    offset: np.ndarray
    squares: np.ndarray  # the sum of squared distances from the mean
    size: Any


def squared(values: np.ndarray) -> np.ndarray:
    return values.real**2 + values.imag**2 if values.dtype.kind == "c" else np.square(values)


@dataclass(frozen=True)
class Spread:
    """A variance: the corrected two-pass method in a block, and Chan's formula between blocks."""

    dtype: np.dtype

    def of(self, values: np.ndarray, axes: Shape, mask: np.ndarray | None) -> Moments:
        distances = values.astype(self.dtype, order="C")
        total, size = Folding(np.add, None, 0).of(distances, axes, mask)
        divisor = np.maximum(size, 1)
        shift = total / divisor
        # Spelling out a short last axis lets the subtraction run in long loops, as in `fold`.
        distances -= np.tile(shift, _repeats(values.shape, axes))
        if mask is not None:
            distances[~mask] = 0
        offset = fold(np.add, distances, axes, None) / divisor
        is_real = self.dtype.kind == "f"
        distances = np.square(distances, out=distances) if is_real else squared(distances)
        squares = fold(np.add, distances, axes, None)
        corrected = np.maximum(squares - size * squared(offset), 0)
        return Moments(shift, offset, np.where(np.isinf(squares), squares, corrected), size)

    def merge(self, a: Moments, b: Moments) -> Moments:
        size = a.size + b.size
        share = np.asarray(b.size, a.squares.dtype) / np.maximum(size, 1)
        shift = np.where(a.size, a.shift, b.shift)
        gap = np.where(b.size, (b.shift - shift) + (b.offset - a.offset), 0)
        squares = a.squares + b.squares + squared(gap) * (a.size * share)
        return Moments(shift, a.offset + gap * share, squares, size)


def _repeats(shape: Shape, axes: Shape) -> list[int]:
    """How often to repeat a result along each axis, to match the block over its last few."""
    inner = [axis for axis in axes if math.prod(shape[axis:]) <= LONG_LOOP and axis]
    return [shape[a] if a in inner and len(shape) - 1 not in axes else 1 for a in range(len(shape))]
