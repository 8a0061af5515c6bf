"""Arrays in the shapes that netCDF gives them: padded, as characters, or without any values."""

import numpy as np

from arraystore.indexing.selection import Box, Selection, Shape, box_shape, box_within, gather_boxes
from arraystore.model.nodes import ArrayNode
from arraystore.storage.location import Location
from arraystore.virtual.adapted import Adapted


class _Reshaped(Adapted):
    """An array of another shape than its base, which a subclass reads a box at a time."""

    def read(self, selection: Selection) -> np.ndarray:
        return gather_boxes(selection, self.chunks or self.shape, self.dtype, self.read_box)


class Padded(_Reshaped):
    """`base`, lengthened to `shape` with `padding`, which is a 0-d array."""

    def __init__(self, base: ArrayNode, shape: Shape, padding: np.ndarray) -> None:
        super().__init__(base, shape)
        self._padding = padding

    def read_box(self, box: Box) -> np.ndarray:
        spans = [range(*part.indices(n)) for part, n in zip(box, self.shape, strict=True)]
        block = np.empty([len(span) for span in spans], self.dtype)
        block[...] = self._padding
        inner = box_within(tuple(slice(s.start, s.stop, s.step) for s in spans), self.base.shape)
        if 0 not in box_shape(inner):
            values = self.base.read_box(inner)
            block[tuple(map(slice, values.shape))] = values
        return block


class Characters(_Reshaped):
    """Byte strings of a fixed length, with one more axis that runs along each of them."""

    def __init__(self, base: ArrayNode) -> None:
        super().__init__(base, (*base.shape, base.dtype.itemsize))
        self.dtype = np.dtype("S1")
        self.chunks = base.chunks and (*base.chunks, base.dtype.itemsize)

    @property
    def fill(self) -> np.ndarray:
        return np.zeros((), self.dtype)

    def read_box(self, box: Box) -> np.ndarray:
        strings = np.ascontiguousarray(self.base.read_box(box[:-1])[..., None])
        return strings.view(self.dtype)[..., box[-1]]


class Unwritten(ArrayNode):
    """An array that has only a shape, and takes no room in a file."""

    shape: Shape

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype

    def read(self, selection: Selection) -> np.ndarray:
        return np.zeros(selection.shape, self.dtype)

    def stored(self) -> tuple[Shape, np.ndarray] | None:
        return None if 0 in self.shape else (self.shape, np.zeros((0, len(self.shape)), np.int64))

    def files(self) -> list[Location]:
        return []
