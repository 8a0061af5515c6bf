"""The table of formats: what the end of a name says about a file, and which module opens it.

A new format is one line here. What exists already is known by its contents (see `detect`), except
for text, which has no signature.
"""

import os
from typing import NamedTuple

from arraystore.errors import warn


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    opener: str | None = None  # a module with the functions of `opener.Opener`


FORMATS = {
    "zarr": Format((".zarr",), "arraystore.formats.zarr.opening"),
    "npy": Format((".npy",), "arraystore.formats.npy"),
    "hdf5": Format((".h5", ".hdf5"), "arraystore.formats.hdf5.opening"),
    # These are HDF5 files with the rules of some application.
    "hdf5-based": Format((".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".nwb", ".mat")),
    "parquet": Format((".parquet",), "arraystore.formats.tables.finding"),
    "csv": Format((".csv",)),
    "tsv": Format((".tsv",)),
    "txt": Format((".txt",)),
}
HDF5, TEXT = ("hdf5", "hdf5-based"), ("csv", "tsv", "txt")
TABLES = ("parquet", *TEXT)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def named_kind(path: str) -> str | None:
    """The format that a path is named like, in any case. Text may be compressed as well."""
    name = path.lower()
    stem, last = os.path.splitext(name)
    name, kinds = (stem, TEXT) if last in _COMPRESSED else (name, tuple(FORMATS))
    return next((kind for kind in kinds if name.endswith(FORMATS[kind].suffixes)), None)


def warn_if_misnamed_store(path: str) -> None:
    """Warn of a store whose name makes other programs take it for a file of another format."""
    if (kind := named_kind(path)) in (*HDF5, *TABLES):
        like = "an HDF5 file; export writes those" if kind in HDF5 else "a table"
        warn(f"{path} will be a Zarr directory, although it is named like {like}")
