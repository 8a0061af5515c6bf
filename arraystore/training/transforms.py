"""A user's function of a sample or a batch, which may also want a random number generator."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


class Transform:
    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.takes_generator = _how_it_takes_a_generator(function)

    def __call__(self, value: object, rng: np.random.Generator | None) -> Any:
        if self.takes_generator == "name":
            return self.function(value, rng=rng)
        return self.function(value, rng) if self.takes_generator else self.function(value)


def _how_it_takes_a_generator(function: Callable[..., object]) -> str | None:
    """By the "name" `rng`, in second "place", or not at all."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    if any(p.name == "rng" and p.kind != p.POSITIONAL_ONLY for p in parameters[1:]):
        return "name"
    needed = [
        p
        for p in parameters
        if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    return "place" if len(needed) == 2 else None
