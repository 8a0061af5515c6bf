"""Change an HDF5 file through a clone that is renamed over it, so a kill leaves the old or the new.

The clone is a reflink where the file system has them, and otherwise a copy that keeps holes.
Programs that have the file open go on reading the old version, and so do its other hard links.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from arraystore.errors import ReadOnlyError, StaleError, naming
from arraystore.formats.detect import refuse_if_open_for_writing
from arraystore.storage import signatures
from arraystore.storage.file import Status
from arraystore.storage.location import Location


@contextmanager
def cloned(dest: Location, expected: Status | None = None) -> Iterator[Location]:
    """Yield the path of a clone of `dest`, which takes its place if the block ends without error.

    `dest` must be free of symbolic links, and the clone closed by the end of the block. `expected`
    is the signature of the version that the caller's changes build on, if it took one earlier.
    The clone's directory, with the `scratch` directory in it, is the caller's to use meanwhile.
    """
    with replacing(dest, expected) as clone:
        with naming(dest):
            dest.clone(clone)
        yield clone


@contextmanager
def replacing(dest: Location, expected: Status | None = None) -> Iterator[Location]:
    """As `cloned`, but the caller makes the file at the yielded path, and `dest` may be absent."""
    with dest.claim() as claimed:
        with naming(dest):
            claimed.adopt(None)
        taken = expected or signatures.take([dest])[0]
        check_changeable(dest, taken)
        yield (built := claimed.work / "out")
        with naming(dest):
            if taken is not None:
                built.inherit_access(dest)
            built.sync()
            claimed.confirm()
            check_changeable(dest, taken)
            built.move(dest, replace=taken is not None)


def check_changeable(dest: Location, taken: Status | None) -> None:
    """Refuse a file that is read-only, has a writer, or is no longer as `taken` describes it."""
    refuse_if_open_for_writing(dest)
    if signatures.has_changed(dest, taken):
        raise StaleError(
            f"{dest} was changed, replaced or removed by something else meanwhile, so these "
            "changes were not put into it; open it again and repeat them"
        )
    # A rename needs no right to the file itself, so the check that a write would meet is made here.
    if taken is not None and not dest.is_writable():
        raise ReadOnlyError(errno.EACCES, "the file is read-only; make it writable first", dest)
