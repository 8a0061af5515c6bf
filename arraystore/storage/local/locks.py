"""Exclusive locks between the threads and processes of one host.

These are `flock` locks, which the kernel releases when their holder dies, so nothing is ever left
to clear. A forked child closes the descriptors that it inherits, or it would keep its parent's
locks alive. A thread may take a lock that it holds already.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from arraystore.errors import StorageError, naming
from arraystore.forking import fork_safe_lock
from arraystore.storage import system
from arraystore.storage.local import access


class LocksUnsupportedError(StorageError):
    """The file system has no locks."""


_descriptors: dict[tuple[int, str], int] = {}  # by thread and path


def _forget_inherited() -> None:
    for fd in _descriptors.values():
        os.close(fd)
    _descriptors.clear()


_guard = fork_safe_lock(in_child=_forget_inherited)


@contextmanager
def locked(
    path: str, *, create: bool = True, neighbour: str = "", directory: bool = False
) -> Iterator[None]:
    """Hold the lock of the file or `directory` at `path`. It ends early if the holder replaces it.

    A lock file that has to be created takes the permissions of the file `neighbour`.
    """
    key = threading.get_ident(), path
    if key in _descriptors:
        yield
        return
    process = os.getpid()
    try:
        with naming(path):
            while not _acquire(key, create, neighbour, directory):
                _release(key)
        yield
    finally:
        if os.getpid() == process:
            _release(key)


def _open(path: str, create: bool, neighbour: str) -> int:
    # NFS grants an exclusive lock only on a file that is open for writing.
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    is_new = create and not os.path.lexists(path)
    try:
        fd = os.open(path, flags | os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
    except PermissionError:
        if is_new or not create or not os.access(os.path.dirname(path), os.W_OK):
            raise
        return os.open(path, flags)  # Another user made it, and a local disk asks for no more.
    try:
        if is_new and (like := access.of_first(neighbour)):
            like.apply(path)
    except OSError:
        os.close(fd)
        raise
    return fd


def _acquire(key: tuple[int, str], create: bool, neighbour: str, directory: bool) -> bool:
    """Lock the file, and say whether its path still leads to it."""
    path = key[1]
    with _guard:
        fd = os.open(path, os.O_DIRECTORY) if directory else _open(path, create, neighbour)
        _descriptors[key] = fd
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in system.UNSUPPORTED:
            raise
        raise LocksUnsupportedError(
            error.errno,
            "this change needs a file lock to be safe, and the file system has none; "
            "use a local disk, or mount it with flock support",
            path,
        ) from None
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _release(key: tuple[int, str]) -> None:
    with _guard:
        if (fd := _descriptors.pop(key, None)) is not None:
            os.close(fd)
