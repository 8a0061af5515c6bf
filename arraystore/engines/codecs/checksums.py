"""Codecs that append a checksum, and check it when they decode."""

import struct
from dataclasses import dataclass

import numpy as np

from arraystore.engines.codecs.base import Codec
from arraystore.forking import imported
from arraystore.storage.file import Buffer


class Checksum(Codec):
    overhead = 4

    def digest(self, data: Buffer) -> bytes:
        raise NotImplementedError

    def accepts(self, digest: bytes, stored: bytes) -> bool:
        return digest == stored

    def encode(self, data: Buffer) -> Buffer:
        return b"".join((data, self.digest(data)))

    def decode(self, data: Buffer, size: int | None, out: np.ndarray | None) -> Buffer:
        view = memoryview(data)
        if len(view) < 4 or not self.accepts(self.digest(view[:-4]), bytes(view[-4:])):
            raise ValueError("its checksum does not match")
        return view[:-4]


@dataclass(frozen=True)
class Crc32c(Checksum):
    def digest(self, data: Buffer) -> bytes:
        # google-crc32c before 1.9 takes only `bytes` and NumPy arrays.
        return struct.pack("<I", imported("google_crc32c").value(np.frombuffer(data, np.uint8)))


@dataclass(frozen=True)
class Fletcher32(Checksum):
    def digest(self, data: Buffer) -> bytes:
        raw, width = np.frombuffer(data, np.uint8), 256
        count = (len(raw) + 1) // 2
        words = np.zeros(-(-count // width) * width, ">u2")
        # Leading zeros change neither sum, so pad in front up to whole lines.
        words[len(words) - count :].view(np.uint8)[: len(raw)] = raw
        lines = words.reshape(-1, width)
        by_line, by_column = lines.sum(1, np.uint32), lines.sum(0, np.uint64)
        if not by_line.any():
            return bytes(4)
        later_lines = np.arange(len(lines) - 1, -1, -1) % 65535
        first = int(by_column.sum())
        second = width * int(((by_line % 65535) * later_lines).sum())
        second += int((by_column % 65535 * np.arange(width, 0, -1, dtype=np.uint64)).sum())
        return struct.pack("<HH", (first - 1) % 65535 + 1, (second - 1) % 65535 + 1)

    def accepts(self, digest: bytes, stored: bytes) -> bool:
        # HDF5 before 1.6.3 swapped the bytes of each half, and libhdf5 still accepts that.
        return stored in (digest, bytes(digest[i] for i in (1, 0, 3, 2)))
