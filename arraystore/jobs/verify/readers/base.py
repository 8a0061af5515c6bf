"""What the independent readers share: any selection is served from boxes."""

from typing import Generic, TypeVar

import numpy as np

from arraystore.indexing.selection import Box, Selection, gather_boxes, run_shape
from arraystore.model.nodes import ArrayNode
from arraystore.units import MIB
from arraystore.virtual.derived import Derived

Ours = TypeVar("Ours", bound=ArrayNode)


class Reader(Derived, Generic[Ours]):
    """Stands in for one of our nodes. It pickles by reference, as that node does."""

    def __init__(self, node: Ours) -> None:
        super().__init__([node], node.shape)  # Its checks can only add to what is reported.
        self.node, self.dtype, self.chunks = node, node.dtype, node.chunks
        self.name, self.location = node.name, node.location
        self.splits_chunks = node.splits_chunks

    def element_sizes(self, selection: Selection) -> np.ndarray | None:
        return self.node.element_sizes(selection)  # These only decide how large the blocks are.

    def read(self, selection: Selection) -> np.ndarray:
        grid = self.chunks or run_shape(self.shape, self.dtype.itemsize, MIB)
        return gather_boxes(selection, grid, self.dtype, self._read)

    def _read(self, box: Box) -> np.ndarray:
        """The elements of a box that is not empty, and whose slices may have steps."""
        raise NotImplementedError
