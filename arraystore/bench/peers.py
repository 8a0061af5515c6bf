"""Reading with h5py and NumPy alone, both as most people do it and as experts do."""

import io
import itertools
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arraystore.storage.location import Location
from arraystore.storage.stream import FileStream
from arraystore.units import KIB

Key = np.ndarray | slice | tuple[slice, int]  # some rows, a run of rows, or a column
Gather = Callable[[Any, np.ndarray], np.ndarray]  # takes an h5py dataset and ascending rows


def as_one_list(dataset: Any, rows: np.ndarray) -> np.ndarray:
    return dataset[rows]


def one_by_one(dataset: Any, rows: np.ndarray) -> np.ndarray:
    """Quicker than a list where rows are large or chunks are many."""
    if dataset.dtype.hasobject or dataset.dtype.kind == "S":  # One element is no array.
        return np.concatenate([dataset[row : row + 1] for row in rows.tolist()])
    return np.stack([dataset[row] for row in rows.tolist()])


class H5py(NamedTuple):
    """Datasets that lie end to end. With no `gather`, a batch is read as a `DataLoader` reads it."""

    datasets: list[tuple[Location, str]]
    edges: list[int]  # the first row of each, and then the total
    gather: Gather | None = None
    cache: int | None = None  # bytes of decoded chunks for each dataset, or else h5py's default

    def open(self) -> "_Datasets":
        import h5py
        import hdf5plugin  # noqa: F401

        files = {}
        options = {"rdcc_nbytes": self.cache, "rdcc_nslots": self.cache and 10007}
        for path in dict(self.datasets):
            # h5py makes many small reads, for each of which a large buffer would be fetched anew.
            file = (
                io.BufferedReader(FileStream(path.open()), 64 * KIB) if path.remote else str(path)
            )
            files[path] = h5py.File(file, "r", **options)
        return _Datasets([files[path][name] for path, name in self.datasets], self)


class _Datasets:
    def __init__(self, datasets: list[Any], setup: H5py) -> None:
        self._datasets, self._edges, self._gather = datasets, np.array(setup.edges), setup.gather
        self.chunks = datasets[0].chunks

    def __getitem__(self, key: Key) -> np.ndarray:
        if isinstance(key, np.ndarray):
            if self._gather is None:
                return self._gathered(key, one_by_one)
            order = key.argsort()
            return self._gathered(key[order], self._gather)[order.argsort()]
        rows, *rest = key if isinstance(key, tuple) else (key,)
        spans = zip(self._datasets, itertools.pairwise(self._edges.tolist()), strict=True)
        return _joined([
            dataset[max(0, rows.start - low) : rows.stop - low, *rest]
            for dataset, (low, high) in spans
            if low < rows.stop and rows.start < high
        ])  # fmt: skip

    def _gathered(self, rows: np.ndarray, gather: Gather) -> np.ndarray:
        owners = self._edges.searchsorted(rows, "right") - 1
        own = rows - self._edges[owners]
        cuts = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(rows)]
        spans = itertools.pairwise(cuts)
        return _joined([gather(self._datasets[owners[a]], own[a:b]) for a, b in spans])


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Memmap(NamedTuple):
    """A `.npy` file, with a hint to the kernel on how it will be read."""

    path: str
    advice: int = mmap.MADV_NORMAL

    def open(self) -> "_Mapping":
        mapped = np.load(self.path, mmap_mode="r")
        mapped.base.madvise(self.advice)
        return _Mapping(np.asarray(mapped))  # which sheds the cost of the subclass


class _Mapping:
    chunks = None

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def __getitem__(self, key: Key) -> np.ndarray:
        # A slice of a mapping reads nothing until it is copied.
        return (
            self._values.take(key, 0) if isinstance(key, np.ndarray) else self._values[key].copy()
        )
