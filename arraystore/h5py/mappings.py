"""The mapping methods of groups and attributes."""

from collections.abc import ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import Any


class Keys(KeysView[str]):
    _mapping: "Members"

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._mapping)

    def __repr__(self) -> str:
        return f"<KeysViewHDF5 {list(self)}>"


class Values(ValuesView[Any]):
    _mapping: "Members"

    def __iter__(self) -> Iterator[Any]:
        return map(self._mapping.get, self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.get, reversed(self._mapping))

    def __contains__(self, value: object) -> bool:
        return any(value == each for each in self)

    def __repr__(self) -> str:
        return f"ValuesViewHDF5({self._mapping!r})"


class Items(ItemsView[str, Any]):
    _mapping: "Members"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in self._mapping)

    def __reversed__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._mapping.get(name)) for name in reversed(self._mapping))

    def __contains__(self, item: Any) -> bool:
        name, value = item
        return name in self._mapping and bool(value == self._mapping.get(name))

    def __repr__(self) -> str:
        return f"ItemsViewHDF5({self._mapping!r})"


class Members(MutableMapping[str, Any]):
    """A dangling link has the value None. Unlike h5py's, these loops hold no lock in their bodies."""

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def keys(self) -> Keys:
        return Keys(self)

    def values(self) -> Values:
        return Values(self)

    def items(self) -> Items:
        return Items(self)

    def _ipython_key_completions_(self) -> list[str]:
        return sorted(self)
