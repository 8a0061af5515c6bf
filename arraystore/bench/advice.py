"""Choose a format from a comparison, and say why."""

from typing import NamedTuple

from arraystore.bench.compare import Comparison, Result

_FAST_ENOUGH = 200e6  # bytes a second
_WORTH_A_COPY = 1.25


class Advice(NamedTuple):
    format: str
    reason: str
    store: Result  # the best store, even if the file is quick enough as it is

    @property
    def converts(self) -> bool:
        return self.format == self.store.name


def advise(comparison: Comparison) -> Advice:
    """What to use for shuffled reads."""
    present = comparison.results[0]
    *_, in_place = (result for result in comparison.results if result.options is None)
    plain, *compressed = (result for result in comparison.results if result.options)
    worthwhile = [
        result
        for result in compressed
        if _share(result, plain) <= 0.5
        and "chunks" not in (result.options or {})
        and result.shuffled >= max(present.shuffled, _FAST_ENOUGH)
    ]
    best = max(worthwhile, key=lambda result: result.shuffled, default=plain)
    if best is plain and (gain := plain.shuffled / in_place.shuffled) < _WORTH_A_COPY:
        reason = f"memmap reads shuffled batches at only {gain:.2f} times its speed"
        return Advice(in_place.name, reason, plain)
    gain = best.shuffled / present.shuffled
    speed = f"shuffled batches at {gain:.1f} times the speed of {present.name}"
    if best is plain:
        return Advice(best.name, f"{speed}; no codec halves the size and stays fast", best)
    size = f"{100 * _share(best, plain):.2g}% of the disk that memmap needs"
    return Advice(best.name, f"{speed}, in {size}", best)


def _share(result: Result, plain: Result) -> float:
    return (result.stored_bytes or 0) / (plain.stored_bytes or 1)
