"""Tell what a path holds by its contents, and open it."""

import os
import stat

from arraystore.errors import (
    DamagedError,
    NoSuchFileError,
    ReadOnlyError,
    StaleError,
    UnknownFormatError,
    UsageError,
    WrongTypeError,
)
from arraystore.formats import npy
from arraystore.formats.zarr import documents, group
from arraystore.model.nodes import Node
from arraystore.storage import paths
from arraystore.storage.files import File
from arraystore.storage.staging import STAGING_SUFFIX

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def path_of(given: object) -> str:
    """A user's path, made absolute and free of links, so that it means the same in any process."""
    if not isinstance(given, str | bytes | os.PathLike):
        raise WrongTypeError(f"expected a path, not {type(given).__name__}")
    text = os.fsdecode(given)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} cannot be a path")
    if "://" in text and not os.path.exists(text):
        raise UsageError(f"{text} is a URL, and arraystore reads and writes local paths only")
    return os.path.realpath(os.path.expanduser(text))


def kind_of(path: str) -> str | None:
    """One of "zarr", "npy", "hdf5" and "parquet", or None."""
    if os.path.isdir(path):
        return "zarr" if documents.metadata_file(path) else None
    if not paths.exists(path):
        raise NoSuchFileError(f"no such file or directory: {path}")
    file = File(path)
    size = file.status.st_size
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
    return open_path(path_of(given), os.path.expanduser(os.fsdecode(given)), **options)


def open_path(
    path: str,
    named: str | None = None,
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


def _version(path: str) -> tuple[int, int] | None:
    """What differs once another file or directory has the name, even with a reused inode number."""
    try:
        status = os.lstat(path)
    except OSError:  # opening it will say why
        return None
    return status.st_ino, status.st_ctime_ns if stat.S_ISDIR(status.st_mode) else 0


def _open(store: documents.Store, named: str) -> Node:
    path, writable, use_map, _, follow_external = store
    kind = kind_of(path)
    if kind == "zarr":
        return group.open_directory(store)
    if kind == "npy":
        return npy.open_npy(path, writable=writable, use_map=use_map)
    if kind == "parquet":
        raise UsageError(f"{path} is a Parquet file, which cannot be opened in place; convert it")
    if kind is None and os.path.isdir(path):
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
