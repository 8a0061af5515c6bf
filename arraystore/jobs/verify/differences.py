"""Compare types and values, overlooking what is only each format's way of spelling them."""

import json

import numpy as np

from arraystore.model import dtypes, elements

Fault = tuple[list[int], str]  # Where in an array something is wrong, and what.


def essence(dtype: np.dtype) -> str:
    """A type, without the differences that are only how each format spells it."""
    kind = dtypes.holds(dtype)
    if dtype.names:
        return json.dumps([(name, essence(field)) for name, field, _ in dtypes.fields(dtype)])
    if dtype.subdtype:
        return f"{essence(dtype.subdtype[0])}{dtype.subdtype[1]}"
    if kind in ("ragged", "blob"):
        return f"ragged {essence(dtypes.base_of(dtype))}"
    if kind in ("text", "string") or dtype.kind == "U":
        return "string"
    labels = sorted(dtypes.marks_of(dtype).get("enum", {}).items(), key=lambda label: label[1])
    return kind if dtype.hasobject else f"{dtype.str}{labels or ''}"


def _differing(a: np.ndarray, b: np.ndarray, a_type: np.dtype, b_type: np.dtype) -> np.ndarray:
    if a_type.names:
        found = np.zeros(a.shape, bool)
        for name in a_type.names:
            inner = _differing(
                a[name], b[name], *(dtypes.split_block(t[name])[0] for t in (a_type, b_type))
            )
            found |= inner.any(axis=tuple(range(a.ndim, inner.ndim)))
        return found
    if a_type.kind not in "OU":
        return elements.differing(a, b)
    if "ragged" in (dtypes.holds(a_type), dtypes.holds(b_type)):
        return _differing_rows(a, b, a_type, b_type)
    left, right = (
        elements.pack(v, dtypes.TEXT if t.kind == "U" else t) for v, t in ((a, a_type), (b, b_type))
    )
    return np.array(left != right)


def _differing_rows(a: np.ndarray, b: np.ndarray, a_type: np.dtype, b_type: np.dtype) -> np.ndarray:
    """Compare ragged elements one by one, since packing them would rely on our own framing."""
    left, right = (dtypes.split_block(dtypes.base_of(dtype)) for dtype in (a_type, b_type))

    def differ(first: object, second: object) -> bool:
        one, other = elements.ragged_row(first, *left), elements.ragged_row(second, *right)
        if one.shape != other.shape:
            return True
        if not one.dtype.hasobject and one.tobytes() == other.tobytes():
            return False
        return bool(_differing(one, other, left[0], right[0]).any())  # Padding may differ.

    return np.fromiter(map(differ, a.flat, b.flat), bool, a.size).reshape(a.shape)


def _same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    """A quick proof that two blocks are alike, eight bytes at a time. False proves nothing."""
    plain = a.dtype == b.dtype and not a.dtype.hasobject and a.nbytes % 8 == 0 and a.size
    if not (plain and a.flags.c_contiguous and b.flags.c_contiguous):
        return False
    left, right = (side.reshape(-1).view(np.uint8).view(np.uint64) for side in (a, b))
    return np.array_equal(left, right)


def first_difference(
    a: np.ndarray, b: np.ndarray, a_type: np.dtype, b_type: np.dtype, corner: list[int]
) -> Fault | None:
    if _same_bytes(a, b):
        return None
    unequal = _differing(a, b, a_type, b_type)
    if not unequal.any():
        return None
    local = np.unravel_index(unequal.argmax(), unequal.shape)
    index = [int(at + i) for at, i in zip(corner, local, strict=True)]
    where = f", first at {index}" if index else ""
    return index, f"values differ{where}: {a[local]!s:.100} against {b[local]!s:.100}"
