"""Empty the page cache of one file, for measuring cold reads. No privilege is needed."""

import os
import sys

from arraystore.engines import system
from arraystore.engines.files import File


def drop(path: str) -> bool:
    """Return whether the file is now out of the cache, which it never is on macOS or a RAM disk."""
    if sys.platform != "linux":
        return False
    file = File(path)
    os.fdatasync(file.fd)  # dirty pages cannot be dropped
    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)  # so that looking fetches one page only
    return not system.is_cached(file.fd, file.status.st_size // 2)
