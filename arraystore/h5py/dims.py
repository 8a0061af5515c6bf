"""The `dims` of a dataset: labels and dimension scales."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from h5py.h5py_warnings import H5pyDeprecationWarning

from arraystore.conventions import scales
from arraystore.errors import BadIndexError, UsageError
from arraystore.h5py.objects import HLObject


@dataclass(unsafe_hash=True, repr=False)
class DimensionProxy:
    """One axis. It maps the names and numbers of its scales to their datasets."""

    _dataset: HLObject
    _axis: int

    @property
    def label(self) -> str:
        with self._dataset._using() as real:
            return real.dims[self._axis].label  # type: ignore[no-any-return]

    @label.setter
    def label(self, label: str) -> None:
        with self._dataset._changing(scales.LABELS) as real:
            real.dims[self._axis].label = label

    def __len__(self) -> int:
        with self._dataset._using() as real:
            return len(real.dims[self._axis])

    def __getitem__(self, item: int | str) -> Any:
        with self._dataset._using() as real:
            return self._dataset._wrap(real.dims[self._axis][item])

    def items(self) -> list[tuple[str, Any]]:
        with self._dataset._using() as real:
            found = real.dims[self._axis].items()
            return [(name, self._dataset._wrap(scale)) for name, scale in found]

    def keys(self) -> list[str]:
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        return [scale for _, scale in self.items()]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def _change_scale(self, method: str, scale: HLObject) -> None:
        if getattr(scale, "_handle", None) is None or scale.file != self._dataset.file:
            raise UsageError("a dimension scale must be a dataset of the same file")
        scale = scale._at(self._dataset._handle, scale._place)
        with (
            self._dataset._changing(scales.ATTACHED) as real,
            scale._changing("CLASS", scales.USERS) as real_scale,
        ):
            getattr(real.dims[self._axis], method)(real_scale)

    def attach_scale(self, dset: HLObject) -> None:
        self._change_scale("attach_scale", dset)

    def detach_scale(self, dset: HLObject) -> None:
        self._change_scale("detach_scale", dset)

    def __repr__(self) -> str:
        if not self._dataset:
            return "<Dimension of closed HDF5 dataset>"
        return f'<"{self.label}" dimension {self._axis} of HDF5 dataset at {id(self._dataset)}>'


class DimensionManager:
    """The axes of a dataset."""

    def __init__(self, parent: HLObject) -> None:
        self._dataset = parent

    def __len__(self) -> int:
        with self._dataset._using() as real:
            return len(real.dims)

    def __getitem__(self, index: int) -> DimensionProxy:
        if index >= len(self):
            raise BadIndexError("Index out of range")
        return DimensionProxy(self._dataset, index)

    def __iter__(self) -> Iterator[DimensionProxy]:
        return (DimensionProxy(self._dataset, axis) for axis in range(len(self)))

    def create_scale(self, dset: Any, name: str = "") -> None:
        message = "dims.create_scale(ds, name) is deprecated; use ds.make_scale(name)"
        warnings.warn(message, H5pyDeprecationWarning, stacklevel=2)
        dset.make_scale(name)

    def __repr__(self) -> str:
        if not self._dataset:
            return "<Dimensions of closed HDF5 dataset>"
        return f"<Dimensions of HDF5 object at {id(self._dataset)}>"
