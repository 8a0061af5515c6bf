"""From what the user typed to a `Location`: the one place that chooses a back end."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from arraystore.errors import UsageError, WrongTypeError, naming
from arraystore.storage.file import File, Status
from arraystore.storage.local.files import status_of
from arraystore.storage.local.location import LocalLocation
from arraystore.storage.location import Location

NOWHERE: Location = LocalLocation("")  # for output that has not been given its place yet


def local(path: str) -> Location:
    """A path on this host, such as a library reports."""
    return LocalLocation(path)


def scratch_file(directory: Location | None) -> File:
    """A local file with no name, so none is left behind. It is in `directory` if that is local."""
    place = directory if isinstance(directory, LocalLocation) else tempfile.gettempdir()
    with naming(place), tempfile.NamedTemporaryFile(prefix=".arraystore-", dir=place) as made:
        return local(made.name).open("r+")


@contextmanager
def scratch_directory() -> Iterator[Location]:
    """A local directory that is removed when the block ends."""
    with tempfile.TemporaryDirectory(prefix="arraystore-") as directory:
        yield local(directory)


def descriptor_status(fd: int) -> Status:
    """The state of a local file that a library has open."""
    return status_of(os.fstat(fd))


def spelled(given: str | bytes | os.PathLike[str]) -> Location:
    """A path or a pattern as the user gave it, with its links, and perhaps relative."""
    if isinstance(given, Location):
        return given
    return local(os.path.expanduser(os.fsdecode(given)))


def locate(given: object) -> Location:
    """A user's path, made absolute and free of links, so that it means the same in any process."""
    if not isinstance(given, str | bytes | os.PathLike):
        raise WrongTypeError(f"expected a path, not {type(given).__name__}")
    text = os.fsdecode(given)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} cannot be a path")
    if "://" in text and not os.path.exists(text):
        raise UsageError(f"{text} is a URL, and arraystore reads and writes local paths only")
    return spelled(given).resolved()
