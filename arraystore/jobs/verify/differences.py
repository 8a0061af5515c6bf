"""Compare types and values, overlooking what is only each format's way of spelling them."""

import json

import numpy as np

from arraystore.model import dtypes, items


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
        return items.differing(a, b)
    left, right = (
        items.pack(v, dtypes.TEXT if t.kind == "U" else t) for v, t in ((a, a_type), (b, b_type))
    )
    found = np.array(left != right)
    if dtypes.holds(a_type) == dtypes.holds(b_type) == "ragged":  # padding may differ
        bases = [dtypes.split_block(dtypes.base_of(t))[0] for t in (a_type, b_type)]
        for index in map(tuple, np.argwhere(found)):
            rows = [np.asarray(side[index], base) for side, base in zip((a, b), bases, strict=True)]
            found[index] = (
                rows[0].shape != rows[1].shape or _differing(rows[0], rows[1], *bases).any()
            )
    return found


def first_difference(
    a: np.ndarray, b: np.ndarray, a_type: np.dtype, b_type: np.dtype, corner: list[int]
) -> tuple[list[int], str] | None:
    unequal = _differing(a, b, a_type, b_type)
    if not unequal.any():
        return None
    local = np.unravel_index(unequal.argmax(), unequal.shape)
    index = [int(at + i) for at, i in zip(corner, local, strict=True)]
    where = f", first at {index}" if index else ""
    return index, f"values differ{where}: {a[local]!s:.100} against {b[local]!s:.100}"
