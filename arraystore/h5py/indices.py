"""h5py's rules for indices and broadcasting, turned into keys for NumPy and for our arrays.

Common indices are understood here. Any other is left to h5py, which also words the errors.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from h5py._hl import selections

from arraystore.formats.hdf5.values import describe_region
from arraystore.indexing.selection import Shape
from arraystore.model.references import Reference, region_key


class Index(NamedTuple):
    """A selection. NumPy gives `key` the shape `extents`, where h5py gives `shape`."""

    key: tuple[Any, ...]
    extents: Shape
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def result(self, values: np.ndarray) -> Any:
        return values.reshape(self.shape) if self.shape else values.reshape(())[()]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Assigned values in the shape that `key` takes."""
        if values.ndim and values.shape != self.shape:
            if not all(isinstance(axis, slice) for axis in self.key):
                raise TypeError("Broadcasting is not supported for complex selections")
            given = values.shape
            try:
                values = values.reshape(given[max(0, len(given) - len(self.shape)) :])
                np.broadcast_to(values, self.shape)
            except ValueError:
                raise TypeError(f"Can't broadcast {given} -> {self.shape}") from None
        return np.broadcast_to(values, self.shape).reshape(self.extents)


def _positions(given: list[Any] | np.ndarray, length: int) -> np.ndarray | None:
    """A mask or a list of increasing positions, as positions."""
    if isinstance(given, list) and not all(isinstance(n, int | np.integer) for n in given):
        return None
    array = np.asarray(given)
    if array.dtype == bool and array.shape == (length,) and isinstance(given, np.ndarray):
        return np.flatnonzero(array)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size:
        return None
    valid = array[0] >= 0 and array[-1] < length and (array[1:] > array[:-1]).all()
    return array.astype(np.intp) if valid else None


def plain_index(key: Any, shape: Shape | None) -> Index | None:
    """Understand integers, rising slices, `...` and one list. Give None for all else."""
    given = list(key) if type(key) is tuple else [key]
    if not shape:
        return None
    dots = next((n for n, item in enumerate(given) if item is ...), len(given))
    given[dots : dots + 1] = [slice(None)] * (len(shape) - len(given) + (dots < len(given)))
    if len(given) != len(shape):
        return None
    axes: list[Any] = []
    extents, kept, lists = [], [], 0
    for item, length in zip(given, shape, strict=True):
        if type(item) is int or isinstance(item, np.integer):
            if not -length <= (at := int(item)) < length:
                return None
            axes.append(slice(at % length, at % length + 1))
            extents.append(1)
            continue
        if type(item) is slice:
            try:
                start, stop, step = item.indices(length)
            except (TypeError, ValueError):
                return None
            if step < 1:
                return None
            axes.append(slice(start, max(start, stop), step))
            extents.append(len(range(start, stop, step)))
        else:
            is_list = isinstance(item, list | np.ndarray) and not lists
            if not is_list or (positions := _positions(item, length)) is None:
                return None
            axes.append(positions)
            extents.append(len(positions))
            lists += 1
        kept.append(extents[-1])
    return Index(tuple(axes), tuple(extents), tuple(kept))


def any_index(shape: Shape | None, key: Any, real: Any = None) -> Index:
    """Any selection that h5py accepts. A region reference needs the dataset."""
    if not shape:
        return Index((), (), ())
    if index := plain_index(key, shape):
        return index
    chosen = selections.select(shape, key, dataset=real)
    if not chosen.nselect:
        return Index((), chosen.array_shape, chosen.array_shape)
    axes = region_key(Reference("/", describe_region(chosen.id)), shape)
    extents = np.broadcast_shapes(*(axis.shape for axis in axes)) if axes else shape
    return Index(axes, extents, chosen.array_shape)


def select(array: np.ndarray, key: Any) -> np.ndarray:
    """Part of an array in memory, chosen by h5py's rules."""
    index = any_index(array.shape, key)
    return (
        array[*index.key, ...].reshape(index.shape)
        if index.size
        else np.empty(index.shape, array.dtype)
    )


def assign(array: np.ndarray, key: Any, values: np.ndarray) -> None:
    """Fill part of an array in memory, chosen by h5py's rules."""
    index = any_index(array.shape, key)
    values = index.spread(values)
    if index.size:
        array[*index.key, ...] = values
