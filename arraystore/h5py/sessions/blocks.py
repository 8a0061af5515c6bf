"""Elements that several processes write to one dataset, kept in a store until they are settled.

Were each write handed to libhdf5, it would compress a whole chunk again, and leave the old one as
dead space in the file. Here a block is copied from the dataset when a write first covers part of
it, and goes back once.
"""

import math

import numpy as np

from arraystore import opening
from arraystore.h5py import elements
from arraystore.h5py.indices import Index
from arraystore.h5py.sessions.session import Real
from arraystore.indexing.selection import Shape, chunk_box, grid_shape, run_shape
from arraystore.units import KIB, MIB

_MOST_BLOCKS = 1 << 26
_LARGEST_FILE = 1 << 41


def _block_of(real: Real) -> Shape:
    return tuple(real.chunks or run_shape(real.shape, real.dtype.itemsize, 64 * KIB))


class Blocks:
    """The values of one dataset in a sparse array, and for each block whether it is held there."""

    def __init__(self, directory: str, address: int, real: Real) -> None:
        store = opening.open(directory, "r+", mmap=False)
        self._values, self._held = store[f"{address}"], store[f"{address}-held"]
        self._shape, self._block = real.shape, _block_of(real)

    @staticmethod
    def suit(real: Real) -> bool:
        if not real.shape or not real.size or not elements.holds_plain_numbers(real):
            return False
        worthwhile = real.compression or real.scaleoffset is not None or real.nbytes > MIB
        count = math.prod(grid_shape(real.shape, _block_of(real)))
        fits = real.nbytes < _LARGEST_FILE and count < _MOST_BLOCKS
        return bool(worthwhile and fits and not real.external)

    @staticmethod
    def create(directory: str, address: int, real: Real) -> None:
        store, grid = opening.open(directory, "a"), grid_shape(real.shape, _block_of(real))
        for name, shape, dtype in (("", real.shape, real.dtype), ("-held", grid, bool)):
            if f"{address}{name}" in store:  # a killed process got no further than this
                del store[f"{address}{name}"]
            store.create_array(f"{address}{name}", shape, dtype)

    def _cells(self, index: Index) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each axis, the blocks that are touched and how many positions of each are selected."""
        return [
            np.unique(
                (np.arange(*axis.indices(n)) if isinstance(axis, slice) else axis) // block,
                return_counts=True,
            )
            for axis, n, block in zip(index.key, self._shape, self._block, strict=True)
        ]

    def _key(self, cells: list[tuple[np.ndarray, np.ndarray]]) -> tuple[slice | np.ndarray, ...]:
        if all(at[-1] - at[0] + 1 == len(at) for at, _ in cells):
            return tuple(slice(int(at[0]), int(at[-1]) + 1) for at, _ in cells)
        return np.ix_(*(at for at, _ in cells))

    def write(self, index: Index, values: np.ndarray, real: Real) -> None:
        cells = self._cells(index)
        key = self._key(cells)
        missing = ~self._held[key]
        if missing.any():
            partly = np.zeros(missing.shape, bool)
            for axis, (at, counts) in enumerate(cells):
                block = self._block[axis]
                short = counts < np.minimum(block, self._shape[axis] - at * block)
                partly |= short.reshape(-1, *[1] * (len(cells) - axis - 1))
            for place in np.argwhere(missing & partly):
                cell = tuple(int(at[n]) for (at, _), n in zip(cells, place, strict=True))
                box = chunk_box(cell, self._block, self._shape)
                self._values[box] = real[box]
        self._values[index.key] = values
        if missing.any():  # last, so that a kill leaves no block that is held and half filled
            self._held[key] = True

    def read(self, index: Index, real: Real) -> np.ndarray:
        if not index.size:
            return np.empty(index.extents, real.dtype)
        cells = self._cells(index)
        held = self._held[self._key(cells)]
        if held.all():
            return np.asarray(self._values[index.key])
        found: np.ndarray = real[index.key]
        if held.any():
            for axis, (_, counts) in enumerate(cells):
                held = held.repeat(counts, axis)
            np.copyto(found, self._values[index.key], where=held)
        return found

    def copy_to(self, real: Real) -> None:
        for cell in np.argwhere(self._held[...]).tolist():
            box = chunk_box(cell, self._block, self._shape)
            real[box] = self._values[box]
