"""Carry the parts of a joined source over to a transform's results."""

import itertools
import math
from collections.abc import Sequence

from arraystore.errors import warn
from arraystore.jobs.transform.splitting import Grid
from arraystore.model import parts
from arraystore.sources.tree import TreeObject


def carry(
    sources: Sequence[TreeObject], results: Sequence[TreeObject], grid: Grid, lengths: list[int]
) -> None:
    """Give the results their parts, or warn. `lengths` has the length of each block's result."""
    source = next((item for item in sources if parts.NAMES in item.attributes), None)
    if source is None:
        return
    axis, shape = parts.axis_of(source.attributes), source.array.shape
    record = parts.covering(parts.recorded(source.attributes, axis), shape[axis])
    moved = _moved(record, grid, lengths) if axis == grid.axis else record
    lost = False
    for item in results:
        own = item.array.shape
        # Any other axis is func's to change. One before the split axis at least keeps its place.
        in_place = own[axis : axis + 1] == shape[axis : axis + 1]
        in_place &= axis < grid.axis or len(own) == len(shape)
        if moved and (axis == grid.axis or in_place):
            item.attributes |= parts.as_attributes(moved, axis)
        else:
            lost = True
    if lost and len(record) > 1:
        warn(
            "the result has no parts, so windows over it can cross episodes: func changed a length, "
            "and which rows came from which part is not known. If it changes every length in "
            "proportion, pass ratio; otherwise select rows with a view, such as a.lazy[mask], or "
            "transform each part and join the results"
        )


def _moved(record: list[parts.Part], grid: Grid, lengths: list[int]) -> list[parts.Part] | None:
    """An edge is known if it lies between blocks, or in a block that has the expected length."""
    starts, ratio, edges = [0, *itertools.accumulate(lengths)], grid.ratio or 1, [0]
    for part in record:
        number = min(part.stop // grid.block, grid.count - 1)
        own = grid.own(number)
        if part.stop in (own.start, own.stop) or not lengths[number]:
            edges.append(starts[number + (part.stop == own.stop)])
        elif lengths[number] in (math.floor(len(own) * ratio), math.ceil(len(own) * ratio)):
            within = math.ceil((part.stop - own.start) * ratio)
            edges.append(starts[number] + min(within, lengths[number]))
        else:
            return None
    spans = itertools.pairwise(edges)
    return [p._replace(start=a, stop=b) for p, (a, b) in zip(record, spans, strict=True)]
