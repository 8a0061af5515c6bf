"""What every codec offers.

A decoder is told the size to expect and never allocates more, so a damaged or hostile chunk
cannot exhaust memory. Where the size is unknown (chunks of variable-length items) the bound is
`LARGEST_RAGGED_CHUNK`. Every failure is a `ValueError`; the caller adds the file's name.
"""

import numpy as np

from arraystore.storage.file import Buffer
from arraystore.units import GIB

LARGEST_RAGGED_CHUNK = GIB


class Codec:
    """One step of a chain."""

    # The bytes that encoding adds, or None for a compressor.
    overhead: int | None = None

    def encode(self, data: Buffer) -> Buffer:
        raise NotImplementedError

    def decode(self, data: Buffer, size: int | None, out: np.ndarray | None) -> Buffer:
        """Decode to `size` bytes. The result may be `out`, if that is given, or a new buffer."""
        raise NotImplementedError


def check_size(declared: int | None, size: int | None) -> None:
    if size is None and (declared is None or declared > LARGEST_RAGGED_CHUNK):
        raise ValueError(f"it declares {declared} bytes; the limit is {LARGEST_RAGGED_CHUNK}")
    if size is not None and declared not in (size, None):
        raise ValueError(f"it holds {declared} bytes where {size} are expected")
