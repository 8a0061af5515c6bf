"""The changes of type that batches need. Each keeps every value, or is refused."""

from collections.abc import Iterable, Sequence

import numpy as np

from arraystore.errors import UsageError

_NUMBERS = "biufc"


def native(values: np.ndarray) -> np.ndarray:
    """An array in this machine's byte order, which is all that PyTorch takes."""
    if values.dtype.hasobject or (values.dtype.isnative and not values.dtype.names):
        return values
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def common_type(types: Iterable[np.dtype]) -> np.dtype | None:
    """What NumPy promotes these to, or None if that would turn numbers into text or the like."""
    distinct = set(types)
    kinds = {"f" if each.kind in _NUMBERS else each.kind for each in distinct}
    try:
        return np.result_type(*distinct) if len(kinds) == 1 or "O" in kinds else None
    except TypeError:
        return None


def shared_type(arrays: Sequence[np.ndarray]) -> np.dtype:
    """One type that holds every value. An empty array has no say, since `[]` is of floats."""
    filled = [array for array in arrays if array.size] or arrays
    types = {array.dtype for array in filled}
    found = common_type(types)
    if found is None or (len(types) > 1 and not all(_survives(a, found) for a in filled)):
        raise UsageError(
            f"the samples of one batch have the types {', '.join(sorted(map(str, types)))}, and no "
            "one type holds all their values; give them one type in the dataset's transform"
        )
    return found


def _survives(values: np.ndarray, dtype: np.dtype) -> bool:
    if values.dtype == dtype or dtype.hasobject:
        return True
    if values.dtype.kind in "iu" and dtype.kind in "fc":
        # Python compares an integer with a float exactly, where NumPy would round it first.
        return values.tolist() == values.astype(dtype).tolist()
    return values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes()


def fill_value(value: object, dtype: np.dtype, verb: str = "pad") -> np.ndarray:
    """`value` as an element of `dtype`. Only a float may be rounded, and 0 suits every type."""
    given = np.asarray(value)
    if given.shape == () and given.dtype.kind in "iu" and not given:
        return np.zeros((), dtype)
    try:
        with np.errstate(all="ignore"):
            is_real = given.dtype.kind != "c" or dtype.kind == "c"
            cast = given.astype(dtype) if is_real else given.real.astype(dtype)
        if given.dtype.kind in "fc" and dtype.kind in "fc":
            fits = is_real and bool(np.all(np.isfinite(cast) == np.isfinite(given)))
        elif dtype.kind in "mM":
            fits = given.dtype.kind == dtype.kind and bool(np.isnat(given) or cast == given)
        else:
            fits = cast.tolist() == given.tolist()
    except (TypeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise UsageError(f"cannot {verb} values of type {dtype} with {value!r}")
    return cast
