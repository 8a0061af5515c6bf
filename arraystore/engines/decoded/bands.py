"""Keep one band of consecutive whole rows: ahead of a loop, around some columns, or all rows."""

import math
import operator
import weakref
from typing import NamedTuple

import numpy as np

from arraystore.engines.decoded.source import Decoder, Files, are_current, is_bypassed
from arraystore.errors import ArrayStoreError
from arraystore.indexing.selection import (
    Box,
    Selection,
    Shape,
    blank,
    whole_box,
)
from arraystore.storage.cache import MOST_DECODED_BYTES, Cache, DecodedCache
from arraystore.units import KIB, MIB

_SMALL_ARRAY = 8 * MIB  # It is kept whole, once as many chunks were decoded as it has.
LARGE_CHUNK = 32 * KIB  # A smaller one is not worth keeping until it is asked for again.
_COLUMN_BAND = 2 * MIB
_AHEAD_BYTES = MIB // 2
AHEAD_OBJECTS = 256  # Variable-length elements may be far longer than those before them.
_NBYTES = operator.attrgetter("nbytes")


class Band(NamedTuple):
    """Decoded rows, and the files that must be unchanged for them to be used."""

    start: int
    stop: int
    values: np.ndarray
    files: Files


class RowBands:
    """When to decode a band, and how long a one. `DecodedChunks` explains the arguments."""

    def __init__(
        self,
        source: Decoder,
        shape: Shape,
        chunk: Shape,
        dtype: np.dtype,
        *,
        shard_rows: int | None = None,
        mapped: bool = False,
        direct: bool = False,
    ) -> None:
        self._source: Decoder = weakref.proxy(source)
        self._shape, self._chunk, self._dtype = shape, chunk, dtype
        self._shard_rows, self.mapped, self._direct = shard_rows or shape[0], mapped, direct
        self._kept = Cache() if mapped else DecodedCache()  # A mapping holds a descriptor.
        self._axes, self._rest = tuple(range(len(shape))), whole_box(shape[1:])
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._chunk_bytes = math.prod(chunk) * dtype.itemsize
        self._is_simple = not (dtype.hasobject or dtype.names)
        self._has_objects = dtype.hasobject
        self._is_small = shape[0] * self._row_bytes <= _SMALL_ARRAY and not dtype.hasobject
        self._chunk_count = self._touched(whole_box(shape))
        # What follows only steers speed, so threads may overwrite it.
        self._last_rows = (-1, 0)  # the start and stop of the latest read
        self._ahead = 0  # how many rows the next band may have
        self._decoded = 0  # chunks, counted towards keeping a small array whole
        most = AHEAD_OBJECTS * dtype.itemsize if dtype.hasobject else _AHEAD_BYTES
        self._most_ahead = most // self._row_bytes

    def _favours_band(self, key: object, band: Band | None) -> bool:
        """Whether a key continues a loop over rows, or a small array is due to be kept whole."""
        if self._is_small:
            if self._decoded >= self._chunk_count or (band and len(band.values) == self._shape[0]):
                return True
            self._decoded += 1
        if type(key) is int:
            if key == self._last_rows[1]:
                return True
            self._last_rows, self._ahead = (key, key + 1), 0
        return False

    def _copy(self, values: np.ndarray) -> np.ndarray:
        if self._is_simple:
            return values.copy()
        out = blank(values.shape, self._dtype)
        out[...] = values
        if self._has_objects and isinstance(values.flat[0], np.ndarray):
            flat = out.reshape(-1)
            flat[:] = np.fromiter(map(np.ndarray.copy, flat), object, len(flat))
        return out

    def _touched(self, box: Box) -> int:
        """How many chunks hold an element of a box."""
        count = 1
        for part, extent in zip(box, self._chunk, strict=True):
            if part.step <= extent:
                count *= (part.stop - 1) // extent - part.start // extent + 1
            else:
                count *= len(range(part.start, part.stop, part.step))
        return count

    def _weigh(self, values: np.ndarray) -> int:
        """The bytes of variable-length elements. The next band expects more of the same size."""
        items = values.ravel().tolist()
        size = sum(map(_NBYTES if isinstance(items[0], np.ndarray) else len, items))
        most = min(AHEAD_OBJECTS, _AHEAD_BYTES * len(items) // max(1, size))
        self._most_ahead = most * self._dtype.itemsize // self._row_bytes
        return size

    def _files(self, box: Box) -> Files | None:
        files = None if is_bypassed() else self._source.files_of(box)
        return None if files is None else tuple(map(weakref.ref, files))

    def _band(self, start: int, stop: int) -> Band | None:
        """The band, if it has these rows and is current."""
        band: Band | None = self._kept.get("band")
        if band is None or start < band.start or band.stop < stop:
            return None
        if are_current(band.files):
            return band
        self._kept.pop("band", None)
        self._last_rows, self._ahead = (start - 1, start), 0
        return None

    def _from_band(self, band: Band, box: Box) -> np.ndarray:
        rows = slice(box[0].start - band.start, box[0].stop - band.start, box[0].step)
        return self._copy(band.values[rows, *box[1:]])

    def _read_ahead(self, start: int, stop: int) -> Band | None:
        """A band for rows that follow the last ones. The longer a loop runs, the longer it is."""
        height, count = self._chunk[0], stop - start
        if 2 * count > self._most_ahead and (count > 2 * height or stop % height == 0):
            return None  # Few of the chunks, if any, would be decoded twice.
        ahead = min(self._ahead, self._most_ahead)
        self._ahead = 4 * max(ahead, count)
        end = max(stop, min(start + ahead, -(-stop // self._shard_rows) * self._shard_rows))
        return self._new_band(start - start % height, min(self._shape[0], end + -end % height))

    def _around_columns(self, box: Box) -> Band | None:
        """A band for some columns of small chunks of whole rows, which are decoded whole anyway."""
        rows, height = box[0], self._chunk[0]
        if self.mapped or self._has_objects or box[1:] == self._rest or rows.step > height:
            return None
        if self._chunk[1:] != self._shape[1:] or self._chunk_bytes >= LARGE_CHUNK:
            return None
        start, stop = rows.start - rows.start % height, rows.stop + -rows.stop % height
        if (stop - start) * self._row_bytes > _COLUMN_BAND:
            return None
        return self._new_band(start, min(stop, self._shape[0]))

    def _whole(self, count: int) -> Band | None:
        """All of a small array, if that costs no more than the reads so far. This one has `count`."""
        is_due = self._is_small and not self.mapped and self._decoded >= self._chunk_count
        self._decoded = 0 if is_due else self._decoded + count
        return self._new_band(0, self._shape[0]) if is_due else None

    def _new_band(self, start: int, stop: int) -> Band | None:
        box, size = (slice(start, stop, 1), *self._rest), (stop - start) * self._row_bytes
        if size > MOST_DECODED_BYTES or (files := self._files(box)) is None:
            return None
        self._kept.pop("band", None)
        try:
            band = Band(start, stop, self._source.decode(Selection(self._axes, box)), files)
        except ArrayStoreError:  # The damage may lie in rows that nobody has asked for.
            self._ahead = 0
            return None
        if self._has_objects:
            size += self._weigh(band.values)
        self._last_rows = start, stop
        return self._kept.keep("band", band, size) if size <= MOST_DECODED_BYTES else band
