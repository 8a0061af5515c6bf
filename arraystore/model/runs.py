"""Pieces of ragged rows as bytes, which can be joined without making an array for each."""

from typing import NamedTuple

import numpy as np

from arraystore.model import dtypes
from arraystore.storage.file import Buffer


class Runs(NamedTuple):
    data: list[Buffer]  # the items of each run, in the array's own item type
    lengths: np.ndarray  # of the whole row that each comes from

    @classmethod
    def of(cls, rows: np.ndarray, dtype: np.dtype, starts: np.ndarray, stops: np.ndarray) -> "Runs":
        base, listed = dtypes.base_of(dtype).base, rows.tolist()
        cuts = zip(listed, starts.tolist(), stops.tolist(), strict=True)
        data: list[Buffer] = [np.asarray(row[a:b], base).tobytes() for row, a, b in cuts]
        return cls(data, np.fromiter(map(len, listed), np.int64, len(listed)))
