"""External storage: a dataset whose bytes lie in raw files.

libhdf5 would look for them in the working directory, and give zeros past the end of one.
"""

import math
import os

import numpy as np
from h5py import h5d, h5t

from arraystore.errors import NoSuchFileError, UnsupportedError
from arraystore.formats.hdf5 import types
from arraystore.formats.hdf5.places import Place
from arraystore.indexing.selection import (
    Box,
    Selection,
    box_shape,
    chunk_box,
    pieces,
    run_shape,
    strides,
)
from arraystore.storage.location import Location
from arraystore.units import MIB


class External:
    """The raw files that hold a dataset."""

    def __init__(self, place: Place, dataset: h5d.DatasetID, element: np.dtype) -> None:
        if element.hasobject:
            raise UnsupportedError("it keeps variable-length data in external files")
        creation, self._kind = dataset.get_create_plist(), dataset.get_type().copy()
        self._extent, self._element = dataset.shape or (), element
        self._segments: list[tuple[Location, int, int]] = []
        left = math.prod(self._extent) * self._kind.get_size()
        for name, offset, size in map(creation.get_external, range(creation.get_external_count())):
            size = min(size, left)
            if size:
                found = place.locate(os.fsdecode(name))
                if found is None:
                    raise NoSuchFileError(
                        f"its external file {place.candidates(os.fsdecode(name))[0]} is missing"
                    )
                path = found.real
                if (file := path.open()).size < offset + size:
                    raise file.cut_short(offset + size)
                self._segments.append((path, offset, size))
            left -= size
        self.paths = [path for path, _, _ in self._segments]

    def read(self, box: Box) -> np.ndarray:
        selection, size = Selection.of_box(box), self._kind.get_size()
        out, windows = np.zeros(selection.shape, self._element), run_shape(self._extent, size, MIB)
        memory = types.memory_type(self._kind, self._element, writing=False)
        for chunk, inner, outer in pieces(selection, windows):
            window = chunk_box(chunk, windows, self._extent)
            first = sum(
                s.start * step for s, step in zip(window, strides(self._extent), strict=True)
            )
            count = math.prod(box_shape(window))
            raw = np.zeros(count * max(size, memory.get_size()), np.uint8)
            self._read_bytes(first * size, raw[: count * size])
            h5t.convert(self._kind, memory, count, raw, np.zeros_like(raw))
            out[outer] = np.ndarray(box_shape(window), self._element, raw)[(*inner.key, ...)]
        return out

    def _read_bytes(self, start: int, out: np.ndarray) -> None:
        for path, offset, size in self._segments:
            if start < size and out.size:
                path.open().read_into(offset + start, out[: size - start])
                out = out[size - start :]
            start = max(0, start - size)
