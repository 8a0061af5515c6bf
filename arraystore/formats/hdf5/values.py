"""Move values between libhdf5's memory form and NumPy.

h5py's own conversions fail on references inside sequences, mistake the byte order of ragged
numbers and cut terminated strings short. So variable-length data is followed through its
pointers here, guided by the dtype.
"""

import ctypes
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from h5py import h5s, h5t

from arraystore.errors import UnsupportedError
from arraystore.formats.hdf5 import library, types
from arraystore.indexing.selection import Shape
from arraystore.model import dtypes, elements
from arraystore.model.references import Reference, RegionRecord

Transfer = Callable[[h5t.TypeID, np.ndarray], object]  # reads or writes a buffer of a memory type


class References(Protocol):
    """Turns a file's raw references into ours."""

    def reference(self, raw: int | bytes) -> Reference: ...


def read(
    transfer: Transfer, kind: h5t.TypeID, dtype: np.dtype, shape: Shape, file: References
) -> np.ndarray:
    """Read elements of `dtype`. An array type adds its axes to `shape`."""
    memory = types.memory_type(kind, dtype, writing=False)
    image = np.zeros(shape, types.image_of(dtype))
    if not image.size:
        return np.zeros(shape, dtype)
    try:
        transfer(memory, image)
        return _from_image(image, dtypes.split_block(dtype)[0], file)
    finally:
        if dtype.hasobject:
            space = h5s.create_simple((image.nbytes // memory.get_size(),))
            library.reclaim(memory, space, image)


def _from_image(image: np.ndarray, dtype: np.dtype, file: References) -> np.ndarray:
    kind = dtypes.holds(dtype)
    if kind == "fixed":
        return image
    if kind == "record":
        records = np.zeros(image.shape, dtype)
        for name, field, _ in dtypes.fields(dtype):
            records[name] = _from_image(image[name], dtypes.split_block(field)[0], file)
        return records
    flat = image.ravel().tolist()
    if kind == "string":
        found: list[Any] = [ctypes.c_char_p(pointer).value or b"" for pointer in flat]
    elif kind == "ragged":
        base, shape = dtypes.split_block(dtypes.base_of(dtype))
        form = types.image_of(base)
        found = []
        for length, pointer in flat:
            row = np.empty((length, *shape), form)
            ctypes.memmove(row.ctypes.data, pointer, row.nbytes)
            found.append(_from_image(row, base, file) if base.hasobject else row)
    else:
        found = [file.reference(raw) for raw in flat]
    return elements.objects(found, image.shape, dtype)


def write(
    transfer: Transfer,
    kind: h5t.TypeID,
    dtype: np.dtype,
    values: np.ndarray,
    raw_reference: Callable[[Reference, bool], int | bytes],
) -> None:
    """Write `values`, whose last axes are those of `dtype` if it is an array type."""
    if values.size:
        alive: list[np.ndarray] = []  # what the image points to
        image = _to_image(values, dtypes.split_block(dtype)[0], raw_reference, alive)
        transfer(types.memory_type(kind, dtype, writing=True), image)


def _to_image(
    values: np.ndarray,
    dtype: np.dtype,
    raw_reference: Callable[[Reference, bool], int | bytes],
    alive: list[np.ndarray],
) -> np.ndarray:
    kind = dtypes.holds(dtype)
    if kind == "fixed" and values.flags.c_contiguous and values.dtype == dtype:
        return values
    image = np.zeros(values.shape, types.image_of(dtype))
    flat = image.reshape(-1)
    if kind == "fixed":
        image[...] = values
    elif kind == "record":
        for name, field, _ in dtypes.fields(dtype):
            image[name] = _to_image(
                values[name], dtypes.split_block(field)[0], raw_reference, alive
            )
    elif kind in ("object", "region"):
        flat[:] = [raw_reference(item, kind == "region") for item in values.flat]
    elif kind == "ragged":
        base, shape = dtypes.split_block(dtypes.base_of(dtype))
        rows = [
            _to_image(elements.ragged_row(v, base, shape), base, raw_reference, alive)
            for v in values.flat
        ]
        alive += rows
        flat["length"], flat["pointer"] = list(map(len, rows)), [row.ctypes.data for row in rows]
    else:
        packed = elements.pack(values, dtype).ravel().tolist()
        joined = b"\0".join([*packed, b""])
        if kind != "blob" and joined.count(0) != len(packed):
            raise UnsupportedError("a string holds a NUL character, which would end it in HDF5")
        alive.append(np.frombuffer(joined, np.uint8))
        sizes = np.fromiter(map(len, packed), np.int64, len(packed))
        pointers = alive[-1].ctypes.data + np.cumsum(sizes + 1) - sizes - 1
        if kind == "blob":
            flat["length"], flat["pointer"] = sizes, pointers
        else:
            flat[:] = pointers
    return image


def describe_region(space: h5s.SpaceID) -> RegionRecord:
    """A dataspace's selection as JSON."""
    kind = space.get_select_type()
    if kind == h5s.SEL_ALL:
        return {"all": True}
    if kind == h5s.SEL_POINTS:
        return {"points": space.get_select_elem_pointlist().tolist()}
    if kind == h5s.SEL_NONE or not space.get_select_npoints():
        return {"points": []}
    if space.is_regular_hyperslab():
        return {"slab": [list(map(int, numbers)) for numbers in space.get_regular_hyperslab()]}
    return {"blocks": space.get_select_hyper_blocklist().tolist()}


def select_region(space: h5s.SpaceID, region: RegionRecord) -> None:
    """The inverse of `describe_region`."""
    if "all" in region:
        return
    space.select_none()
    if region.get("points"):
        space.select_elements(np.array(region["points"], np.uint64))
    if "slab" in region:
        start, stride, count, block = map(tuple, region["slab"])
        space.select_hyperslab(start, count, stride, block)
    for first, last in region.get("blocks", ()):
        block = tuple(high - low + 1 for low, high in zip(first, last, strict=True))
        space.select_hyperslab(tuple(first), (1,) * len(first), None, block, h5s.SELECT_OR)
