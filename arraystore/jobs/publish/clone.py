"""Change an HDF5 file through a clone that is renamed over it, so a kill leaves the old or the new.

The clone is a reflink where the file system has them, and otherwise a copy that keeps holes.
Programs that have the file open go on reading the old version, and so do its other hard links.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arraystore.errors import ReadOnlyError, StaleError, UnsupportedError, naming
from arraystore.formats.hdf5.sharing import is_locked, refuse_if_open_for_writing
from arraystore.storage import cloning, files, signatures, staging, system
from arraystore.storage.signatures import Signature


@contextmanager
def cloned(dest: str, expected: Signature | None = None) -> Iterator[str]:
    """Yield the path of a clone of `dest`, which takes its place if the block ends without error.

    `dest` must be free of symbolic links, and the clone closed by the end of the block. `expected`
    is the signature of the version that the caller's changes build on, if it took one earlier.
    The clone's directory, with the `scratch` directory in it, is the caller's to use meanwhile.
    """
    with replacing(dest, expected) as clone:
        with naming(dest):
            cloning.clone(dest, clone)
        yield clone


@contextmanager
def replacing(dest: str, expected: Signature | None = None) -> Iterator[str]:
    """As `cloned`, but the caller makes the file at the yielded path, and `dest` may be absent."""
    with staging.claim(dest) as claimed:
        with naming(dest):
            claimed.adopt(None)
        taken = expected or signatures.take([dest])[0]
        check_changeable(dest, taken)
        yield (built := f"{claimed.work}/out")
        with naming(dest):
            if taken is not None:
                _inherit_permissions(dest, built)
            files.sync_paths([built])
            claimed.confirm()
            check_changeable(dest, taken)
            (system.rename_new if taken is None else os.rename)(built, dest)
            files.sync_paths([os.path.dirname(dest)])


def check_changeable(dest: str, taken: Signature | None) -> None:
    """Refuse a file that is read-only, has a writer, or is no longer as `taken` describes it."""
    refuse_if_open_for_writing(dest)
    if signatures.has_changed(dest, taken):
        raise StaleError(
            f"{dest} was changed, replaced or removed by something else meanwhile, so these "
            "changes were not put into it; open it again and repeat them"
        )
    if taken is not None and is_locked(files.File(dest)):
        raise UnsupportedError(
            f"{dest} is open for writing, and later writes through that handle would be lost; "
            "close it first"
        )
    # A rename needs no right to the file itself, so the check that a write would meet is made here.
    if taken is not None and not (os.access(dest, os.W_OK) and os.stat(dest).st_mode & 0o222):
        raise ReadOnlyError(errno.EACCES, "the file is read-only; make it writable first", dest)


def _inherit_permissions(old: str, new: str) -> None:
    """Copy the mode and extended attributes, which hold ACLs, and the owners as far as allowed."""
    status, times = os.stat(old), os.stat(new)
    for owner in (status.st_uid, -1):
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    shutil.copystat(old, new)
    os.utime(new, ns=(times.st_atime_ns, times.st_mtime_ns))
