"""Variable-length elements of a store from their bytes, as docs/format.md specifies them.

numcodecs splits the frames. Bytes that make no such element raise `ValueError`.
"""

import json
from collections.abc import Sequence

import numpy as np

from arraystore.model import dtypes
from arraystore.model.references import Reference


def decoded(stored: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    """A 1-D array with an element for each string of bytes."""
    if dtype.names:
        return _records(stored, dtype)
    found: Sequence[object] = stored
    match dtypes.holds(dtype):
        case "text":
            found = [data.decode("utf-8", "surrogateescape") for data in stored]
        case "ragged":
            found = [_sequence(data, dtypes.base_of(dtype)) for data in stored]
        case "object" | "region":
            found = [Reference(*json.loads(data)) if data else Reference() for data in stored]
    return np.fromiter(found, dtype, len(found))


def _frame(data: bytes) -> list[bytes]:
    from numcodecs import VLenBytes

    # numcodecs allocates for the count that a frame declares, before it looks at the rest.
    if int.from_bytes(data[:4], "little") > len(data) // 4:
        raise ValueError("a frame declares more items than it has room for")
    return list(VLenBytes().decode(data)) if data else []


def _sequence(data: bytes, dtype: np.dtype) -> np.ndarray:
    base, shape = dtypes.split_block(dtype)
    flat = decoded(_frame(data), base) if base.hasobject else np.frombuffer(data, base)
    return flat.reshape(-1, *shape)


def _records(stored: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    records, fields = np.zeros(len(stored), dtype), dtypes.fields(dtype)
    for name, field, _ in fields:
        if field.hasobject:  # No bytes at all mean a record of zeros and empty elements.
            records[name] = decoded([b""], dtypes.split_block(field)[0])
    for row, data in enumerate(stored):
        for (name, field, _), part in zip(fields, _frame(data), strict=True) if data else ():
            records[name][row : row + 1] = _sequence(part, field)
    return records
