"""Who may read and write a file or tree, and handing that on to what replaces or joins it.

The writer's umask and group would otherwise shut the other users of a shared store out.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from arraystore.storage import system


class Access(NamedTuple):
    mode: int
    owner: int
    group: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Access":
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)

    def for_directory(self) -> "Access":
        """The same, with leave to enter for all who may read."""
        return self._replace(mode=self.mode | (self.mode & 0o444) >> 2)

    def for_file(self) -> "Access":
        return self._replace(mode=self.mode & 0o666)

    def apply(self, path: str) -> None:
        """Give a file this access, as far as we may. Another group gets no more than everyone."""
        now, mode = Access.of(os.lstat(path)), self.mode
        if self.owner not in (-1, now.owner):
            with suppress(OSError):  # only root may
                os.chown(path, self.owner, -1)
        if now.group != self.group:
            try:
                os.chown(path, -1, self.group)
            except OSError:
                mode &= ~0o070 | (mode & 0o007) << 3
        try:
            if now.mode != mode:
                os.chmod(path, mode)
        except OSError as error:
            if error.errno not in {*system.UNSUPPORTED, errno.EPERM}:  # FAT and SMB have no modes
                raise


def of_first(*paths: str) -> Access | None:
    """The access of the first of these paths that exists."""
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            return Access.of(os.stat(path))
    return None


@contextmanager
def keeping(path: str, neighbour: str) -> Iterator[None]:
    like = of_first(path, neighbour)
    yield
    if like and os.path.lexists(path):
        like.apply(path)


def inherit(new: str, old: str) -> None:
    """Copy the mode and extended attributes, which hold ACLs, and the owners as far as allowed."""
    status, times = os.stat(old), os.stat(new)
    for owner in (status.st_uid, -1):
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    shutil.copystat(old, new)
    os.utime(new, ns=(times.st_atime_ns, times.st_mtime_ns))


def make_directory(path: str) -> None:
    """Make a directory with the access of its parent."""
    os.mkdir(path)
    Access.of(os.stat(os.path.dirname(path))).apply(path)


def find_read_only(path: str) -> str | None:
    """A file or directory at or under `path` that is not to be changed, or a link to one.

    The mode counts as well as the system's answer, which for root is always yes.
    """
    with suppress(FileNotFoundError):  # a dangling link, or a writer's temporary file
        status = os.stat(path)
        if not status.st_mode & 0o222:
            return path
        if not os.access(path, os.W_OK):
            os.stat(path)
            return path
        if stat.S_ISDIR(status.st_mode) and not os.path.islink(path):
            inner = (find_read_only(f"{path}/{name}") for name in os.listdir(path))
            return next(filter(None, inner), None)
    return None


def shield(work: str, old: str) -> None:
    """Let no one into the directory `work` who may not read `old`, if that exists."""
    with suppress(FileNotFoundError):
        like = Access.of(os.stat(old))
        if not os.path.isdir(old):
            like = like.for_directory()
        inherits_group = os.stat(work).st_mode & stat.S_ISGID
        Access(like.mode & 0o077 | 0o700 | inherits_group, -1, like.group).apply(work)


def hand_on(old: str, new: str) -> None:
    """Give each part of `new` the access of its namesake in `old`, or else of its neighbours there."""
    top = Access.of(os.stat(old))
    _hand_on(old, new, top if os.path.isdir(old) else top.for_directory(), top.for_file())


def adopt(new: str, neighbour: str) -> None:
    """Give the files of `new` the access of a neighbouring file, and its directories its parent's."""
    parent, file = (Access.of(os.stat(path)) for path in (os.path.dirname(neighbour), neighbour))
    _hand_on(f"{neighbour}/no namesakes", new, parent, file)


def _hand_on(old: str, new: str, for_directories: Access, for_files: Access) -> None:
    if not os.path.isdir(new):
        (Access.of(os.stat(old)) if os.path.isfile(old) else for_files).apply(new)
        return
    if os.path.isdir(old):
        for_directories = Access.of(os.stat(old))
        with os.scandir(old) as entries, suppress(FileNotFoundError):
            found = (Access.of(e.stat()) for e in entries if e.is_file() and e.name[0] != ".")
            for_files = min(found, default=for_files)
    for name in os.listdir(new):
        _hand_on(f"{old}/{name}", f"{new}/{name}", for_directories, for_files)
    for_directories.apply(new)
