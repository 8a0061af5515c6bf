"""Pieces of ragged rows as bytes, which can be joined without making an array for each."""

import itertools
from typing import NamedTuple

import numpy as np

from arraystore.model import dtypes
from arraystore.storage.file import Buffer


class Runs(NamedTuple):
    data: list[Buffer]  # the items of each run, in the array's own item type
    lengths: np.ndarray  # of the whole row that each comes from

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        dtype: np.dtype,
        starts: np.ndarray | None = None,
        stops: np.ndarray | None = None,
    ) -> "Runs":
        base, listed = dtypes.base_of(dtype).base, rows.tolist()
        lengths = np.fromiter(map(len, listed), np.int64, len(listed))
        if starts is not None and stops is not None:
            cuts = zip(listed, starts.tolist(), stops.tolist(), strict=True)
            listed = [row[start:stop] for row, start, stop in cuts]
        return cls([np.asarray(row, base).tobytes() for row in listed], lengths)

    def rows(self, item: np.dtype) -> list[np.ndarray]:
        """Whole rows, as views of one new array that do not overlap."""
        values = _joined(self.data, item)
        edges = [0, *self.lengths.cumsum().tolist()]
        return [values[start:stop] for start, stop in itertools.pairwise(edges)]

    def padded(self, item: np.dtype, fill: np.ndarray) -> np.ndarray:
        """At least one whole row, each followed by `fill` up to the length of the longest."""
        width = int(self.lengths.max())
        base, shape = dtypes.split_block(item)
        padding = np.full((width, *shape), fill, base).tobytes()
        parts = self.data * 2
        parts[::2] = self.data
        parts[1::2] = [padding[size:] for size in map(len, self.data)]
        return _joined(parts, item).reshape(len(self.data), width, *shape)


def _joined(parts: list[Buffer], item: np.dtype) -> np.ndarray:
    base, shape = dtypes.split_block(item)
    return np.frombuffer(bytearray().join(parts), base).reshape(-1, *shape)
