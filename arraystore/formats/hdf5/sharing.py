"""Tell whether a program is writing an HDF5 file, by the two signs that libhdf5 leaves.

An ordinary writer holds an exclusive `flock`, and what it has not flushed is missing from the file.
A writer in SWMR mode holds no lock. It marks the superblock, and keeps the file fit for reading.
"""

import fcntl
import os
from contextlib import suppress

from arraystore.errors import StorageError, UnsupportedError
from arraystore.storage.files import File

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SWMR_WRITE = 4  # among the consistency flags, which are byte 11 of a version 3 superblock


def _superblock(file: File) -> bytes:
    """The first 12 bytes of the superblock, or none if this is not an HDF5 file."""
    offset = 0
    while offset + 12 <= file.status.st_size:  # a user block may come first
        if (start := file.read(offset, 12)).startswith(_SIGNATURE):
            return start
        offset = max(512, 2 * offset)
    return b""


def in_swmr_mode(file: File) -> bool:
    start = _superblock(file)
    return bool(start and start[8] >= 3 and start[11] & _SWMR_WRITE)


def is_locked(file: File) -> bool:
    """Whether a writer, in any process, holds the file's lock."""
    try:
        fcntl.flock(file.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # any other error means a file system without locks
        return isinstance(error, BlockingIOError)
    fcntl.flock(file.fd, fcntl.LOCK_UN)  # closing would not do, if a fork has copied the descriptor
    return False


def _is_written_here(file: File) -> bool:
    """Whether this process has the file open for writing, through any copy of libhdf5."""
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            writes = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if writes and os.path.samestat(os.fstat(fd), file.status):
                return True
    return False


def refuse_if_open_for_writing(path: str, *, reading: bool = False) -> None:
    """Refuse a file that another process is writing, unless HDF5_USE_FILE_LOCKING is FALSE.

    A path that is not a readable file passes. When `reading`, so do a file in SWMR mode and one
    that is not HDF5.
    """
    if os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return
    try:
        file = File(path)
    except StorageError:
        return
    swmr = not reading and in_swmr_mode(file)
    locked = is_locked(file) and (not reading or _superblock(file))
    if (swmr or locked) and not _is_written_here(file):
        way = ". If its writer was killed, 'h5clear -s' removes the mark" if swmr else ""
        raise UnsupportedError(
            f"{path} is open for writing in another process; close it there first, or set "
            f"HDF5_USE_FILE_LOCKING=FALSE to go on regardless{way}"
        )
