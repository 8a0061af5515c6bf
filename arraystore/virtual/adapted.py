"""Arrays that a join passes on: with other metadata, or with their times in other units."""

from collections.abc import Mapping

import numpy as np

from arraystore.conventions.times import Rebasing
from arraystore.indexing.selection import Selection, Shape
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, GroupNode
from arraystore.model.origin import Origin
from arraystore.storage.location import Location
from arraystore.virtual.derived import Derived


class Adapted(Derived):
    """A read-only array that is like `base` in all that a subclass does not override."""

    def __init__(self, base: ArrayNode, shape: Shape | None = None) -> None:
        super().__init__([base], base.shape if shape is None else shape)
        self.base, self.dtype, self.name, self.chunks = base, base.dtype, base.name, base.chunks
        self.location, self.null = base.location, base.null

    @property
    def fill(self) -> np.ndarray:
        return self.base.fill

    def read(self, selection: Selection) -> np.ndarray:
        return self.base.read(selection)

    def dimension_names(self) -> list[str | None] | None:
        return self.base.dimension_names()

    def origin(self) -> Origin:
        return self.base.origin()

    def recipe(self) -> object:
        return self.base.recipe()


class Shared(Adapted):
    """An array that is the same in every part of a join. It depends on the files of them all."""

    why_read_only = "every part of the join has its own copy of it"
    top: GroupNode | None = None  # the joined tree, in which its dimension scales are found

    def __init__(
        self, base: ArrayNode, attributes: Mapping[str, Attribute], files: list[Location] | None
    ) -> None:
        super().__init__(base)
        self._attributes, self._files = attributes, files

    def attributes(self) -> Mapping[str, Attribute]:
        return self._attributes

    def root(self) -> GroupNode | None:
        return self.top

    def files(self) -> list[Location] | None:
        return self._files

    def stored(self) -> tuple[Shape, np.ndarray] | None:
        return self.base.stored()


class Rebased(Adapted):
    """CF times, counted in other units."""

    why_read_only = "its times are converted from other units"

    def __init__(self, base: ArrayNode, rebasing: Rebasing, dtype: np.dtype) -> None:
        super().__init__(base)
        self.rebasing, self.dtype = rebasing, dtype

    def read(self, selection: Selection) -> np.ndarray:
        return self.rebasing.apply(self.base.read(selection), self.dtype)

    def recipe(self) -> object:
        return [self.base.recipe(), self.rebasing]
