"""What the files of a Zarr array show that zarr-python does not tell.

zarr-python reads a shard that is missing, and a chunk past the end of its file, as the fill value,
and it cannot say where an array has holes. Nothing here decides what value an element has.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
import numpy as np

from arraystore.formats.zarr.documents import Json
from arraystore.indexing.selection import Box, Shape, grid_shape, strides
from arraystore.storage.location import Location

_USUAL_INDEX = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_ABSENT = (1 << 64) - 1
_MOST_LISTED = 1 << 20  # Past this many chunks, holes are told by whole files.


class ZarrFiles:
    """The files of an array that zarr-python has opened. Shapes include any axis of bytes."""

    def __init__(self, directory: Location, array: Any, document: Json, own: Json) -> None:
        self._directory, self._array, self._own = directory, array, own
        self._key: Callable[[Shape], str] = array.metadata.encode_chunk_key
        self._chunks, self._shards = tuple(array.chunks), tuple(array.shards or array.chunks)
        self._grid = grid_shape(array.shape, self._shards)
        sharding = document["codecs"][0]["configuration"] if array.shards else {}
        self._sharding: Json = sharding if sharding.get("index_codecs") == _USUAL_INDEX else {}
        across = own.get("across", [])
        renumbered = across != list(self._grid[1:][: len(across)])
        self._written: list[list[int]] = [] if renumbered else own.get("written", [])

    def _path(self, shard: Shape) -> Location:
        return self._directory / self._key(shard)

    def _is_written(self, shard: Shape) -> bool:
        ordinal = sum(i * step for i, step in zip(shard, strides(self._grid), strict=True))
        return any(low <= ordinal < high for low, high in self._written)

    def check(self, box: Box, fill_missing: bool) -> None:
        """Raise for a file under a box that is missing or cut short."""
        axes = zip(box, self._shards, strict=False)
        spans = [range(part.start // n, (part.stop - 1) // n + 1) for part, n in axes]

        def check(shard: Shape) -> None:
            if self._path(shard).is_reachable():
                self._occupied(shard, find_holes=False)
            elif not fill_missing and self._is_written(shard):
                raise ValueError(f"{self._path(shard)} is missing, so data was lost")

        shards = itertools.product(*spans, *map(range, self._grid[len(box) :]))
        self._directory.each(check, list(shards))

    def stored(self) -> tuple[Shape, np.ndarray] | None:
        """A grid and its cells that may hold data: those in files that exist or should."""
        if not self._directory.lists:
            return None
        count, shards = math.prod(self._grid), set(self._existing())
        if sum(high - low for low, high in self._written) > len(shards) + _MOST_LISTED:
            raise ValueError("it lists far more shards than it has")
        for low, high in self._written:
            ordinals = np.arange(low, min(high, count))
            shards.update(map(tuple, np.transpose(np.unravel_index(ordinals, self._grid)).tolist()))
        per_shard, rank = grid_shape(self._shards, self._chunks), len(self._grid)
        found, listed = [np.zeros((0, rank), np.int64)], 0
        for shard in shards:
            try:
                occupied = self._occupied(shard)
            except (OSError, ValueError):  # Reading all of it will report that.
                occupied = np.ones(per_shard, bool)
            found.append(np.argwhere(occupied) + np.multiply(shard, per_shard))
            if (listed := listed + len(found[-1])) > _MOST_LISTED:
                return None if len(shards) == count else (self._shards, np.array(list(shards)))
        places, grid = np.concatenate(found), grid_shape(self._array.shape, self._chunks)
        places = places[(places < grid).all(axis=1)]
        return None if len(places) == math.prod(grid) else (self._chunks, places)

    def _existing(self) -> Iterator[Shape]:
        for path in self._directory.walk("/"):  # Its links have been checked already.
            key = path[len(self._directory) + 1 :]
            shard = tuple(map(int, re.findall(r"\d+", key)))
            inside = len(shard) == len(self._grid) and all(map(int.__lt__, shard, self._grid))
            if inside and self._key(shard) == key:
                yield shard

    def _occupied(self, shard: Shape, find_holes: bool = True) -> np.ndarray:
        """For each chunk of a file, whether it may hold anything but the fill value."""
        per_shard, path = grid_shape(self._shards, self._chunks), self._path(shard)
        file, length = path.open(), 16 * math.prod(per_shard) + 4
        if file.size < (length if self._sharding else 1):
            raise ValueError(f"{path} is cut short")
        if not self._sharding:
            return np.ones(per_shard, bool)
        is_last = self._sharding.get("index_location", "end") == "end"
        index = file.read(file.size - length if is_last else 0, length)
        if google_crc32c.value(index[:-4]) != int.from_bytes(index[-4:], "little"):
            raise ValueError(f"the index of {path} fails its checksum")
        offsets, sizes = np.frombuffer(index[:-4], "<u8").reshape(-1, 2).T
        occupied = (offsets != _ABSENT) | (sizes != _ABSENT)
        if (offsets + sizes)[occupied].max(initial=0) > file.size:
            raise ValueError(f"{path} is cut short")
        if find_holes and file.status.stored < file.size and self._zeros_are_fill():
            starts, ends = offsets[occupied].tolist(), (offsets + sizes)[occupied].tolist()
            occupied[occupied.copy()] = [
                any(file.data_ranges(*span)) for span in zip(starts, ends, strict=True)
            ]
        return np.reshape(occupied, per_shard)

    def _zeros_are_fill(self) -> bool:
        """Whether a chunk in a hole of the file system, as the memmap layout leaves, reads as fill."""
        plain = [codec["name"] for codec in self._sharding["codecs"]] == ["bytes"]
        declared = np.asarray(self._array.fill_value).tobytes()
        return plain and "fill" not in self._own and not any(declared)
