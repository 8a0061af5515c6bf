"""Tell what a path holds by its contents, and open it."""

import os

from arraystore.errors import (
    DamagedError,
    NoSuchFileError,
    ReadOnlyError,
    StaleError,
    UnknownFormatError,
    UsageError,
)
from arraystore.formats import npy
from arraystore.formats.zarr import documents, group
from arraystore.model.nodes import Node
from arraystore.storage.backends import locate, spelled
from arraystore.storage.location import STAGING_SUFFIX, Location

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def kind_of(path: Location) -> str | None:
    """One of "zarr", "npy", "hdf5" and "parquet", or None."""
    if path.is_dir():
        return "zarr" if documents.metadata_file(path) else None
    if not path.exists():
        raise NoSuchFileError(f"no such file or directory: {path}")
    file = path.open()
    size = file.size
    start = file.read(0, min(8, size))
    if start.startswith(npy.MAGIC):
        return "npy"
    offset = 0
    while offset + 8 <= size:  # a user block may come first: 512 bytes, doubled any number of times
        if file.read(offset, 8) == _HDF5_SIGNATURE:
            return "hdf5"
        offset = max(512, 2 * offset)
    return "parquet" if start.startswith(b"PAR1") else None


def open_given(given: str | os.PathLike[str], **options: bool) -> Node:
    """Open a user's path. If that is a link, the files that an HDF5 file names lie beside it."""
    return open_path(locate(given), spelled(given), **options)


def open_path(
    path: Location,
    named: Location | None = None,
    *,
    writable: bool = False,
    use_map: bool = True,
    fill_missing: bool = False,
    follow_external: bool = False,
    staged: bool = False,
) -> Node:
    if not staged and f"{STAGING_SUFFIX}/" in f"{path}/":
        raise DamagedError(f"{path} belongs to a job that has not finished; run that job again")
    before = _version(path)
    try:
        return _open(
            documents.Store(path, writable, use_map, fill_missing, follow_external), named or path
        )
    except (DamagedError, UnknownFormatError):
        if before is None or _version(path) != before:
            raise StaleError(
                f"{path} was replaced while it was being opened; open it again"
            ) from None
        raise


def _version(path: Location) -> tuple[int | str, int] | None:
    """What differs once another file or directory has the name, even with a reused inode number."""
    try:
        status = path.status()
    except OSError:  # opening it will say why
        return None
    if status is None:
        return None
    return status.identity, status.status_changed if path.is_dir() else 0


def _open(store: documents.Store, named: Location) -> Node:
    path, writable, use_map, _, follow_external = store
    kind = kind_of(path)
    if kind == "zarr":
        return group.open_directory(store)
    if kind == "npy":
        return npy.open_npy(path, writable=writable, use_map=use_map)
    if kind == "parquet":
        raise UsageError(f"{path} is a Parquet file, which cannot be opened in place; convert it")
    if kind is None and path.is_dir():
        raise DamagedError(f"{path} is not HDF5, .npy or Zarr: it is a directory without zarr.json")
    if kind is None:
        raise UnknownFormatError(
            f"{path} is not a supported format: it is not HDF5, .npy or Zarr. convert also takes "
            "Parquet, files named .csv, .tsv or .txt, and an iterator of batches from any reader"
        )
    if writable:
        raise ReadOnlyError(
            f"{path} is HDF5, which is only read in place; convert it to a store first"
        )
    from arraystore.formats.hdf5.group import open_file

    return open_file(named, follow_external, use_map)
