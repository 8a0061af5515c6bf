"""Byte ranges of local files: the one seam through which the engines read and write.

All access is positional, so a descriptor can be shared by threads and across `fork`.
Errors name the file, and a short read is an error.
"""

import errno
import os
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from arraystore.errors import DamagedError, naming, storage_error
from arraystore.storage import access, system
from arraystore.storage.paths import confined
from arraystore.storage.paths import is_within as is_within

Buffer = Any  # anything with the buffer protocol; `collections.abc.Buffer` needs Python 3.12
MOST_SINGLE_SYNCS = 64
_LARGEST_CALL = 1 << 30  # macOS refuses reads and writes of 2 GiB
_MOST_VECTORS = 1024
_TICK_NS = 20_000_000


class _Device:
    """What is known of a file system. Its number cannot pass to another while a file is open on it."""

    def __init__(self, fd: int) -> None:
        self.layered = system.is_layered(fd)


_devices: weakref.WeakValueDictionary[int, _Device] = weakref.WeakValueDictionary()


class File:
    """An open regular file, closed when the last reference to it goes.

    What was read from it may be cached for as long as it `is_current`.
    It is `indirect` if its path can come to mean other bytes with no trace on the descriptor:
    a symbolic link can be pointed elsewhere, and an overlay copies a file up to its top layer
    on the first write, which leaves earlier descriptors and mappings with the old one.
    """

    __slots__ = ("_device", "_opened", "fd", "indirect", "path", "settled", "status")

    def __init__(self, path: str, flags: int = os.O_RDONLY, *, within: str | None = None) -> None:
        """Open `path`. With `within`, refuse a symbolic link that leads out of that directory."""
        self.fd, self.path = -1, path
        self._opened, self.indirect = time.time_ns(), False
        flags |= os.O_NONBLOCK  # so that a named pipe cannot hang us
        try:
            try:
                self.fd = os.open(path, flags | (os.O_NOFOLLOW if within else 0), 0o666)
            except OSError as error:
                if not within or error.errno != errno.ELOOP:
                    raise
                self.fd = os.open(confined(path, within), flags, 0o666)
                self.indirect = True
            self.refresh()
            number = self.status.st_dev
            self._device = _devices.get(number) or _devices.setdefault(number, _Device(self.fd))
            self.indirect |= self._device.layered and not flags & (os.O_RDWR | os.O_WRONLY)
        except OSError as error:
            raise storage_error(error, path) from None
        if not stat.S_ISREG(self.status.st_mode):
            raise DamagedError(f"{path} is not a regular file")

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)

    def __reduce__(self) -> Any:
        raise TypeError("an open file cannot be pickled")

    @property
    def layered(self) -> bool:
        return self._device.layered

    def refresh(self) -> None:
        """Take `status` anew."""
        status = os.fstat(self.fd)
        self.settled, self.status = is_settled(status, self._opened), status

    def changed(self, by_path: bool = False) -> bool:
        """Whether the file was written, cut, replaced or removed since `status` was taken.

        A program can set the time of modification back, but that moves the time of change.
        Without `by_path`, the replacement of an `indirect` file goes unseen.
        """
        then = self.status
        try:
            if by_path and self.indirect:
                if (now := os.stat(self.path)).st_ino != then.st_ino:
                    return True
            else:
                now = os.fstat(self.fd)
        except OSError:  # NFS reports a file that another host removed as stale
            return True
        return (
            now.st_ctime_ns != then.st_ctime_ns
            or now.st_mtime_ns != then.st_mtime_ns
            or now.st_size != then.st_size
            or now.st_nlink != then.st_nlink
            or not now.st_nlink  # it may have been replaced between the open and the first `fstat`
        )

    def is_current(self) -> bool:
        """Whether what was read from it is still what its path gives."""
        return self.settled and not self.changed(True)

    def detached(self) -> bool:
        """Whether it must be opened again, because a mapping of it may no longer show writes."""
        return self.indirect and not self.is_current()

    def still_named(self) -> bool:
        """Whether `path` still leads to this file."""
        try:
            return os.path.samestat(os.stat(self.path), self.status)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def cut_short(self, needed: int) -> DamagedError:
        return DamagedError(
            f"{self.path} is cut short: it has {self.size()} bytes, and {needed} are needed"
        )

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self.fd, min(size, _LARGEST_CALL), offset)
        except OSError as error:
            raise storage_error(error, self.path) from None
        if len(data) == size:
            return data
        if not data:
            raise self.cut_short(offset + size)
        return data + self.read(offset + len(data), size - len(data))

    def read_ranges(self, offsets: list[int], sizes: list[int]) -> list[bytes]:
        """Read several ranges, in one call if they are small and lie close together."""
        total = sum(sizes)
        if len(sizes) > 2 and total < len(sizes) << 14:
            start, stop = offsets[0], offsets[-1] + sizes[-1]
            if stop - start <= 2 * total and offsets == sorted(offsets):
                data = self.read(start, max(map(int.__add__, offsets, sizes)) - start)
                return [
                    data[o - start : o - start + n] for o, n in zip(offsets, sizes, strict=True)
                ]
        return list(map(self.read, offsets, sizes))

    def read_into(self, offset: int, out: np.ndarray) -> None:
        """Fill a contiguous array."""
        view: Buffer = as_bytes(out)
        while view.size:
            try:
                count = os.preadv(self.fd, [view[:_LARGEST_CALL]], offset)
            except OSError as error:
                raise storage_error(error, self.path) from None
            if not count:
                raise self.cut_short(offset + view.size)
            view, offset = view[count:], offset + count

    def write(self, offset: int, data: Buffer) -> None:
        view = memoryview(data)
        try:
            while view.nbytes:
                count = os.pwrite(self.fd, view[:_LARGEST_CALL], offset)
                view, offset = view[count:], offset + count
        except OSError as error:
            raise storage_error(error, self.path) from None

    def write_all(self, offset: int, parts: Sequence[Buffer]) -> int:
        """Write buffers one after another, and return where they end."""
        for first in range(0, len(parts), _MOST_VECTORS):
            some = parts[first : first + _MOST_VECTORS]
            size = sum(map(len, some))
            with naming(self.path):
                count = os.pwritev(self.fd, some, offset) if size < _LARGEST_CALL else 0
            if count < size:
                self.write(offset + count, memoryview(b"".join(some))[count:])
            offset += size
        return offset

    def truncate(self, size: int) -> None:
        with naming(self.path):
            os.ftruncate(self.fd, size)

    def start_writeback(self, offset: int = 0, size: int = 0) -> None:
        with naming(self.path):
            system.start_writeback(self.fd, offset, size)

    def sync(self) -> None:
        with naming(self.path):
            system.sync(self.fd)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes of an array in C order: a view if it is contiguous."""
    if not array.flags.c_contiguous:
        copy = np.zeros(array.shape, array.dtype)
        copy[...] = array
        array = copy
    return array.reshape(-1).view(np.uint8)


def create(path: str, *parts: Buffer, like: access.Access | None = None) -> File:
    """Give a file exactly these contents, and the permissions of `like` if that is given.

    Repeating the call, even concurrently, does no harm.
    """
    file = File(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
    if like is not None:
        with naming(path):
            like.apply(path)
    end = file.write_all(0, parts)
    if file.status.st_size > end:
        file.truncate(end)
    return file


def replace(
    path: str, parts: Sequence[Buffer], confirm: Callable[[], object], tag: str, neighbour: str = ""
) -> None:
    """Replace a file in one durable step. It keeps its permissions, or if new takes its neighbour's.

    `confirm` runs once the new contents lie in the directory, and raises if that directory is
    not the one meant. If the directory is swapped later, the rename finds nothing to move.
    Writers with the same `tag` must take turns, and so reuse what a killed one left behind.
    """
    directory, name = os.path.split(path)
    temporary = f"{directory}/.{name}.{tag}.tmp"
    try:
        with naming(path):
            like = access.of_first(path, neighbour)
            if os.path.lexists(temporary):  # It may be read-only, or another user's.
                os.unlink(temporary)
        create(temporary, *parts, like=like).sync()
        confirm()
        with naming(path):
            os.rename(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    sync_paths([directory])


def sync_paths(paths: Iterable[str]) -> None:
    """Make files and directories on one file system durable."""
    distinct = list(dict.fromkeys(paths))
    if len(distinct) > MOST_SINGLE_SYNCS:
        with _opened(distinct[0]) as fd:
            if system.sync_file_system(fd):
                return
    for path in distinct:
        with _opened(path) as fd:
            system.sync(fd, directory=stat.S_ISDIR(os.fstat(fd).st_mode))


@contextmanager
def _opened(path: str) -> Iterator[int]:
    with naming(path):
        fd = os.open(path, os.O_RDONLY)
        try:
            yield fd
        finally:
            os.close(fd)


def is_settled(status: os.stat_result, since: int | None = None) -> bool:
    """Whether any change to a file from now on, or `since` a moment, must give it other times than these.

    File times advance in ticks, so two writes in one tick can leave the same time.
    """
    written, changed = status.st_mtime_ns, status.st_ctime_ns
    tick = _TICK_NS if changed % 10**9 else 2 * 10**9
    # A time that is well ahead is of another host's clock, which says nothing about ours.
    now = time.time_ns()
    return all(not (since or now) - tick <= at <= now + tick for at in (written, changed))
