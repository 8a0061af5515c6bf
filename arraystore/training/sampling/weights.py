"""Draw an epoch's samples in proportion to weights.

The weights are laid end to end and cut into as many equal slots as there are samples, and each slot
draws one point of its own stretch. A sample therefore comes within two of its expected number of
times, any slot can be worked out alone, and ascending slots give ascending samples.
"""

from dataclasses import dataclass

import numpy as np

from arraystore.errors import UsageError
from arraystore.training.permutation import uniform
from arraystore.training.sampling.plan import Draw


def checked_weights(given: object, count: int, what: str) -> np.ndarray:
    weights = np.asarray(given)
    if weights.shape != (count,) or weights.dtype.kind not in "biuf":
        raise UsageError(
            f"weights must be {count} numbers, one for each {what}, not an array of shape "
            f"{weights.shape} and type {weights.dtype}"
        )
    weights = weights.astype(np.float64)
    if count and not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise UsageError("weights must be finite and at least 0, and must not all be 0")
    return weights / weights.max(initial=0)


@dataclass(frozen=True, eq=False)
class Resampling:
    """One weight for each sample, or with `edges` one for each run of samples."""

    totals: np.ndarray  # the running total of the weights, from 0
    edges: np.ndarray | None = None

    @classmethod
    def of(cls, weights: np.ndarray, edges: np.ndarray | None = None) -> "Resampling":
        return cls(np.concatenate([[0], weights.cumsum()]), edges)

    def __call__(self, slots: np.ndarray, draw: Draw) -> np.ndarray:
        count = len(self.totals) - 1 if self.edges is None else int(self.edges[-1])
        total = self.totals[-1]
        points = (slots + uniform(slots, "weights", count, *draw)) * (total / max(1, count))
        points = np.minimum(points, np.nextafter(total, 0))
        found = self.totals.searchsorted(points, "right") - 1
        if self.edges is None:
            return found
        start, stop = self.edges[found], self.edges[found + 1]
        within = (points - self.totals[found]) / (self.totals[found + 1] - self.totals[found])
        return np.minimum(start + (within * (stop - start)).astype(np.intp), stop - 1)
