"""Stores as people really keep them: shared by a group, made of links, or in a container's image."""

import os
import shutil
import stat
import subprocess
from contextlib import contextmanager

import pytest

from fault_injection import in_child

TEAM = 4242 if os.geteuid() == 0 else os.getegid()
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def share(root):
    """Let a group, and nobody else, read and write a tree."""
    for path in [root, *root.rglob("*")]:
        os.chown(path, -1, TEAM)
        path.chmod(0o770 if path.is_dir() else 0o660)


def not_shared(root):
    """Whatever in a tree differs from what `share` left."""
    found = {path: path.stat() for path in [root, *root.rglob("*")]}
    return {
        str(path): (oct(status.st_mode), status.st_gid)
        for path, status in found.items()
        if (stat.S_IMODE(status.st_mode), status.st_gid)
        != (0o770 if path.is_dir() else 0o660, TEAM)
    }


def as_user(uid, function):
    """Call a function as a member of `TEAM`. It must have imported all that it needs before."""

    def call():
        os.setgroups([TEAM])
        os.setgid(uid)
        os.setuid(uid)
        return function()

    return in_child(call)


def move_into_cache(root, cache, mode=0o444, link=os.symlink):
    """Replace each file of a tree by a link into a cache. Return the cache's contents."""
    cache.mkdir()
    for number, path in enumerate([p for p in root.rglob("*") if p.is_file()]):
        if not path.name.startswith(".lock"):
            shutil.move(path, blob := cache / str(number))
            blob.chmod(mode)
            link(blob, path)
    return contents(cache)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@contextmanager
def overlay(lower):
    """Mount a writable overlay on a directory, or skip the test where that is not allowed."""
    upper, work, merged = (lower.with_name(name) for name in ("upper", "work", "merged"))
    for directory in (upper, work, merged):
        directory.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    command = ["mount", "-t", "overlay", "overlay", "-o", options, merged]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("an overlay cannot be mounted here")
    try:
        yield merged
    finally:
        subprocess.run(["umount", "--lazy", merged], check=True)
