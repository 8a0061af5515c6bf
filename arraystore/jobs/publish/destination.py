"""A job's destination: what may be replaced, and publishing under the final name.

Output is synced before it is renamed, so after a crash the destination is absent, the old version,
or complete. Where two paths cannot be exchanged in one step the old version is moved into the
work directory first, and if the job dies right then, the next job puts it back. Where it cannot
even be moved it is removed, and the next job puts the new version in its place.
"""

import errno
import os
import shutil
from collections.abc import Iterable

from arraystore.errors import (
    ArrayStoreError,
    ExistsError,
    NoSuchFileError,
    ReadOnlyError,
    StorageError,
    UsageError,
    naming,
)
from arraystore.formats import detect
from arraystore.formats.hdf5.sharing import refuse_if_open_for_writing
from arraystore.formats.zarr import consolidated, documents
from arraystore.storage import access, files, system
from arraystore.storage.staging import Staging, clear, set_aside
from arraystore.units import show_size


def check_place(dest: str) -> None:
    """Refuse a place that cannot be. Put back an old version that a killed job had set aside."""
    parent = os.path.dirname(dest)
    if not os.path.isdir(parent):
        raise NoSuchFileError(f"cannot write {dest}: the directory {parent} does not exist")
    if set_aside(dest):
        clear(dest)


def check_apart(dest: str, locations: Iterable[str | None]) -> None:
    """Refuse a destination that is inside a source, or whose replacement would remove one."""
    for location in filter(None, locations):
        if files.is_within(dest, location) or files.is_within(location, dest):
            relation = (
                "is" if dest == location else "is inside" if len(dest) > len(location) else "holds"
            )
            raise UsageError(
                f"the destination {dest} {relation} the source {location}; choose another"
            )


def check_replaceable(dest: str, overwrite: bool, note: str = "") -> None:
    """Refuse what may not be replaced. Jobs ask before they start, and again when they publish."""
    if not os.path.lexists(dest):
        return
    if not overwrite:
        raise ExistsError(
            f"{dest} exists already{note}; to replace it, pass overwrite=True (--overwrite)"
        )
    with naming(dest):
        _check_kind(dest)
        protected = access.find_read_only(dest)
    if protected:
        raise ReadOnlyError(
            errno.EROFS if os.statvfs(dest).f_flag & os.ST_RDONLY else errno.EACCES,
            f"overwrite will not replace {dest}, since this is read-only; write elsewhere, or make "
            "it writable first (in DVC or git-annex, unprotect or unlock it)",
            protected,
        )
    # On an overlay any file may seem to be on another device than its directory.
    if os.path.isdir(dest) and os.path.ismount(dest):
        raise UsageError(f"{dest} is a mount point, which cannot be replaced; write inside it")


def _check_kind(dest: str) -> None:
    kind = detect.kind_of(dest) if os.path.isdir(dest) or os.path.isfile(dest) else "other"
    if kind == "hdf5" or (kind is None and os.path.isfile(dest)):  # its header may be unwritten
        refuse_if_open_for_writing(dest)
    empty = kind is None and not (os.listdir if os.path.isdir(dest) else os.path.getsize)(dest)
    if not empty and kind not in ("zarr", "npy", "hdf5"):
        raise ExistsError(
            f"{dest} is not a store, HDF5 or .npy file, so overwrite will not replace it"
        )


def check_room(dest: str, needed: int) -> None:
    """Refuse early what cannot fit. This only saves time: a write that finds no room fails too."""
    try:
        usage = shutil.disk_usage(os.path.dirname(dest))
    except OSError:
        return
    free = usage.free
    if needed > free and (free or usage.total):  # many FUSE file systems report a size of zero
        raise StorageError(
            errno.ENOSPC,
            f"too little disk space: {show_size(needed)} is needed and {show_size(free)} is free",
            dest,
        )


def made_from(dest: str) -> str | None:
    """The fingerprint of the conversion that made `dest`, if one did.

    It says where the data came from, not that it is unchanged: results may be written back.
    """
    try:
        kind = detect.kind_of(dest)
        if kind == "zarr":
            document = documents.Document(documents.Store(dest), dest)
            return documents.private(document.current()).get("source")
    except ArrayStoreError:
        return None
    return system.file_mark(dest) if kind == "npy" else None


def publish(staging: Staging, built: str, overwrite: bool) -> None:
    """Give finished, synced output its final name."""
    dest = staging.dest
    with naming(dest):
        check_replaceable(dest, overwrite)
        with consolidated.changing(os.path.dirname(dest)):  # it may be a member of a group
            if os.path.lexists(dest) and overwrite:
                access.hand_on(dest, built)
                consolidated.forget_v2(dest)
                staging.replace(built)
            else:
                if neighbour := documents.metadata_file(os.path.dirname(dest)):
                    access.adopt(built, neighbour)
                system.rename_new(built, dest)
            files.sync_paths([os.path.dirname(dest)])
