"""From what the user typed to a `Location`: the one place that chooses a back end."""

import os

from arraystore.errors import UsageError, WrongTypeError
from arraystore.storage.disk import LocalLocation
from arraystore.storage.location import Location


def local(path: str) -> Location:
    """A path on this host, such as a library reports."""
    return LocalLocation(path)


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
