"""h5py's high-level interface, over HDF5 files and stores: `import arraystore.h5py as h5py`.

Its objects pickle and survive a fork, and any process that has one may write to it. Changes reach an
HDF5 file in one step, at `flush` or `close`. Names that involve no open file, such as `string_dtype`,
are h5py's own.
"""

from types import ModuleType
from typing import Any, Never

import h5py as _h5py
from h5py import (
    UNLIMITED,
    Empty,
    ExternalLink,
    HardLink,
    MultiBlockSlice,
    Reference,
    RegionReference,
    SoftLink,
    VirtualLayout,
)

from arraystore.errors import UnsupportedError
from arraystore.h5py.attributes import AttributeManager
from arraystore.h5py.dataset import Dataset
from arraystore.h5py.file import File, no_drivers
from arraystore.h5py.group import Group
from arraystore.h5py.handles import is_hdf5
from arraystore.h5py.objects import Datatype, HLObject

__all__ = [
    "UNLIMITED",
    "AttributeManager",
    "Dataset",
    "Datatype",
    "Empty",
    "ExternalLink",
    "File",
    "Group",
    "HLObject",
    "HardLink",
    "MultiBlockSlice",
    "Reference",
    "RegionReference",
    "SoftLink",
    "VirtualLayout",
    "VirtualSource",
    "is_hdf5",
    "register_driver",
    "registered_drivers",
    "unregister_driver",
]
# `from arraystore.h5py import *` brings the helpers for types too, as it does from h5py.
__all__ += [name for name in dir(_h5py) if name.endswith("_dtype") or name == "get_config"]


class VirtualSource(_h5py.VirtualSource):  # type: ignore[misc]
    """A dataset, or part of one, that a virtual dataset maps. It must lie in an HDF5 file."""

    def __init__(self, path_or_dataset: Any, *more: Any, **named: Any) -> None:
        if not isinstance(dataset := path_or_dataset, Dataset):
            super().__init__(path_or_dataset, *more, **named)
            return
        if any(value is not None for value in (*more, *named.values())):
            raise TypeError("If a Dataset is passed, then no other arguments may be")
        if dataset._handle.session.is_store:
            raise UnsupportedError("libhdf5 cannot map an array of a store; use arraystore.concat")
        super().__init__(
            dataset.file.filename, dataset.name, dataset.shape, dataset.dtype, dataset.maxshape
        )


def register_driver(name: str, set_fapl: object) -> Never:
    raise no_drivers("register_driver")


def unregister_driver(name: str) -> Never:
    raise no_drivers("unregister_driver")


def registered_drivers() -> frozenset[str]:
    return frozenset({"sec2", "fileobj"})


def _with_our_classes(module: ModuleType) -> ModuleType:
    copy = ModuleType(module.__name__)
    for name, value in vars(module).items():
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{module.__name__}."):
            value = _with_our_classes(value)
        elif name in __all__:
            value = globals().get(name, value)
        setattr(copy, name, value)
    return copy


# Many scripts ask `isinstance(member, h5py._hl.dataset.Dataset)`, which must not be quietly false.
_hl = _with_our_classes(_h5py._hl)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(f"module 'arraystore.h5py' has no attribute {name!r}")
    return getattr(_h5py, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_h5py)})
