"""Serve each read from the band, from single chunks that are kept, or by decoding it afresh."""

import math
import mmap
from typing import Any

import numpy as np

from arraystore.engines.decoded.bands import AHEAD_OBJECTS, LARGE_CHUNK, Band, RowBands
from arraystore.engines.decoded.source import Files, are_current, is_bypassed
from arraystore.indexing.keys import basic_box
from arraystore.indexing.selection import (
    Box,
    Selection,
    Shape,
    blank,
    chunk_box,
    split_box,
)
from arraystore.storage.cache import MOST_DECODED_BYTES
from arraystore.units import MIB

_CHUNK_BYTES = 16 * MIB  # of single chunks for one array, unless one read needs more
_MOST_CHUNKS = 1024
_FEW_CHUNKS = 16  # So many are handled one by one as quickly as together.
_VIEWS = (np.ndarray, np.void)


class DecodedChunks(RowBands):
    """The cache of one array, which has at least one axis and one element.

    `source` owns it, and is not kept alive by it. A band runs ahead only up to the next multiple of
    `shard_rows`. If `mapped`, chunks are views of a mapping, and there is no band. If `direct`,
    `read_directly` is tried first, except in a loop over rows. Variable-length elements must be
    strings, bytes or arrays of numbers.
    """

    _last_missed: Shape | None = None  # the latest chunk that had to be decoded

    def short_cut(self, key: object) -> object:
        """What NumPy gives for a key of integers and slices, or None for any other key."""
        band: Band | None = self._kept.get("band")
        if type(key) is np.int64:
            key = int(key)
        if type(key) is int and band is not None:
            start, stop, values, files = band
            if start <= key < stop and are_current(files):
                found = values[key - start]
                if self._is_simple:
                    return found.copy() if isinstance(found, _VIEWS) else found
                return self._copy(values[key - start, ...])[()]
        is_direct = self._direct and not self._favours_band(key, band)
        if is_direct and (found := self._source.read_directly(key)) is not None:
            return found
        if self._is_simple and (found := self._in_one_chunk(key, band)) is not None:
            return found.copy() if isinstance(found, _VIEWS) else found
        if (parsed := basic_box(key, self._shape)) is None:
            return None
        block, shape = self._read_box(parsed[0]), parsed[1]
        return block.reshape(shape) if shape else block.reshape(())[()]

    def _in_one_chunk(self, key: Any, band: Band | None) -> Any:
        """A view for a key of integers alone, if it lies in the band or in one chunk."""
        key = key if type(key) is tuple else (key,)
        if not 0 < len(key) <= len(self._shape):
            return None
        place, inner = [], []
        for index, length, extent in zip(key, self._shape, self._chunk, strict=False):
            if type(index) is not int or not 0 <= index < length:
                return None
            place.append(index // extent)
            inner.append(index % extent)
        if band is not None and band.start <= key[0] < band.stop and are_current(band.files):
            return band.values[key[0] - band.start, *key[1:]]
        if rest := len(self._shape) - len(key):
            if self._chunk[-rest:] != self._shape[-rest:]:
                return None
            place += [0] * rest
        kept = self._kept.get("chunks", {})
        entry = kept.get(chunk := tuple(place))
        if entry is not None and are_current(entry[1]):
            return entry[0][tuple(inner)]
        if not self.mapped:
            is_due = self._is_small and self._decoded >= self._chunk_count
            if is_due or (len(key) == 1 and key[0] == self._last_rows[1]):
                return None  # A band may serve it better.
            self._decoded += 1
            self._last_rows, self._ahead = (key[0], key[0] + 1), 0
        files = None
        if self._is_wanted(chunk) and math.prod(self._chunk[: len(key)]) > 1:
            files = self._files(chunk_box(chunk, self._chunk, self._shape))
        values = self._source.decode_chunks([chunk])[0]
        if files is not None and self._chunk_bytes <= MOST_DECODED_BYTES:
            self._keep(kept, {chunk: (values, files)}, 1)
        return values[tuple(inner)]

    def _is_wanted(self, missing: Shape) -> bool:
        """Whether a chunk that is about to be decoded is worth keeping."""
        is_again, self._last_missed = self._last_missed == missing, missing
        return is_again or (self._chunk_bytes >= LARGE_CHUNK and not self.mapped)

    def read(self, selection: Selection) -> np.ndarray:
        """A selection that is not empty."""
        if is_bypassed():
            return self._source.decode(selection)
        order, key, point_axes = selection
        if not point_axes:
            return self._read_box(key)
        if point_axes == 1 and order[0] == 0 and _are_consecutive(rows := key[0]):
            return self._read_box((slice(int(rows[0]), int(rows[-1]) + 1, 1), *key[1:]))
        band = self._band(0, self._shape[0]) or self._whole(min(len(key[0]), self._chunk_count))
        return self._copy(selection.get(band.values)) if band else self._source.decode(selection)

    def _read_box(self, box: Box) -> np.ndarray:
        rows = box[0]
        if (band := self._band(rows.start, rows.start + 1)) and rows.stop <= band.stop:
            return self._from_band(band, box)
        (last_start, last_stop), self._last_rows = self._last_rows, (rows.start, rows.stop)
        if not self.mapped and rows.step == 1 and box[1:] == self._rest:
            if band:  # The first rows are at hand, and their chunks need not be decoded again.
                head = self._from_band(band, (slice(rows.start, band.stop, 1), *self._rest))
                self._last_rows = band.start, band.stop
                tail = self._read_box((slice(band.stop, rows.stop, 1), *self._rest))
                out = blank((len(head) + len(tail), *self._shape[1:]), self._dtype)
                return np.concatenate([head, tail], out=out)
            if not last_start < rows.start <= last_stop:
                self._ahead = 0
            elif band := self._read_ahead(rows.start, rows.stop):
                return self._from_band(band, box)
        count = self._touched(box)
        if count > _FEW_CHUNKS and (band := self._around_columns(box)):
            return self._from_band(band, box)
        if not self._has_objects and (found := self._from_chunks(box, count)) is not None:
            return found
        if band := self._whole(count):
            return self._from_band(band, box)
        found = self._source.decode(Selection(self._axes, box))
        if self._has_objects and found.size <= AHEAD_OBJECTS:
            self._weigh(found)
        return found

    def _from_chunks(self, box: Box, count: int) -> np.ndarray | None:
        """A box that takes little from each of a few chunks, which the next read may well want."""
        size = count * self._chunk_bytes
        if count > _MOST_CHUNKS or (size > _CHUNK_BYTES and size > MOST_DECODED_BYTES // count):
            return None
        out = blank(tuple([len(range(s.start, s.stop, s.step)) for s in box]), self._dtype)
        is_partial = 2 * out.nbytes <= size
        is_viewed = self.mapped and self._chunk_bytes >= LARGE_CHUNK  # which saves a copy
        is_sparse = is_partial and (8 * out.nbytes <= size or count <= _FEW_CHUNKS)
        if count > 1 and not (is_sparse or is_viewed):
            return None
        places, inners, outers = split_box(box, self._chunk)
        kept: dict[Shape, tuple[np.ndarray, Files]] = self._kept.get("chunks", {})
        found, missing, checked = [], [], None
        for place in places:
            entry = kept.get(place)
            if entry is not None and (entry[1] is checked or are_current(entry[1])):
                checked = entry[1]
                found.append(entry[0])
            else:
                missing.append(len(found))
                found.append(out)
        if missing:
            if band := self._whole(len(missing)):
                return self._from_band(band, box)
            files = self._files(box) if is_partial and self._is_wanted(places[0]) else None
            if files is None and count > _FEW_CHUNKS and not is_viewed:
                return self._source.decode(Selection(self._axes, box))
            decoded = self._source.decode_chunks([places[at] for at in missing])
            for at, chunk in zip(missing, decoded, strict=True):
                found[at] = chunk
            if files is not None:
                self._keep(kept, {places[at]: (found[at], files) for at in missing}, count)
        for chunk, inner, outer in zip(found, inners, outers, strict=True):
            out[outer] = chunk[inner]
        return out

    def _keep(self, kept: dict[Shape, Any], new: dict[Shape, Any], count: int) -> None:
        """Add chunks to those kept, and drop the oldest, but never as many as one read needs."""
        before = len(kept)
        if self.mapped:  # A copy would not show a write through another mapping.
            new = {at: entry for at, entry in new.items() if isinstance(entry[0].base, mmap.mmap)}
        kept.update(new)
        extra = len(kept) - max(count, min(_MOST_CHUNKS, _CHUNK_BYTES // self._chunk_bytes))
        for place in list(kept)[:extra] if extra > 0 else ():
            kept.pop(place, None)
        if len(kept) != before:
            self._kept.keep("chunks", kept, 0 if self.mapped else len(kept) * self._chunk_bytes)


def _are_consecutive(rows: np.ndarray) -> bool:
    count = len(rows)
    return count == 1 or bool(rows[-1] - rows[0] == count - 1 and (np.diff(rows) == 1).all())
