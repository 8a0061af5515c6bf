"""One version of a remote object, read in waves of ranges with neighbours merged."""

import io
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from arraystore.errors import StaleError
from arraystore.storage.file import Buffer, File, Status, as_bytes
from arraystore.storage.location import Location
from arraystore.storage.remote import waves
from arraystore.storage.remote.service import Service
from arraystore.units import KIB, MIB

_LARGEST_GAP = 64 * KIB  # Fetching this much in vain takes less time than another request.
_SMALLEST_PART, _LARGEST_PART = MIB, 8 * MIB
_IN_FLIGHT = 128 * MIB  # the most bytes of one wave that are on their way at a time


class RemoteFile(File):
    """Its head came with its status, and serves headers and indexes.

    Reads of data always ask the server, which is how the replacement of the object shows.
    """

    remote = True

    def __init__(self, path: Location, service: Service, status: Status, head: bytes) -> None:
        self.path, self.size, self._head, self.head_size = path, status.size, head, len(head)
        self._service, self._status, self._replaced = service, status, False

    @property
    def status(self) -> Status:
        return self._status

    def changed(self, by_path: bool = False) -> bool:
        """Whether a request has shown it. None is sent to find out."""
        return self._replaced

    def still_named(self) -> bool:
        self._replaced |= self.path.status() != self._status
        return not self._replaced

    def fetch(self, start: int, stop: int) -> bytes:
        """The one way by which bytes past the head arrive."""
        try:
            return self._service.read(self.path, self._status, start, stop)
        except StaleError:
            self._replaced = True
            raise

    def read(self, offset: int, size: int) -> bytes:
        if offset >= 0 and offset + size <= self.head_size:
            return self._head[offset : offset + size]
        return self.read_ranges([offset], [size])[0]

    def read_ranges(self, offsets: list[int], sizes: list[int]) -> list[bytes]:
        return read_batch([(self, offsets, sizes)])

    def read_into(self, offset: int, out: np.ndarray) -> None:
        self.read_rows([offset], as_bytes(out)[None])

    def read_rows(self, offsets: list[int], out: np.ndarray) -> None:
        rows = as_bytes(out).reshape(len(offsets), out.nbytes // max(1, len(offsets)))

        def place(number: int, at: int, data: memoryview) -> None:
            rows[number, at : at + len(data)] = data

        _gather([(self, offsets, [rows.shape[1]] * len(offsets))], place)

    def _refuse(self) -> NoReturn:
        raise self.path.lacks("writing within a file")

    def write(self, offset: int, data: Buffer) -> None:
        self._refuse()

    def truncate(self, size: int) -> None:
        self._refuse()

    def sync(self) -> None:
        """An object is durable once it exists."""


class _Request:
    """A span of a file, and the pieces of wanted ranges in it: number, place in that, and span."""

    def __init__(self, file: RemoteFile, start: int) -> None:
        self.file, self.start, self.stop = file, start, start
        self.pieces: list[tuple[int, int, int, int]] = []


def _plan(wanted: list[tuple[RemoteFile, list[int], list[int]]]) -> list[_Request]:
    """Merge neighbours, and cut long ranges so that several connections share them."""
    total = sum(sum(sizes) for _, _, sizes in wanted)
    part, requests, count = min(max(total // 32, _SMALLEST_PART), _LARGEST_PART), [], 0
    for file, offsets, sizes in wanted:
        last = None
        for offset, size, number in sorted(
            zip(offsets, sizes, range(count, count + len(sizes)), strict=True)
        ):
            if size and not 0 <= offset <= file.size - size:
                raise file.cut_short(offset + size)
            for start in range(offset, offset + size, part):
                stop = min(start + part, offset + size)
                if last is None or not (
                    last.start <= start <= last.stop + _LARGEST_GAP and stop <= last.start + part
                ):
                    requests.append(last := _Request(file, start))
                last.stop = max(last.stop, stop)
                last.pieces.append((number, start - offset, start, stop))
        count += len(sizes)
    return requests


def _gather(
    wanted: list[tuple[RemoteFile, list[int], list[int]]],
    place: Callable[[int, int, memoryview], object],
) -> None:
    """Fetch ranges at once. `place` gets each piece, with its range's number and its place in it."""
    requests = _plan(wanted)
    if not requests:
        return
    largest = max(request.stop - request.start for request in requests)
    most = min(waves.MOST_REQUESTS, _IN_FLIGHT // largest)

    def fetch(request: _Request) -> None:
        data = memoryview(request.file.fetch(request.start, request.stop))
        for number, at, start, stop in request.pieces:
            place(number, at, data[start - request.start : stop - request.start])

    waves.each(fetch, requests, most)


def read_batch(wanted: Iterable[tuple[RemoteFile, list[int], list[int]]]) -> list[bytes]:
    wanted = list(wanted)
    pieces: list[dict[int, bytes]] = [{} for _, _, sizes in wanted for _ in sizes]
    _gather(wanted, lambda number, at, data: pieces[number].__setitem__(at, bytes(data)))
    return [b"".join(map(found.__getitem__, sorted(found))) for found in pieces]


class Stream(io.RawIOBase):
    """A file object over an open file. `read_at` says where its bytes come from."""

    def __init__(self, file: File) -> None:
        self.file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self.file.size)[whence] + offset
        return self._at

    def read_at(self, offset: int, size: int) -> bytes:
        return self.file.read_some(offset, size)

    def readinto(self, buffer: Buffer) -> int:
        into = memoryview(buffer).cast("B")
        data = self.read_at(self._at, len(into))
        into[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self.file.size - self._at)) or b""
