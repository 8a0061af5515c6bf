"""An array whose elements are computed from those of others, at the moment that they are read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arraystore.indexing.selection import Selection, Shape
from arraystore.model.nodes import ArrayNode
from arraystore.storage.location import Location
from arraystore.virtual.views import derived_origin


class Computed(ArrayNode):
    """`rule` applied to the same selection of each of `bases`, which have one shape.

    The rule treats each element alone. It is a dataclass, so that it pickles and its settings show.
    """

    def __init__(
        self, rule: Callable[..., np.ndarray], bases: Sequence[ArrayNode], dtype: np.dtype
    ) -> None:
        self.rule, self.bases, self.dtype = rule, list(bases), dtype
        first = bases[0]
        self.name, self.location = first.name, first.location
        self.chunks, self.route = first.chunks, first.route
        self.local = any(base.local for base in bases)

    @property
    def shape(self) -> Shape:
        return self.bases[0].shape

    @property
    def label(self) -> str:
        return self.bases[0].label

    def read(self, selection: Selection) -> np.ndarray:
        values = self.rule(*(base.read(selection) for base in self.bases))
        return np.asarray(values, self.dtype, order="C")

    def origin(self) -> dict[str, Any]:
        origin = derived_origin(self.bases[0].origin(), same_rank=True)
        return {key: origin[key] for key in ("chunks", "filters") if key in origin}

    def files(self) -> list[Location] | None:
        found = [base.files() for base in self.bases]
        return None if None in found else [path for paths in found for path in paths or ()]

    def recipe(self) -> Any:
        settings = [
            v.tolist() if isinstance(v, np.ndarray) else v for v in vars(self.rule).values()
        ]
        return [type(self.rule).__name__, settings, [base.recipe() for base in self.bases]]

    def problem(self) -> str | None:
        return next(filter(None, (base.problem() for base in self.bases)), None)

    def check(self) -> None:
        for base in self.bases:
            base.check()
