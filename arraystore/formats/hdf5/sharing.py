"""Tell whether a program is writing an HDF5 file, by the two signs that libhdf5 leaves.

An ordinary writer holds an exclusive `flock`, and what it has not flushed is missing from the file.
A writer in SWMR mode holds no lock. It marks the superblock, and keeps the file fit for reading.
"""

import fcntl
import multiprocessing
import os
import sys
from contextlib import suppress

from arraystore.errors import StorageError, UnsupportedError
from arraystore.storage.files import File

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FIRST_PROCESS = os.getpid()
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


def _opened(path: str) -> File | None:
    try:
        return File(path)
    except StorageError:  # whoever goes on to use the path will say why
        return None


def _refuse_other_process(file: File, note: str = "") -> None:
    heeded = os.environ.get("HDF5_USE_FILE_LOCKING") not in ("FALSE", "0")
    if heeded and not _is_written_here(file):
        raise UnsupportedError(
            f"{file.path} is open for writing in another process; close it there first, or set "
            f"HDF5_USE_FILE_LOCKING=FALSE to go on regardless{note}"
        )


def refuse_if_open_for_writing(path: str) -> None:
    """Refuse to replace a file that another process is writing, in SWMR mode or not."""
    if (file := _opened(path)) and in_swmr_mode(file):
        _refuse_other_process(file, ". If its writer was killed, 'h5clear -s' removes the mark")
    elif file and is_locked(file):
        _refuse_other_process(file)


def ensure_flushed(path: str) -> None:
    """Before reading an HDF5 file, refuse another process's writer, and flush our own h5py's."""
    if not (file := _opened(path)) or not is_locked(file) or not _superblock(file):
        return
    _refuse_other_process(file)
    # A forked child must not flush what it inherited: that would write its parent's old metadata.
    h5py = sys.modules.get("h5py")
    if h5py is None or os.getpid() != _FIRST_PROCESS or multiprocessing.parent_process():
        return
    with h5py._objects.phil:
        for held in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET):
            with suppress(OSError):
                if os.path.samestat(os.stat(h5py.h5f.get_name(held)), file.status):
                    h5py.h5f.flush(held)
