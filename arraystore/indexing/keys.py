"""Read what stands between square brackets by NumPy's rules."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from arraystore.errors import ArrayStoreError, BadIndexError, UsageError, WrongTypeError
from arraystore.indexing.maps import Coordinate, IndexMap, Stride
from arraystore.indexing.selection import Box, Shape


class BadAxisError(ArrayStoreError, np.exceptions.AxisError):
    """An axis that the array does not have. It is not in `errors`, which imports no NumPy."""


_INTP = np.dtype(np.intp)


def parse(key: object, shape: Shape) -> tuple[IndexMap, bool]:
    """Return the map that `key` stands for, and whether NumPy would give a scalar for it."""
    items = [_classify(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_axes_used, items))
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise BadIndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise BadIndexError(
            f"too many indices: the array has {len(shape)} dimensions, but {used} were indexed"
        )
    scalar = used == len(shape) and all(isinstance(item, int) for item in items)
    if not ellipses:
        items.append(...)

    lengths: list[int] = []  # of the result's axes, leaving out those that index arrays make
    found: list[Coordinate] = []
    spans: list[Shape] = []  # the shapes of the index arrays
    advanced: list[tuple[int, int]] = []  # (place in the key, place in the result)
    for place, item in enumerate(items):
        if item is None:
            lengths.append(1)
        elif item is ... or isinstance(item, slice):
            for part in [slice(None)] * (len(shape) - used) if item is ... else [item]:
                values = _slice_values(part, shape[len(found)])
                found.append(Stride(len(lengths), values))
                lengths.append(len(values))
        else:
            advanced.append((place, len(lengths)))
            if isinstance(item, int):
                found.append(checked_index(item, shape[len(found)], len(found)))
            elif item.dtype == bool:
                points = _mask_points(item, shape, len(found))
                found.extend(points)
                spans.append(points[0].shape if points else (int(item),))
            else:
                found.append(item)
                spans.append(item.shape)
    if not spans:
        return IndexMap(tuple(lengths), tuple(found)), scalar
    adjacent = advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    return _with_arrays(shape, lengths, found, spans, advanced[0][1] if adjacent else 0), False


def _with_arrays(
    shape: Shape, lengths: list[int], found: list[Coordinate], spans: list[Shape], at: int
) -> IndexMap:
    """Insert the axes that the index arrays broadcast to at place `at` of the result."""
    try:
        span = np.broadcast_shapes(*spans)
    except ValueError:
        shown = " ".join(map(str, spans))
        raise BadIndexError(
            f"index arrays of shapes {shown} cannot be broadcast together"
        ) from None
    result = (*lengths[:at], *span, *lengths[at:])
    for axis, c in enumerate(found):
        if isinstance(c, Stride) and c.axis >= at:
            found[axis] = Stride(c.axis + len(span), c.values)
        elif isinstance(c, np.ndarray):
            checked = c if 0 in span else checked_indices(c, shape[axis], axis)
            leading, trailing = at + len(span) - c.ndim, len(lengths) - at
            found[axis] = checked.reshape((1,) * leading + c.shape + (1,) * trailing)
    return IndexMap(result, tuple(found))


def checked_index(index: int, length: int, axis: int = 0) -> int:
    """An integer index, counted from the start."""
    if not -length <= index < length:
        raise BadIndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
    return index + length if index < 0 else index


def checked_indices(indices: np.ndarray, length: int, axis: int = 0) -> np.ndarray:
    """A copy of an integer index array as `intp`, counted from the start."""
    wide = indices.astype(np.intp)
    if indices.size:
        low = int(indices.min())
        checked_index(low, length, axis)
        checked_index(int(indices.max()), length, axis)
        if low < 0:
            wide[wide < 0] += length
    return wide


def permutation(axes: tuple[Any, ...], shape: Shape) -> Shape:
    """The order of axes that the arguments of NumPy's `transpose` stand for."""
    # An array with no elements costs nothing, and its strides tell its axes apart.
    rank = len(shape)
    probe = np.lib.stride_tricks.as_strided(np.empty(1, "u1"), (0,) * rank, tuple(range(rank)))
    with restating(f"cannot put the axes of an array of shape {shape} in the order {axes}"):
        return probe.transpose(*axes).strides


@contextmanager
def restating(what: str) -> Iterator[None]:
    """Turn NumPy's objections to some arguments into our errors of the same built-in kinds."""
    try:
        yield
    except ArrayStoreError:
        raise
    except np.exceptions.AxisError as error:
        raise BadAxisError(f"{what}: {error}") from None
    except (TypeError, ValueError) as error:
        kind = WrongTypeError if isinstance(error, TypeError) else UsageError
        raise kind(f"{what}: {error}") from None


def basic_box(key: object, shape: Shape) -> tuple[Box, Shape] | None:
    """For a key of integers and ascending slices, what it selects and the shape of the result.

    None for any other key, and for one that is wrong or selects nothing. `parse` takes those.
    """
    items = key if type(key) is tuple else (key,)
    if len(items) > len(shape):
        return None
    box, lengths = [], []
    for item, length in zip(items, shape, strict=False):
        if type(item) is slice:
            try:
                values = range(length)[item]
            except (TypeError, ValueError):
                return None
            if not values or values.step < 0:
                return None
            box.append(slice(values.start, values[-1] + 1, values.step if len(values) > 1 else 1))
            lengths.append(len(values))
        elif (type(item) is int or isinstance(item, np.integer)) and -length <= item < length:
            box.append(slice(at := int(item) % length, at + 1, 1))
        else:
            return None
    rest = shape[len(items) :]
    return (*box, *[slice(0, length, 1) for length in rest]), (*lengths, *rest)


def row_numbers(key: object) -> np.ndarray | None:
    """A list or 1-D array of integers as `intp`, with its bounds unchecked. None for any other key."""
    if type(key) is list and key and type(key[0]) is int:
        key = index_array(key)
    if type(key) is not np.ndarray or key.ndim != 1 or key.dtype.kind not in "iu":
        return None
    if key.dtype is _INTP:
        return key
    return key.astype(_INTP) if key.dtype.kind == "i" or key.max(initial=0) < 1 << 63 else None


def broadcast_values(values: np.ndarray, shape: Shape) -> np.ndarray:
    """Stretch assigned values to the selection. As in NumPy, leading axes of length 1 may go."""
    extra = max(0, values.ndim - len(shape))
    try:
        return np.broadcast_to(values.reshape(values.shape[extra:]), shape)
    except ValueError:
        raise UsageError(
            f"could not broadcast values of shape {values.shape} into shape {shape}"
        ) from None


def _classify(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    # A PyTorch tensor of one element passes for an integer, whatever its number of axes.
    if not isinstance(item, bool | np.bool_) and not getattr(item, "ndim", 0):
        try:
            return operator.index(item)
        except TypeError:
            pass
    return index_array(item)


def index_array(item: object) -> np.ndarray:
    """A list or array as an array of integers or booleans."""
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise UsageError(f"an index list must not be ragged: {error}") from None
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise BadIndexError(
            "only integers, slices, ellipsis, None and integer or boolean arrays are valid "
            f"indices, not {type(item).__name__} of type {array.dtype}"
        )
    return array


def _axes_used(item: object) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _slice_values(part: slice, length: int) -> range:
    try:
        values = range(length)[part]
    except TypeError as error:
        raise WrongTypeError(str(error)) from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    # A step past the end selects one element at most, and could overflow NumPy's integers.
    return values if len(values) > 1 else range(values.start, values.start + len(values))


def _mask_points(mask: np.ndarray, shape: Shape, axis: int) -> tuple[np.ndarray, ...]:
    expected = shape[axis : axis + mask.ndim]
    if any(got not in (0, want) for got, want in zip(mask.shape, expected, strict=True)):
        raise BadIndexError(
            f"a boolean index of shape {mask.shape} does not match the lengths {expected} "
            f"of the array from axis {axis}"
        )
    return mask.nonzero() if mask.ndim else ()
