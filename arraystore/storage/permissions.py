"""Give what is added to a shared directory tree the permissions of what is there already.

The writer's umask and group would otherwise shut the tree's other users out. Where the system
refuses, as FAT does, or as it does for a group that the writer is not in, the write goes ahead.
"""

import errno
import os
import stat
from contextlib import suppress

from arraystore.storage import system

_REFUSED = {errno.EPERM, errno.EACCES, *system.UNSUPPORTED}


def copy(model: os.stat_result, target: int | str) -> None:
    """Give a path or a descriptor the mode and group of `model`, and its owner if we are root."""
    found = os.stat(target)
    owner = model.st_uid if os.geteuid() == 0 else found.st_uid
    if (found.st_uid, found.st_gid) != (owner, model.st_gid):
        try:
            os.chown(target, owner, model.st_gid)
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
    mode = model.st_mode & (0o3777 if stat.S_ISDIR(model.st_mode) else 0o777)
    if stat.S_IMODE(found.st_mode) != mode:
        try:
            os.chmod(target, mode)
        except OSError as error:
            if error.errno not in _REFUSED:
                raise


def of_first(*paths: str) -> os.stat_result | None:
    """The status of the first of these paths that exists, to serve as a model."""
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.stat(path)
    return None


def make_directory(path: str) -> None:
    """Make a directory with the permissions of its parent."""
    os.mkdir(path)
    copy(os.stat(os.path.dirname(path)), path)


def copy_to_files(model: os.stat_result, directory: str) -> None:
    """Apply a model to every file in a new directory that has no subdirectories."""
    for name in os.listdir(directory):
        copy(model, f"{directory}/{name}")
