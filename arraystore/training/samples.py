"""Which rows make up each sample of a dataset, after any splits and windows. No I/O."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arraystore.caching import cached_property
from arraystore.errors import UsageError
from arraystore.training.permutation import Permutation


@dataclass(frozen=True)
class Samples:
    """Evenly spaced samples in each of some parts, thinned by random splits. Rows always ascend."""

    parts: tuple[tuple[int, int], ...]  # first and past-the-last row of each
    window: int | None = None
    stride: int = 1
    splits: tuple[tuple[int, int, int], ...] = ()  # a seed, and the stretch of its shuffle kept

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The number of each part's first sample before any split, and then the total."""
        counts = (len(range(a, b - (self.window or 1) + 1, self.stride)) for a, b in self.parts)
        return np.cumsum([0, *counts])

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([start for start, _ in self.parts], np.intp)

    @cached_property
    def _kept(self) -> np.ndarray:
        kept, count = None, int(self._firsts[-1])
        for depth, (seed, start, stop) in enumerate(self.splits):
            picked = np.sort(Permutation(count, "split", depth, seed)(np.arange(start, stop)))
            kept, count = picked if kept is None else kept[picked], stop - start
        assert kept is not None
        return kept

    def __len__(self) -> int:
        return self.splits[-1][2] - self.splits[-1][1] if self.splits else int(self._firsts[-1])

    def first_rows(self, samples: np.ndarray) -> np.ndarray:
        numbers = self._kept[samples] if self.splits else samples
        if len(self.parts) == 1:
            start = self.parts[0][0]
            return numbers if start == 0 and self.stride == 1 else start + numbers * self.stride
        part = self._firsts.searchsorted(numbers, "right") - 1
        return self._starts[part] + (numbers - self._firsts[part]) * self.stride

    def rows(self, samples: np.ndarray) -> np.ndarray:
        """The row of each sample; with windows, a line of rows for each."""
        first = self.first_rows(samples)
        return first if self.window is None else first[:, None] + np.arange(self.window)

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """For each row, how many samples start before it."""
        part = (self._starts.searchsorted(rows, "right") - 1).clip(0)
        inside = -(-(rows - self._starts[part]) // self.stride)
        numbers = self._firsts[part] + inside.clip(0, np.diff(self._firsts)[part])
        return self._kept.searchsorted(numbers) if self.splits else numbers

    def windows(self, length: int, stride: int) -> "Samples":
        if self.splits or self.window is not None:
            raise UsageError(
                "windows need consecutive rows: make them once, before a split by row or after a "
                "split by part"
            )
        return replace(self, window=length, stride=stride)

    def split_rows(self, fractions: Sequence[float], seed: int) -> list["Samples"]:
        edges = [round(share * len(self)) for share in _running(fractions)]
        return [
            replace(self, splits=(*self.splits, (seed, *span)))
            for span in itertools.pairwise(edges)
        ]

    def split_parts(self, fractions: Sequence[float], seed: int) -> list["Samples"]:
        """Deal out whole parts, so that each share of the samples is as near as may be."""
        usable = np.flatnonzero(np.diff(self._firsts))
        wanting = sum(fraction > 0 for fraction in fractions)
        if self.splits or len(usable) < wanting:
            found = "was split by row" if self.splits else f"has {len(usable)}"
            raise UsageError(
                f"a split by part needs {wanting} whole parts, and this dataset {found}"
            )
        order = usable[Permutation(len(usable), "parts", seed)(np.arange(len(usable)))]
        totals, cuts = np.cumsum([0, *np.diff(self._firsts)[order]]), [0]
        for share, fraction in zip(_running(fractions)[1:], fractions, strict=True):
            wanting -= fraction > 0
            nearest = int(np.abs(totals - share * totals[-1]).argmin()) if fraction else 0
            cuts.append(min(max(nearest, cuts[-1] + (fraction > 0)), len(order) - wanting))
        dealt = (sorted(order[start:stop]) for start, stop in itertools.pairwise(cuts))
        return [
            replace(self, parts=tuple(self.parts[i] for i in own) or ((0, 0),)) for own in dealt
        ]


def _running(fractions: Sequence[float]) -> list[float]:
    numbers = all(isinstance(fraction, int | float | np.number) for fraction in fractions)
    if (
        not numbers
        or min(fractions, default=-1) < 0
        or not math.isclose(sum(fractions), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            f"fractions must be at least 0 and add up to 1, and {tuple(fractions)} do not"
        )
    return [0, *itertools.accumulate(fractions[:-1]), 1]
