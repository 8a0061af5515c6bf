"""Deflate and Blosc, and the byte shuffle that HDF5 puts before a compressor."""

import struct
import zlib
from dataclasses import dataclass

import numpy as np

from arraystore.engines.codecs.base import LARGEST_RAGGED_CHUNK, Codec, check_size
from arraystore.forking import imported
from arraystore.storage.file import Buffer


@dataclass(frozen=True)
class Deflate(Codec):
    """Deflate in a zlib wrapper (HDF5's "gzip") or a gzip one (Zarr's). Both carry a checksum."""

    level: int = 4
    wrapper: str = "zlib"

    def encode(self, data: Buffer) -> Buffer:
        return getattr(imported("deflate"), f"{self.wrapper}_compress")(data, self.level)

    def decode(self, data: Buffer, size: int | None, out: np.ndarray | None) -> Buffer:
        library = imported("deflate")
        try:
            if size is not None:
                return getattr(library, f"{self.wrapper}_decompress")(data, size)
            stream = zlib.decompressobj(15 if self.wrapper == "zlib" else 31)
            decoded = stream.decompress(data, LARGEST_RAGGED_CHUNK)
            if stream.eof:
                return decoded
        except (library.DeflateError, zlib.error):
            pass
        raise ValueError("its gzip data is corrupt, or expands past the chunk's size")


@dataclass(frozen=True)
class Blosc(Codec):
    compressor: str = "lz4"
    level: int = 5
    shuffle: int = 1
    itemsize: int = 1

    def encode(self, data: Buffer) -> Buffer:
        name = self.compressor.encode()
        blosc = imported("numcodecs.blosc")
        return blosc.compress(data, name, self.level, self.shuffle, 0, self.itemsize)

    def decode(self, data: Buffer, size: int | None, out: np.ndarray | None) -> Buffer:
        # Blosc trusts its header, and would read past the end of a chunk that is cut short.
        if len(data) < 16 or struct.unpack_from("<I", data, 12)[0] > len(data):
            raise ValueError("its Blosc data is cut short")
        check_size(struct.unpack_from("<I", data, 4)[0], size)
        try:
            decoded = imported("numcodecs.blosc").decompress(data, out)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        return decoded if out is None else out


@dataclass(frozen=True)
class Shuffle(Codec):
    """HDF5's byte shuffle, as one NumPy copy for each byte plane."""

    itemsize: int
    overhead = 0

    def encode(self, data: Buffer) -> Buffer:
        return self._move(data, None, to_planes=True)

    def decode(self, data: Buffer, size: int | None, out: np.ndarray | None) -> Buffer:
        check_size(len(data), size)
        return self._move(data, out, to_planes=False)

    def decode_rows(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Decode each row of a 2-D array of bytes."""
        count = rows.shape[1] // self.itemsize
        end = count * self.itemsize
        for plane in range(self.itemsize if count else 0):
            out[:, plane : end : self.itemsize] = rows[:, plane * count : (plane + 1) * count]
        out[:, end:] = rows[:, end:]

    def _move(self, data: Buffer, out: np.ndarray | None, to_planes: bool) -> np.ndarray:
        source = np.frombuffer(data, np.uint8)
        out = np.empty_like(source) if out is None else out
        count = len(source) // self.itemsize
        end = count * self.itemsize
        packed, spread = (source, out) if to_planes else (out, source)
        columns = packed[:end].reshape(count, self.itemsize).T
        planes = spread[:end].reshape(self.itemsize, count)
        target, origin = (planes, columns) if to_planes else (columns, planes)
        if to_planes or self.itemsize > 16:
            target[...] = origin
        else:  # left to itself, NumPy would run its inner loop over the few bytes of one item
            for plane in range(self.itemsize):
                target[plane] = origin[plane]
        out[end:] = source[end:]
        return out
