"""Common requests that an array can serve more quickly than a general selection.

Every default goes through `read`, so a format overrides only those that it has a quicker way for.
"""

import math
import operator
from collections.abc import Sized

import numpy as np

from arraystore.engines.mapped import Region
from arraystore.indexing.keys import checked_index, checked_indices, row_numbers
from arraystore.indexing.selection import (
    Box,
    Selection,
    Shape,
    boxes,
    grid_shape,
    run_shape,
    whole_box,
)
from arraystore.model import dtypes
from arraystore.model.hints import StorageHints
from arraystore.model.runs import Runs

_LENGTHS_BLOCK = 256  # elements, any of which may be large


class ShortCuts(StorageHints):
    dtype: np.dtype

    def read(self, selection: Selection) -> np.ndarray:
        raise NotImplementedError

    def region(self) -> Region | None:
        """The elements, if they lie plainly in one file, checked to be current and all there."""
        return None

    def short_cut(self, key: object) -> object:
        """What NumPy gives for a row or a list of rows, or None for any other key."""
        if type(key) is int or isinstance(key, np.integer):
            row = self.row(int(key))
            return row if row.ndim else row[()]
        return None if (rows := row_numbers(key)) is None else self.take(rows)

    def read_box(self, box: Box) -> np.ndarray:
        return self.read(Selection.of_box(box))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Whole rows, from a 1-D `intp` array whose bounds have not been checked."""
        if region := self.region():
            return region.take(rows)
        shape = self.shape
        return self.read(Selection.of_rows(checked_indices(rows, shape[0]), shape))

    def row(self, index: int) -> np.ndarray:
        """One row, which is 0-d if the array is 1-D."""
        shape = self.shape
        index = checked_index(index, shape[0])
        return self.read_box((slice(index, index + 1), *(slice(0, n) for n in shape[1:])))[0, ...]

    def lengths(self) -> np.ndarray:
        """The length of each ragged element, as int64 in the array's shape; of text, in bytes.

        Unless the format knows `element_sizes`, this reads every element, a block at a time.
        """
        shape, everything = self.shape, Selection.of_box(whole_box(self.shape))
        if 0 not in shape and (sizes := self.element_sizes(everything)) is not None:
            is_ragged = dtypes.holds(self.dtype) == "ragged"
            return sizes // (dtypes.base_of(self.dtype).itemsize if is_ragged else 1)
        found = np.zeros(shape, np.int64)
        chunk = (not self.splits_chunks and self.chunks) or (1,) * len(shape)
        counts = run_shape(grid_shape(shape, chunk), math.prod(chunk), _LENGTHS_BLOCK)
        for box in boxes(shape, tuple(map(operator.mul, counts, chunk))):
            values = self.read_box(box)
            found[box] = np.reshape([_length(item) for item in values.flat], values.shape)
        return found

    def take_runs(
        self, rows: np.ndarray, starts: np.ndarray | None = None, stops: np.ndarray | None = None
    ) -> Runs:
        """Some ragged rows of numbers, in a 1-D array; or `self[row][start:stop]` for each."""
        return Runs.of(self.take(rows), self.dtype, starts, stops)


def can_keep(shape: Shape, dtype: np.dtype) -> bool:
    """Whether `DecodedChunks` can serve an array: it must be able to copy and weigh its elements."""
    kind = dtypes.holds(dtype)
    is_flat = kind == "ragged" and not dtypes.base_of(dtype).hasobject
    return (
        bool(shape) and 0 not in shape and (is_flat or kind in ("fixed", "text", "blob", "string"))
    )


def _length(item: Sized) -> int:
    return len(item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item)
