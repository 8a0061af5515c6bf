"""An array whose elements are computed from those of others, at the moment that they are read."""

from collections.abc import Callable, Sequence

import numpy as np

from arraystore.indexing.selection import Selection
from arraystore.model.nodes import ArrayNode
from arraystore.model.origin import Origin, derived_origin, only
from arraystore.virtual.derived import Derived


class Computed(Derived):
    """`rule` applied to the same selection of each of `bases`, which have one shape.

    The rule treats each element alone. It is a dataclass, so that it pickles and its settings show.
    """

    def __init__(
        self, rule: Callable[..., np.ndarray], bases: Sequence[ArrayNode], dtype: np.dtype
    ) -> None:
        super().__init__(bases, (first := bases[0]).shape)
        self.rule, self.dtype = rule, dtype
        self.name, self.location, self.chunks = first.name, first.location, first.chunks

    def read(self, selection: Selection) -> np.ndarray:
        values = self.rule(*(base.read(selection) for base in self.bases))
        return np.asarray(values, self.dtype, order="C")

    def origin(self) -> Origin:
        return only(derived_origin(self.bases[0].origin(), same_rank=True), "chunks", "filters")

    def recipe(self) -> object:
        settings = [
            v.tolist() if isinstance(v, np.ndarray) else v for v in vars(self.rule).values()
        ]
        return [type(self.rule).__name__, settings, [base.recipe() for base in self.bases]]
