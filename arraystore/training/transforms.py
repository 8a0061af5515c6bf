"""A user's function of a sample or a batch, which may also want a random number generator."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


class Transform:
    """With `keeps_default`, an `rng` that the function was given already is not replaced."""

    def __init__(self, function: Callable[..., object], *, keeps_default: bool = False) -> None:
        self.function = function
        self.takes_generator = _how_it_takes_a_generator(function)
        self.needs_generator = bool(self.takes_generator)
        if self.takes_generator == "name":
            default = inspect.signature(function).parameters["rng"].default
            self.needs_generator = default is inspect.Parameter.empty
            if keeps_default and not self.needs_generator and default is not None:
                self.takes_generator = None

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
