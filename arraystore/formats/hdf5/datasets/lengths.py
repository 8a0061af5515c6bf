"""The sizes of a dataset's variable-length elements, without reading the elements.

In the file, each element is a little-endian 4-byte count of its items, then the address of a global
heap and a 4-byte index into it. libhdf5 has no call that gives the counts alone.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from h5py import h5d

from arraystore.formats.hdf5.file import Hdf5File
from arraystore.model import dtypes
from arraystore.storage.file import File

_ENTRY = np.dtype([("count", "<u4"), ("heap", "V12")])
_ENTRIES_A_READ = 8192


def element_sizes(dataset: Any, element: np.dtype, file: Hdf5File) -> Iterator[np.ndarray] | None:
    """The bytes of each element in C order, a run at a time. None unless the entries lie plainly."""
    kind, creation = dtypes.holds(element), dataset.get_create_plist()
    item = dtypes.base_of(element) if kind == "ragged" else np.dtype("u1")
    if kind not in ("string", "ragged") or item.hasobject or not file.direct or file.live:
        return None
    if creation.get_layout() != h5d.CONTIGUOUS or creation.get_external_count():
        return None
    count = math.prod(dataset.shape)
    # This rules out storage that was never allocated, and files with addresses of another width.
    if dataset.get_storage_size() != count * _ENTRY.itemsize:
        return None
    return _read(file.raw(), dataset.get_offset(), count, item.itemsize)


def _read(file: File, offset: int, count: int, itemsize: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _ENTRIES_A_READ):
        entries = np.empty(min(_ENTRIES_A_READ, count - start), _ENTRY)
        file.read_into(offset + start * _ENTRY.itemsize, entries)
        yield entries["count"].astype(np.int64) * itemsize
