"""Choose a format from a comparison, and say why."""

from typing import NamedTuple

from arraystore.bench.compare import H5PY, H5PY_BATCHED, IN_PLACE, NUMPY, Comparison, Result
from arraystore.bench.plot import rounded

_FAST_ENOUGH = 200e6  # bytes a second
_WORTH_A_COPY = 1.25
_BESIDE = {
    H5PY: "h5py a row at a time",
    H5PY_BATCHED: "h5py in sorted batches",
    IN_PLACE: "arraystore in place",
    NUMPY: "np.memmap in batches",
}


class Advice(NamedTuple):
    format: str
    reason: str
    store: Result  # the best store, even if the file is quick enough as it is

    @property
    def converts(self) -> bool:
        return self.format == self.store.name


def advise(comparison: Comparison) -> Advice:
    """What to use for shuffled reads. A copy must beat the quickest way of reading without one."""
    others = {result.name: result for result in comparison.results if result.options is None}
    plain, *compressed = (result for result in comparison.results if result.options)
    through_h5py = [others[name] for name in (H5PY, H5PY_BATCHED) if name in others]
    present = max(through_h5py, key=_speed, default=others[IN_PLACE])
    # Rows of a few bytes come slowly from any format.
    enough = max(present.shuffled, min(_FAST_ENOUGH, plain.shuffled / 2))
    worthwhile = [
        result
        for result in compressed
        if _share(result, plain) <= 0.5
        and "chunks" not in (result.options or {})
        and result.shuffled >= enough
    ]
    store = best = max(worthwhile, key=_speed, default=plain)
    as_it_is = max(others[IN_PLACE], present, key=_speed)
    if store is not plain:
        why = f"it takes {100 * _share(store, plain):.2g}% of the disk that memmap needs"
    elif (gain := plain.shuffled / as_it_is.shuffled) < _WORTH_A_COPY:
        best, why = as_it_is, f"memmap reads shuffled batches at only {gain:.2f} times its speed"
    else:
        why = "no codec halves the size and stays fast"
        if (stored := as_it_is.stored_bytes) and (
            growth := (plain.stored_bytes or 0) / stored
        ) >= 2:
            why += f", but it takes {rounded(growth)} times the disk that the file does"
    ratios = [
        f"{rounded(best.shuffled / others[name].shuffled)} times {words}"
        for name, words in _BESIDE.items()
        if name in others and name != best.name
    ]
    beside = f". On warm shuffled batches it is {', '.join(ratios)}" if ratios else ""
    return Advice(best.name, why + beside, store)


def _speed(result: Result) -> float:
    return result.shuffled


def _share(result: Result, plain: Result) -> float:
    return (result.stored_bytes or 0) / (plain.stored_bytes or 1)
