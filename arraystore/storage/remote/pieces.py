"""A file that many workers fill at once, in a bucket, where an object can only be written whole.

Each write is an object of its own, `FILE.arraystore-pieces/OFFSET`. The server joins them at the
end. Only pieces that are too small to be parts of an upload, and holes, pass through the client.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

from arraystore.errors import StaleError, UnsupportedError
from arraystore.storage.file import Buffer, File
from arraystore.storage.location import Location
from arraystore.storage.remote.objects import Objects, Part, Range
from arraystore.units import GIB, KIB, MIB

SUFFIX = ".arraystore-pieces"
# S3's limits: every part but the last has 5 MiB to 5 GiB, and an upload has up to 10,000 of them.
SMALLEST_PART, MOST_PARTS = 5 * MIB, 10_000
LARGEST_COPY = GIB  # in one request, which must end before the client's patience does
_ZEROS = ""  # the path of a hole


class PiecesFile(File):
    """Writes must not overlap, except at the same offset. A read must be of one whole write."""

    remote = True

    def __init__(self, path: Location) -> None:
        self.path, self.size = path, 0
        self._written: list[Location] = []

    def _piece(self, offset: int) -> Location:
        return self.path.at(f"{self.path}{SUFFIX}/{offset}")

    def read(self, offset: int, size: int) -> bytes:
        if len(data := self._piece(offset).read_whole(size)) != size:
            raise self.cut_short(offset + size)
        return data

    def write(self, offset: int, data: Buffer) -> None:
        self._written.append(self._piece(offset).create(data).path)
        self.size = max(self.size, offset + memoryview(data).nbytes)

    def truncate(self, size: int) -> None:
        """It can only be extended, which an empty piece records."""
        self.write(size, b"")

    def sync(self) -> None:
        """An object is durable once it exists."""

    def written_paths(self) -> list[Location]:
        return self._written

    @property
    def status(self) -> NoReturn:
        raise self.path.lacks("a finished file")


class Uploaded(PiecesFile):
    """A file that was written whole, as one object."""

    def write(self, offset: int, data: Buffer) -> None:
        raise self.path.lacks("writing within a file")


def files_of(sizes: Mapping[str, int], directory: str) -> dict[str, list[Range]]:
    """What each file is made of, given the size of every object by its path in a directory."""
    pieces: dict[str, dict[int, Range]] = {}
    whole = {}
    for name, size in sizes.items():
        file, is_piece, offset = name.rpartition(f"{SUFFIX}/")
        if is_piece and offset.isdecimal():
            pieces.setdefault(file, {})[int(offset)] = Range(f"{directory}/{name}", 0, size)
        else:
            whole[name] = [Range(f"{directory}/{name}", 0, size)]
    return whole | {name: list(_in_order(found)) for name, found in pieces.items()}


def _in_order(pieces: Mapping[int, Range]) -> Iterator[Range]:
    end = 0
    for offset, piece in sorted(pieces.items()):
        if offset < end:
            raise StaleError(f"{piece.path} overlaps the work of another run; run the job again")
        if offset > end:
            yield Range(_ZEROS, 0, offset - end)
        yield piece
        end = offset + piece.size


def _grouped(ranges: Sequence[Range]) -> Iterator[list[Range]]:
    """The ranges of each part: a long one for the server to copy, or just enough short ones."""
    short, held = list[Range](), 0
    for path, start, size in ranges:
        while size:
            if path != _ZEROS and not short and size >= SMALLEST_PART:
                count = size if size <= LARGEST_COPY else min(LARGEST_COPY, size - SMALLEST_PART)
            else:
                count = min(size, SMALLEST_PART - held)
                # A remainder that is too short for a part would drag the next piece in as well.
                count = size if size - count < SMALLEST_PART else count
            short.append(Range(path, start, count))
            start, size, held = start + count, size - count, held + count
            if held >= SMALLEST_PART:
                yield short
                short, held = [], 0
    if short:
        yield short


def _fetch(work: Location, ranges: Sequence[Range]) -> bytes:
    def read(wanted: Range) -> bytes:
        if wanted.path == _ZEROS:
            return bytes(wanted.size)
        return work.at(wanted.path).open().read(wanted.start, wanted.size)

    return b"".join(work.each(read, ranges))


def parts_of(ranges: Sequence[Range], work: Location, objects: Objects, name: str) -> list[Part]:
    """The parts of an upload. If there are too many, some are joined first, under `work / name`."""
    parts: list[Part] = []
    sizes = []
    for group in _grouped(ranges):
        sizes.append(sum(each.size for each in group))
        # S3 copies a range only from an object of more than 5 MiB.
        is_copied = len(group) == 1 and group[0].path != _ZEROS and sizes[-1] > SMALLEST_PART
        parts.append(group[0] if is_copied else functools.partial(_fetch, work, group))
    if len(parts) <= MOST_PARTS:
        return parts or [bytes]
    joined = []
    for start in range(0, len(parts), MOST_PARTS):
        objects.write(path := work / f"{name}-{start}", parts[start : start + MOST_PARTS])
        joined.append(Range(path, 0, sum(sizes[start : start + MOST_PARTS])))
    return parts_of(joined, work, objects, f"{name}-again")


def check_joining(files: Iterable[Sequence[Range]], work: Location, objects: Objects) -> None:
    """Try the server's copying of a part, if it is needed to make these files.

    This proves nothing of the other parts. It finds a server that garbles them all and reports
    success, as SeaweedFS 4.18 does if they are encrypted.
    """
    large = (each for ranges in files for each in ranges if each.size > SMALLEST_PART)
    if source := next((each for each in large if each.path != _ZEROS), None):
        sample, trial = source._replace(size=KIB), work / f"trial-{os.urandom(4).hex()}"
        objects.write(trial, [sample])
        if _fetch(work, [sample]) != _fetch(work, [Range(trial, 0, KIB)]):
            raise UnsupportedError(
                f"the server of {work.parent} garbles the parts that it copies, perhaps because "
                "they are encrypted; write to a local disk, and upload the result"
            )


def cut(size: int, read: Callable[[int, int], bytes]) -> list[Part]:
    """The parts in which to send `size` bytes that are at hand."""
    step = max(3 * SMALLEST_PART, -(-size // MOST_PARTS))
    return [functools.partial(read, at, min(step, size - at)) for at in range(0, size or 1, step)]
