"""A chunked dataset's table of chunks, which lets the chunked engine read without libhdf5."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from arraystore.engines import readahead
from arraystore.engines.codecs import Skipping
from arraystore.errors import DamagedError
from arraystore.formats.hdf5.file import Hdf5File
from arraystore.indexing.selection import Shape, grid_shape, strides


class ChunkTable:
    """Where each allocated chunk lies, sorted by its place in the grid."""

    def __init__(self, dataset: Any, chunks: Shape, file: Hdf5File) -> None:
        self.grid = grid_shape(dataset.shape, chunks)
        flat = array.array("Q")
        dataset.chunk_iter(
            lambda c: flat.extend((*c.chunk_offset, c.byte_offset, c.size, c.filter_mask))
        )
        found = np.frombuffer(flat, np.int64).reshape(-1, len(chunks) + 3)
        places = found[:, :-3] // chunks
        ordinals = places @ np.array(strides(self.grid))
        order = np.argsort(ordinals)
        self.ordinals, self.entries = ordinals[order], found[order, -3:]
        self.nbytes = 32 * len(order)
        self.sound = bool((places < self.grid).all() and (np.diff(self.ordinals) > 0).all())
        # Some releases of libhdf5 misreport coordinates when the unlimited axis is not the first,
        # or addresses behind a user block. A few chunks, fetched both ways, show that.
        small = found[found[:, -2] <= max(1 << 20, int(found[:, -2].min(initial=1 << 62)))]
        for *corner, offset, size, _ in small[
            np.unique(np.linspace(0, len(small) - 1, 5, dtype=int))[: len(small)]
        ].tolist():
            try:
                direct = dataset.read_direct_chunk(tuple(corner))[1]
            except (OSError, RuntimeError):
                direct = None
            self.sound &= not file.on_disk or direct == file.raw().read(offset, size)

    def has(self, chunk: Sequence[int]) -> bool:
        ordinal = np.dot(chunk, strides(self.grid))
        place = self.ordinals.searchsorted(ordinal)
        return bool(place < len(self.ordinals) and self.ordinals[place] == ordinal)

    def places(self) -> np.ndarray:
        return np.stack(np.unravel_index(self.ordinals, [max(1, n) for n in self.grid]), axis=1)


class TableSource:
    """The chunks of one dataset. Axes of an array type come last, and hold one chunk each."""

    def __init__(self, table: ChunkTable, file: Hdf5File, label: str) -> None:
        self._table, self._file, self._label = table, file, label
        self._strides = np.array(strides(table.grid))

    def fetch(self, chunks: np.ndarray) -> list[bytes | None]:
        table, file = self._table, self._file.raw()
        stored: list[bytes | None] = [None] * len(chunks)
        if not len(table.ordinals):
            return stored
        ordinals = chunks[:, : len(self._strides)] @ self._strides
        places = np.minimum(table.ordinals.searchsorted(ordinals), len(table.ordinals) - 1)
        present = np.flatnonzero(table.ordinals[places] == ordinals)
        offsets, sizes, masks = table.entries[places[present]].T.tolist()
        if sizes and (min(offsets + sizes) < 0 or max(sizes) > file.status.st_size):
            raise DamagedError(f"the chunk index of {self._label} points outside the file")
        if len(sizes) > 2 and readahead.is_cold(file.fd, offsets[-1]):
            readahead.announce(file.fd, offsets, sizes)
        for place, data, mask in zip(
            present.tolist(), file.read_ranges(offsets, sizes), masks, strict=True
        ):
            if mask:
                data = Skipping(data)
                data.mask = mask
            stored[place] = data
        return stored

    def pick(self, rows: list[int], copying: bool) -> None:
        return None  # inflating takes so much longer than `fetch` that a short cut gains nothing

    def describe(self, chunk: Sequence[int]) -> str:
        return f"chunk {tuple(chunk)} of {self._label}"
