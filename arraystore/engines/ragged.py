"""Find items in many framed chunks at once, with no Python object made for those passed over."""

from collections.abc import Sequence

import numpy as np

from arraystore.storage.file import Buffer

# One step through all chunks together costs about as much as this many through one in Python.
FEWEST_CHUNKS = 12


def locate(
    chunks: Sequence[Buffer], count: int, trailer: int
) -> tuple[memoryview, np.ndarray] | None:
    """The chunks end to end, and where in that each item's length is, with a last row for the ends.

    Each chunk has `count` items and then `trailer` bytes. None if their lengths do not add up.
    """
    data = b"".join(chunks)
    sizes = np.fromiter(map(len, chunks), np.int64, len(chunks))
    if sizes.min() < 4 + 4 * count + trailer:
        return None
    # A 32-bit number starts at every byte of this array.
    numbers = np.ndarray((len(data) - 3,), "<u4", data, strides=(1,))
    ends, edges = sizes.cumsum(), np.empty((count + 1, len(chunks)), np.int64)
    edges[0] = ends - sizes + 4
    try:
        for item in range(count):
            edges[item + 1] = edges[item] + numbers[edges[item]] + 4
    except IndexError:
        return None
    is_sound = ((edges[-1] == ends - trailer) & (numbers[edges[0] - 4] == count)).all()
    return (memoryview(data), edges) if is_sound else None
