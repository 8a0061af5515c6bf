"""What every array has in common whose elements come from other arrays."""

from collections.abc import Iterable

from arraystore.indexing.selection import Shape
from arraystore.model.nodes import ArrayNode, files_of
from arraystore.storage.location import Location


class Derived(ArrayNode):
    """It depends on the files of all its `bases`, and is unreadable or damaged if one of them is."""

    shape: Shape

    def __init__(self, bases: Iterable[ArrayNode], shape: Shape) -> None:
        self.bases, self.shape = list(bases), shape
        self.route = ", ".join(sorted({base.route for base in self.bases}))
        self.in_memory = all(base.in_memory for base in self.bases)
        self.local = any(base.local for base in self.bases)

    @property
    def label(self) -> str:
        return self.bases[0].label

    def files(self) -> list[Location] | None:
        return files_of(self.bases)

    def problem(self) -> str | None:
        return next(filter(None, (base.problem() for base in self.bases)), None)

    def check(self) -> None:
        for base in self.bases:
            base.check()
