"""A job's destination: what may be replaced, and publishing under the final name.

Output is synced before it is renamed, so after a crash the destination is absent, the old version,
or complete. Where two paths cannot be exchanged in one step the old version is moved into the
work directory first, and if the job dies right then, the next job puts it back.
"""

import errno
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from arraystore.errors import (
    ArrayStoreError,
    ExistsError,
    NoSuchFileError,
    StorageError,
    UsageError,
    naming,
)
from arraystore.formats import detect
from arraystore.formats.zarr import documents
from arraystore.storage import files, system
from arraystore.storage.staging import Staging, clear, set_aside
from arraystore.units import show_size

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".nwb", ".mat")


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
    if not os.path.lexists(dest):
        return
    if not overwrite:
        raise ExistsError(
            f"{dest} exists already{note}; to replace it, pass overwrite=True (--overwrite)"
        )
    empty = (
        not os.listdir(dest)
        if os.path.isdir(dest)
        else os.path.isfile(dest) and not os.path.getsize(dest)
    )
    if not empty and detect.kind_of(dest) not in ("zarr", "npy", "hdf5"):
        raise ExistsError(
            f"{dest} is not a store, HDF5 or .npy file, so overwrite will not replace it"
        )


def check_room(dest: str, needed: int) -> None:
    free = shutil.disk_usage(os.path.dirname(dest)).free
    if needed > free:
        raise StorageError(
            errno.ENOSPC,
            f"too little disk space: {show_size(needed)} is needed and {show_size(free)} is free",
            dest,
        )


def made_from(dest: str) -> str | None:
    """The fingerprint of the conversion that made `dest`, if one did."""
    try:
        kind = detect.kind_of(dest)
        if kind == "zarr":
            return documents.private(documents.Document(documents.Store(dest), dest).current()).get(
                "source"
            )
    except ArrayStoreError:
        return None
    return system.file_mark(dest) if kind == "npy" else None


def publish(staging: Staging, built: str, overwrite: bool) -> None:
    """Give finished, synced output its final name."""
    dest = staging.dest
    with naming(dest):
        check_replaceable(dest, overwrite)
        # Renamed first, so that no later job can take an old version for output to resume.
        ready = f"{staging.work}/ready-{os.urandom(4).hex()}"
        if os.path.lexists(dest):
            os.rename(built, ready)
            files.sync_paths([staging.work])
            _replace(ready, dest, f"{staging.work}/old")
        else:
            system.rename_new(built, dest)
        files.sync_paths([os.path.dirname(dest)])


def _replace(built: str, dest: str, aside: str) -> None:
    if os.path.isfile(built) and os.path.isfile(dest):
        os.rename(built, dest)
    elif not system.exchange(built, dest):
        with suppress(FileNotFoundError):  # from an earlier run of this job
            os.rename(aside, f"{built}-replaced")
        try:
            os.rename(dest, aside)
            system.rename_new(built, dest)
        finally:
            if not os.path.lexists(dest):
                os.rename(aside, dest)
