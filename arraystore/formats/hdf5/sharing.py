"""Tell whether a program is writing an HDF5 file, by the two signs that libhdf5 leaves.

An ordinary writer holds an exclusive `flock`, and what it has not flushed is missing from the file.
A writer in SWMR mode holds no lock. It marks the superblock, and keeps the file fit for reading.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from arraystore.errors import StorageError, UnsupportedError
from arraystore.storage.backends import local
from arraystore.storage.file import File
from arraystore.storage.location import Location, hidden_beside

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FIRST_PROCESS = os.getpid()
_publishing_pending = ContextVar("publishing_pending", default=False)
_SWMR_WRITE = 4  # among the consistency flags, which are byte 11 of a version 3 superblock


def superblock(file: File) -> bytes:
    """The first 12 bytes of the superblock, or none if this is not an HDF5 file."""
    offset = 0
    # A user block may come first: 512 bytes, doubled any number of times.
    while offset + 8 <= file.size:
        if (start := file.read_some(offset, 12)).startswith(SIGNATURE):
            return start
        offset = max(512, 2 * offset)
    return b""


def in_swmr_mode(file: File) -> bool:
    start = superblock(file)
    return bool(len(start) == 12 and start[8] >= 3 and start[11] & _SWMR_WRITE)


def _opened(path: Location) -> File | None:
    try:
        return None if path.remote else path.open()  # An object has no writer at work on it.
    except StorageError:  # whoever goes on to use the path will say why
        return None


def heeds_locks() -> bool:
    """False if the environment tells libhdf5 to ignore the locks on files."""
    return os.environ.get("HDF5_USE_FILE_LOCKING") not in ("FALSE", "0")


def _refuse_other_process(file: File, note: str = "") -> None:
    if heeds_locks() and not file.descriptors(writing=True):
        raise UnsupportedError(
            f"{file.path} is open for writing in another process; close it there first, or set "
            f"HDF5_USE_FILE_LOCKING=FALSE to go on regardless{note}"
        )


def pending_directory(path: Location) -> Location:
    """Where changes gather while `arraystore.h5py` has a file open. Its "owner" file is then locked."""
    return path.at(hidden_beside(path, ".arraystore-pending"))


@contextmanager
def publishing_pending() -> Iterator[None]:
    """Mark a block in which `arraystore.h5py` itself replaces the file that it has open."""
    token = _publishing_pending.set(True)
    try:
        yield
    finally:
        _publishing_pending.reset(token)


def refuse_if_open_for_writing(path: Location) -> None:
    """Refuse to replace a file that this process or another is writing, in SWMR mode or not."""
    owner = None if _publishing_pending.get() else _opened(pending_directory(path) / "owner")
    if owner and owner.is_locked():
        raise UnsupportedError(
            f"{path} is open for writing through arraystore.h5py, whose pending changes would be "
            "lost; close it first, or make the change through that File"
        )
    if not (file := _opened(path)) or not ((swmr := in_swmr_mode(file)) or file.is_locked()):
        return
    _refuse_other_process(file, ". If its writer was killed, 'h5clear -s' removes the mark" * swmr)
    if file.descriptors(writing=True):
        raise UnsupportedError(
            f"{path} is open for writing, and later writes through that handle would be lost; "
            "close it first"
        )


def ensure_flushed(path: Location) -> None:
    """Before reading an HDF5 file, refuse another process's writer, and flush our own h5py's."""
    if not (file := _opened(path)) or not file.is_locked() or not superblock(file):
        return
    _refuse_other_process(file)
    # A forked child must not flush what it inherited: that would write its parent's old metadata.
    h5py = sys.modules.get("h5py")
    if h5py is None or os.getpid() != _FIRST_PROCESS or multiprocessing.parent_process():
        return
    with h5py._objects.phil:
        for held in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET):
            with suppress(OSError):
                if file.status.is_same_file(local(os.fsdecode(h5py.h5f.get_name(held))).status()):
                    h5py.h5f.flush(held)
