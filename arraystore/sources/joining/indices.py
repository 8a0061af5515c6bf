"""Spot integers that may point into another array, under a convention that we do not know.

Codes into a table and offsets into a run of values both count from the start of their own part, so
a join breaks them. Nothing in a file proves that numbers are such, so this only leads to a warning.
"""

from collections.abc import Sequence

import numpy as np

from arraystore.model import dtypes
from arraystore.sources.joining.columns import ArrayColumn, blocks_of
from arraystore.sources.joining.report import Report, some


def check_indices(
    arrays: dict[str, ArrayColumn], lengths: dict[str, np.ndarray], report: Report
) -> None:
    """`lengths` has, for the path of each joined array, its length in each part."""
    alike: dict[bytes, list[str]] = {}
    for path, own in lengths.items():
        alike.setdefault(own.tobytes(), []).append(path)
    suspects = []
    for path, own in lengths.items() if len(alike) > 1 else ():
        array = arrays[path]
        if array.first.dtype.kind not in "iu" or len(array.dimensions) > 2 or not own.any():
            continue
        number = int(np.flatnonzero(own)[-1 if report.has_earlier else 0])
        node = array.nodes[number]
        values = node.read_box(next(blocks_of(node))) if 0 not in node.shape else np.zeros(0)
        targets = [
            other
            for paths in alike.values()
            if _may_point(values, own, lengths[paths[0]], number, report.has_earlier)
            for other in paths
            if arrays[other].dimensions and (node.shape or _is_text(arrays[other]))
        ]
        if targets:
            suspects.append(f"{path} (into {some(targets, 3)})")
    _note(suspects, report)


def _may_point(
    values: np.ndarray, own: np.ndarray, other: np.ndarray, number: int, has_earlier: bool
) -> bool:
    if not values.size or (other == own).all():
        return False
    # Episodes of any length often have one more observation than they have actions.
    are_many = other[0] - own[0] > 2 if has_earlier else len(set(own.tolist())) > 2
    if are_many and (other == own + 1)[int(has_earlier) :].all():
        return False
    # The rest may be marks for a missing value.
    return bool(np.mean((values >= 0) & (values <= other[number])) >= 0.5)


def _is_text(array: ArrayColumn) -> bool:
    dtype = array.first.dtype
    return dtype.kind in "SU" or dtypes.holds(dtype) in ("text", "string")


def _note(suspects: Sequence[str], report: Report) -> None:
    if suspects:
        report.doubts.append(
            f"these integers may be codes or offsets into an array of another length: "
            f"{some(suspects, 20)}. If so, they still count from the start of their own part, so "
            "add the `start` that `parts` gives for that array"
        )
