"""What the end of a name says about a file. A new format is one line in this table.

What exists already is known by its contents (see `detect`), except for text, which has no signature.
"""

import os
from typing import Literal

from arraystore.errors import warn

# "hdf5-based" formats are HDF5 files with the rules of some application.
Kind = Literal["zarr", "npy", "hdf5", "hdf5-based", "parquet", "csv", "tsv", "txt"]

_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "zarr": (".zarr",),
    "npy": (".npy",),
    "hdf5": (".h5", ".hdf5"),
    "hdf5-based": (".hdf", ".he5", ".h5ad", ".nc", ".nc4", ".nwb", ".mat"),
    "parquet": (".parquet",),
    "csv": (".csv",),
    "tsv": (".tsv",),
    "txt": (".txt",),
}
HDF5: tuple[Kind, ...] = ("hdf5", "hdf5-based")
TEXT: tuple[Kind, ...] = ("csv", "tsv", "txt")
TABLES: tuple[Kind, ...] = ("parquet", *TEXT)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def named_kind(path: str) -> Kind | None:
    """The format that a path is named like, in any case. Text may be compressed as well."""
    name = path.lower()
    stem, last = os.path.splitext(name)
    name, kinds = (stem, TEXT) if last in _COMPRESSED else (name, tuple(_SUFFIXES))
    return next((kind for kind in kinds if name.endswith(_SUFFIXES[kind])), None)


def warn_if_misnamed_store(path: str) -> None:
    """Warn of a store whose name makes other programs take it for a file of another format."""
    if (kind := named_kind(path)) in (*HDF5, *TABLES):
        like = "an HDF5 file; export writes those" if kind in HDF5 else "a table"
        warn(f"{path} will be a Zarr directory, although it is named like {like}")
