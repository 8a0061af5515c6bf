"""Give a file a second name."""

import os

from arraystore.storage.location import Location


def share(path: Location, dest: Location) -> None:
    """Make a hard link, or a clone on a file system that has no hard links."""
    try:
        os.link(path.local_path(), dest.local_path())
    except OSError:
        path.clone(dest)
