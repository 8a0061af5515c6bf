"""Rows that were read ahead, and how a batch is picked out of them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arraystore.indexing.selection import blank
from arraystore.model import elements
from arraystore.training import sparse
from arraystore.training.fields import Sources
from arraystore.training.reading import Allocator, Field
from arraystore.training.recycling import Recycler
from arraystore.training.sampling.plan import Piece
from arraystore.virtual.sparse import is_scipy


class DecodedRows(NamedTuple):
    """Some rows of a field, ascending. `rows` of None means all of them. Sparse rows stay so."""

    rows: np.ndarray | None
    values: np.ndarray


Pool = dict[Field, DecodedRows]


def pick(
    pools: Sequence[Pool], plan: list[Piece], sources: Sources, memory: Recycler
) -> dict[Field, np.ndarray]:
    """The rows that a plan reads, for each field that the pools have."""
    found = {}
    for piece in plan:
        for number in range(len(sources[piece.source].nodes)):
            field = piece.source, number
            if having := [pool[field] for pool in pools if field in pool]:
                empty = functools.partial(memory.blank, number)
                found[field] = _owned(_picked(having, piece.read(number).rows.ravel(), empty))
    return found


def _picked(having: list[DecodedRows], rows: np.ndarray, empty: Allocator) -> np.ndarray:
    """A batch that straddles pools finds each of its rows in at least one of them."""
    (known, values), *others = having
    if known is None:
        return _gathered(values, rows, empty)
    places = np.minimum(known.searchsorted(rows), len(known) - 1)
    missing = known[places] != rows
    if is_scipy(values) and missing.any():
        pieces = values[places[~missing]], _picked(others, rows[missing], blank)
        return sparse.merged(pieces, [np.flatnonzero(~missing), np.flatnonzero(missing)])
    found = _gathered(values, places, empty)
    if missing.any():
        found[missing] = _picked(others, rows[missing], blank)
    return found


def _gathered(values: np.ndarray, places: np.ndarray, empty: Allocator) -> np.ndarray:
    if is_scipy(values):
        return values[places]
    if values.dtype.hasobject or places.max(initial=0) >= len(values):
        return values.take(places, 0)
    # The default mode would check the bounds again, and copy twice.
    return values.take(places, 0, empty((len(places), *values.shape[1:]), values.dtype), "clip")


def _owned(values: np.ndarray) -> np.ndarray:
    """Copy ragged elements too, which overlapping windows would otherwise share."""
    if values.dtype != object or not values.size or not isinstance(values.flat[0], np.ndarray):
        return values
    return elements.objects([row.copy() for row in values.flat], values.shape, values.dtype)
