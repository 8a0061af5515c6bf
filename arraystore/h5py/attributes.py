"""The `attrs` of an object."""

from collections.abc import Iterator
from typing import Any, Never

import h5py

from arraystore.h5py.mappings import Members
from arraystore.h5py.objects import HLObject, kinds, materialised, no_low_level, together
from arraystore.h5py.sessions.session import WRITE, Name


class AttributeManager(Members):
    """Attributes by name, with h5py's rules for their types."""

    def __init__(self, parent: HLObject) -> None:
        self._parent = parent

    def __getitem__(self, name: Name) -> Any:
        with self._parent._using() as real:
            return real.attrs[name]

    def __setitem__(self, name: Name, value: Any) -> None:
        self.create(name, value)

    def __delitem__(self, name: Name) -> None:
        with self._parent._changing(name) as real:
            del real.attrs[name]

    def create(self, name: Name, data: Any, shape: Any = None, dtype: Any = None) -> None:
        """Set an attribute, with a shape and type of one's own choice."""
        data = materialised(data, dtype)
        with (
            together(self._parent, WRITE, dtype) as (_, kind),
            self._parent._changing(name) as real,
        ):
            real.attrs.create(name, data, shape, kind)

    def modify(self, name: Name, value: Any) -> None:
        """Set an attribute, keeping its shape and type if it exists."""
        value = materialised(value)
        with self._parent._changing(name) as real:
            real.attrs.modify(name, value)

    def get_id(self, name: Name) -> Never:
        raise no_low_level("get_id")

    def __len__(self) -> int:
        with self._parent._using() as real:
            return len(real.attrs)

    def __iter__(self) -> Iterator[str]:
        with self._parent._using() as real:
            return iter(list(real.attrs))

    def __contains__(self, name: object) -> bool:
        with self._parent._using() as real:
            return name in real.attrs

    def __repr__(self) -> str:
        if not self._parent:
            return "<Attributes of closed HDF5 object>"
        return f"<Attributes of HDF5 object at {id(self._parent)}>"


kinds[h5py.AttributeManager] = AttributeManager  # type: ignore[assignment]
