"""The HDF5 type in which an array or attribute is written, and the values that it can hold."""

import math

import numpy as np
from h5py import h5t

from arraystore.errors import DamagedError, UnsupportedError
from arraystore.formats.hdf5 import types
from arraystore.indexing.selection import Shape
from arraystore.model import dtypes, elements
from arraystore.model.origin import Origin, stated_fill
from arraystore.storage.file import as_bytes


class Element:
    """An HDF5 type, with the dtype of the values that go into it."""

    def __init__(self, dtype: np.dtype, origin: Origin) -> None:
        if "type" in origin:
            try:
                self.kind, self.element = (
                    types.decode(origin["type"]),
                    types.recorded_dtype(origin["type"]),
                )
            except (ValueError, TypeError, RuntimeError) as error:
                raise DamagedError(f"the store's metadata is damaged: {error}") from None
        else:
            self.element = types.storable(dtype)
            self.kind = types.type_for(self.element)
        self.dtype, self.type_shape = dtypes.split_block(self.element)
        if "type" in origin and self.dtype != dtypes.split_block(dtype)[0]:
            raise DamagedError(
                f"the store's metadata is damaged: {dtype} is recorded as {self.dtype}"
            )
        self.memory = types.memory_type(self.kind, self.element, writing=True)
        # A variable-length value takes 16 bytes in the file, and as few as 8 in memory.
        self.file_size = self.kind.get_size() * (2 if self.dtype.hasobject else 1)
        self.plain = not self.dtype.hasobject and self.memory == self.kind

    def extent(self, shape: Shape) -> Shape:
        """The dataspace of values of this shape: all but the axes of an array type."""
        rank = len(shape) - len(self.type_shape)
        if rank < 0 or shape[rank:] != self.type_shape:
            raise DamagedError(
                f"the store's metadata is damaged: {shape} does not end in {self.type_shape}"
            )
        return shape[:rank]

    def declared_fill(self, fill: np.ndarray, origin: Origin) -> np.ndarray | None:
        """The fill value for a dataset to state, or None if libhdf5's default will do."""
        if "fill" in origin:
            return stated_fill(origin, self.element)[0, ...]
        dtype = fill.dtype
        if elements.to_bytes(fill, dtype) == elements.to_bytes(elements.default(dtype), dtype):
            return None
        return np.broadcast_to(fill, self.type_shape)

    def check_fits(self, block: np.ndarray) -> None:
        """Refuse values that a narrow file type, such as a 12-bit integer, would clip or round."""
        if self.plain or self.dtype.hasobject or self.dtype.kind == "S":
            return
        count = math.prod(self.extent(block.shape))
        buffer = np.zeros(count * max(self.kind.get_size(), self.memory.get_size()), np.uint8)
        buffer[: block.nbytes] = as_bytes(block)
        h5t.convert(self.memory, self.kind, count, buffer, np.zeros_like(buffer))
        h5t.convert(self.kind, self.memory, count, buffer, np.zeros_like(buffer))
        back = buffer[: block.nbytes].view(self.dtype).reshape(block.shape)
        if elements.differing(block, back, any_nan=True).any():
            raise UnsupportedError("it now holds values that its original HDF5 type cannot")
