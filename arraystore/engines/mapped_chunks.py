"""Small reads of unfiltered chunks, each as one NumPy gather from a mapping of their file."""

import math
import mmap
from typing import Any

import numpy as np

from arraystore.indexing.keys import basic_box, row_numbers
from arraystore.indexing.selection import Box, Shape, strides
from arraystore.units import KIB, MIB

_LARGEST_GATHER = MIB  # More is worth threads, and a look at whether the file is cold.
_FREE_BYTES = 64 * KIB  # Copying so many that are not wanted costs less than avoiding it.


class MappedChunks:
    """An array without records, all of whose chunks lie on a mapping.

    `addresses` has the shape of the chunk grid. The caller has checked that each is followed by a
    whole chunk, and checks before each read that the file is unchanged.
    """

    def __init__(
        self, mapping: mmap.mmap, addresses: np.ndarray, shape: Shape, chunk: Shape, dtype: np.dtype
    ) -> None:
        self._addresses, self._shape, self._chunk = addresses, shape, chunk
        starts = len(mapping) - math.prod(chunk) * dtype.itemsize + 1
        steps = [step * dtype.itemsize for step in strides(chunk)]
        # This has a chunk at every byte of the file, so that an address is an index into it.
        self._at = np.ndarray((starts, *chunk), dtype, mapping, 0, (1, *steps))
        self._whole_rows = chunk[1:] == shape[1:]

    def short_cut(self, key: Any) -> Any:
        """What NumPy gives for a key that selects little, or None if another way is as quick."""
        shape = self._shape
        if type(key) is int and 0 <= key < shape[0]:
            number, within = divmod(key, self._chunk[0])
            if self._whole_rows:
                return self._at[self._addresses.item(number), within].copy()
            if len(shape) == 2:
                return self._at[:, within][self._addresses[number]].reshape(-1)[: shape[1]]
        elif type(key) is slice and self._whole_rows and (found := self._run(key)) is not None:
            return found
        elif type(key) is np.ndarray:
            return self._scattered(key)
        elif type(key) is tuple and len(key) == len(shape) and {int}.issuperset(map(type, key)):
            if min(key) < 0 or not all(map(int.__lt__, key, shape)):
                return None
            place, inner = zip(*map(divmod, key, self._chunk), strict=True)
            return self._at[self._addresses.item(place), *inner]
        if (parsed := basic_box(key, shape)) is None or (block := self._gather(parsed[0])) is None:
            return None
        return block.reshape(parsed[1]) if parsed[1] else block.reshape(())[()]

    def _run(self, rows: slice) -> np.ndarray | None:
        """Rows that lie in one chunk."""
        try:
            start, stop, step = rows.indices(self._shape[0])
        except (TypeError, ValueError):
            return None
        number, first = divmod(start, self._chunk[0])
        if step < 0 or not first < (last := first + stop - start) <= self._chunk[0]:
            return None
        found = self._at[self._addresses.item(number), first:last:step]
        return found.copy() if found.nbytes <= _LARGEST_GATHER else None

    def _scattered(self, key: np.ndarray) -> np.ndarray | None:
        """Listed or masked rows of a matrix, each of which takes a little from several chunks."""
        if self._whole_rows or len(self._shape) != 2:
            return None
        length, width = self._shape
        is_mask = key.dtype == bool and key.shape == (length,)
        rows = key.nonzero()[0] if is_mask else row_numbers(key)
        if rows is None or not 0 < len(rows) * width * self._at.itemsize <= _LARGEST_GATHER:
            return None
        if rows.min() < 0 or rows.max() >= length:
            return None
        numbers, within = np.divmod(rows, self._chunk[0])
        # A chunk may be far wider than an array that can grow.
        block = self._at[self._addresses[numbers], within[:, None], :width].reshape(len(rows), -1)
        return np.ascontiguousarray(block[:, :width])

    def _gather(self, box: Box) -> np.ndarray | None:
        """Along an axis on which the box crosses chunks, they are taken whole and cut afterwards."""
        grid, inner, crop, lengths = [], [], [], []
        wanted = taken = self._at.itemsize
        for part, extent in zip(box, self._chunk, strict=True):
            first, start = divmod(part.start, extent)
            stop, length = part.stop - first * extent, len(range(part.start, part.stop, part.step))
            count, within = -(-stop // extent), slice(start, stop, part.step)
            grid.append(slice(first, first + count))
            inner.append(within if count == 1 else slice(None))
            crop.append(slice(None) if count == 1 else within)
            lengths.append(length if count == 1 else count * extent)
            wanted, taken = wanted * length, taken * lengths[-1]
        if taken > min(_LARGEST_GATHER, 2 * wanted + _FREE_BYTES):
            return None
        block = self._at[:, *inner][self._addresses[tuple(grid)]]
        if not self._whole_rows:
            rank = len(box)
            block = block.transpose([axis for n in range(rank) for axis in (n, n + rank)])
        block = block.reshape(lengths)[tuple(crop)]
        return block if taken == wanted and block.flags.c_contiguous else block.copy()
