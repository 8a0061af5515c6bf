"""Reading rows that lie on a server, with many requests in flight and a bound on their bytes."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from arraystore.engines import threads
from arraystore.model.nodes import ArrayNode
from arraystore.storage.remote import waves
from arraystore.training.reading import Allocator
from arraystore.units import KIB, MIB
from arraystore.virtual.derived import Derived

T = TypeVar("T")
R = TypeVar("R")
REQUEST_BYTES = 64 * KIB  # A request costs about what fetching this much does.
_WAVES = 4  # at a time, so that some wait for the server while others are decoded
_SMALLEST_WAVE = 2 * MIB


def is_remote(node: ArrayNode) -> bool:
    if isinstance(node, Derived):
        return any(map(is_remote, node.bases))
    return node.location is not None and node.location.remote


def side_by_side(work: Callable[[T], R], items: Sequence[T], most: int) -> list[R]:
    """The results of `work` on every item, on several threads unless they would wait for h5py."""
    return list(map(work, items)) if threads.holds_h5py_lock() else waves.each(work, items, most)


def _cuts(rows: np.ndarray, edges: np.ndarray | None, row_bytes: int, room: int) -> list[int]:
    """Divide ascending rows into waves, so that no two need the same chunk.

    A gap counts towards a wave's size, since it is either fetched too or costs a request.
    """
    gaps = np.minimum((np.diff(rows, prepend=rows[0] - 1) - 1) * row_bytes, REQUEST_BYTES)
    totals = (gaps + row_bytes).cumsum()
    count = -(-int(totals[-1]) // max(_SMALLEST_WAVE, room // _WAVES))
    cuts = totals.searchsorted(np.arange(1, count) * (totals[-1] // max(1, count)), "right")
    if edges is not None:
        cuts = rows.searchsorted(edges[edges.searchsorted(rows[cuts], "right") - 1])
    return sorted({0, *cuts.tolist(), len(rows)})


def read_rows(
    node: ArrayNode,
    rows: np.ndarray,
    row_bytes: int,
    room: int,
    empty: Allocator,
    is_stopped: Callable[[], bool],
) -> np.ndarray:
    """Read ascending rows, with about `room` bytes on their way at a time."""
    cuts = _cuts(rows, node.chunk_edges(), row_bytes, room)
    out, region = empty((len(rows), *node.shape[1:]), node.dtype), node.region()

    def read(span: slice) -> None:
        if is_stopped():
            return
        if region:
            region.take(rows[span], out[span])
        else:
            out[span] = node.take(rows[span])

    side_by_side(read, list(itertools.starmap(slice, itertools.pairwise(cuts))), _WAVES)
    return out
