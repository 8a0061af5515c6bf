"""What the independent readers share: any selection is served from boxes."""

from typing import Generic, TypeVar

import numpy as np

from arraystore.indexing.selection import Box, Selection, Shape, gather_boxes, run_shape
from arraystore.model.nodes import ArrayNode
from arraystore.units import MIB

Ours = TypeVar("Ours", bound=ArrayNode)


class Reader(ArrayNode, Generic[Ours]):
    """Stands in for one of our nodes. It pickles by reference, as that node does."""

    def __init__(self, node: Ours) -> None:
        self.node, self._shape = node, node.shape
        self.dtype, self.chunks, self.local = node.dtype, node.chunks, node.local
        self.name, self.location = node.name, node.location

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def label(self) -> str:
        return self.node.label

    def check(self) -> None:
        """Our node's own checks can only add to what is reported, so they are kept."""
        self.node.check()

    def read(self, selection: Selection) -> np.ndarray:
        if 0 in selection.shape:
            return np.empty(selection.shape, self.dtype)
        grid = self.chunks or run_shape(self.shape, self.dtype.itemsize, MIB)
        return gather_boxes(selection, grid, self.dtype, self._read)

    def _read(self, box: Box) -> np.ndarray:
        """The elements of a box that is not empty, and whose slices may have steps."""
        raise NotImplementedError
