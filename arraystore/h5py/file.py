"""Files, which may be HDF5 files or stores."""

import os
import warnings
from typing import Any, Never, Self

import h5py

from arraystore.h5py import handles
from arraystore.h5py.group import Group
from arraystore.h5py.handles import Handle
from arraystore.h5py.objects import NotOfferedError, kinds, no_low_level, no_mpi
from arraystore.h5py.sessions.session import READ, Options, Unnamed
from arraystore.storage.backends import StorageOptions, takes_storage_options

# h5py's parameters after `driver`, in their order.
_PARAMETERS = """libver userblock_size swmr rdcc_nslots rdcc_nbytes rdcc_w0 track_order fs_strategy
fs_persist fs_threshold fs_page_size page_buf_size min_meta_keep min_raw_keep locking
alignment_threshold alignment_interval meta_block_size""".split()  # noqa: SIM905
_KEYWORDS = {*_PARAMETERS, "track_times", "fileobj", "comm"}


def no_drivers(what: str) -> NotOfferedError:
    return NotOfferedError(
        f"{what} is not offered: arraystore.h5py has no drivers, since other processes must reach "
        "a file by its path. For a file in memory use File.in_memory, and for one in a bucket give "
        "its URL and storage_options; otherwise use h5py itself"
    )


def _unnamed(file: h5py.File) -> Handle:
    return Handle(Unnamed(file), file.filename, file.mode, "")


def _open(name: Any, mode: str, driver: str | None, options: Options) -> Handle:
    if isinstance(name, h5py._objects.ObjectID):
        raise no_low_level("making a File from an identifier")
    if driver == "mpio" or "comm" in options:
        raise no_mpi("the driver 'mpio'")
    if hasattr(name, "read") and hasattr(name, "seek"):
        return _unnamed(h5py.File(name, mode, driver, **options))
    if driver not in (None, "sec2"):
        raise no_drivers(f"the driver {driver!r}")
    if mode != "r" and options.pop("swmr", False):
        warnings.warn("swmr=True only affects read ('r') mode", stacklevel=3)
    return handles.open_path(name if isinstance(name, str) else os.fsdecode(name), mode, options)


class File(Group):
    """An HDF5 file, or a store if `name` is a directory or a new name that ends in `.zarr`.

    The arguments are h5py's. Changes to an HDF5 file go into it at `flush` and `close`, each time in
    one step. Changes to a store go into it at once. A URL can be read, with `storage_options`,
    `cache` and `cache_size` as for `arraystore.open`.
    """

    @takes_storage_options
    def __init__(
        self,
        name: Any,
        mode: str = "r",
        driver: str | None = None,
        *more: Any,
        storage_options: StorageOptions = None,
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        **options: Any,
    ) -> None:
        if len(more) > len(_PARAMETERS) or not options.keys().isdisjoint(_PARAMETERS[: len(more)]):
            raise TypeError("File was given too many arguments, or one of them twice")
        if unknown := driver is None and options.keys() - _KEYWORDS:
            raise TypeError(f"{min(unknown)!r} is an invalid keyword argument for File")
        options.update(zip(_PARAMETERS, more, strict=False))
        vars(self).update(vars(self._root_of(_open(name, mode, driver, options))))

    @classmethod
    def in_memory(cls, file_image: bytes | None = None, **kwargs: Any) -> Self:
        """A file in this process's memory. Its objects cannot go to other processes."""
        return cls._root_of(_unnamed(h5py.File.in_memory(file_image, **kwargs)))  # type: ignore[no-any-return]

    def _of_file(self, name: str) -> Any:
        with self._handle.using(READ):
            return getattr(self._handle.session.file, name)

    @property
    def id(self) -> Any:
        """The identifier of the file itself, as in h5py, and not that of its root group."""
        return h5py.h5i.get_file_id(super().id)

    @property
    def filename(self) -> str:
        self._handle.check_open()
        return self._handle.filename

    @property
    def mode(self) -> str:
        """Either "r" or "r+"."""
        self._handle.check_open()
        return self._handle.mode

    @property
    def driver(self) -> str:
        return self._of_file("driver") if isinstance(self._handle.session, Unnamed) else "sec2"

    @property
    def libver(self) -> tuple[str, str]:
        return self._of_file("libver")  # type: ignore[no-any-return]

    @property
    def userblock_size(self) -> int:
        return int(self._of_file("userblock_size"))

    @property
    def meta_block_size(self) -> int:
        return int(self._of_file("meta_block_size"))

    @property
    def swmr_mode(self) -> bool:
        return bool(self._of_file("swmr_mode"))

    @swmr_mode.setter
    def swmr_mode(self, value: bool) -> None:
        if self.mode == "r" or not value:  # which h5py refuses
            with self._handle.using(READ):
                self._handle.session.file.swmr_mode = value
        raise NotOfferedError(
            "writing in SWMR mode is not offered, since it changes a file in place. Other processes "
            "can read the file without it, and see each flush once they call refresh on a dataset"
        )

    @property
    def atomic(self) -> Never:
        raise no_mpi("atomic")

    @atomic.setter
    def atomic(self, value: bool) -> None:
        raise no_mpi("atomic")

    def flush(self) -> None:
        """Put the pending changes of all processes into the file, and sync it."""
        self._handle.flush()

    def close(self) -> None:
        """Flush, and close every object that was reached from this file."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not self:
            return "<Closed HDF5 file>"
        return f'<HDF5 file "{os.path.basename(self.filename)}" (mode {self.mode})>'


kinds[h5py.File] = File
