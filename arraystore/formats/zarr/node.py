"""What arrays and groups of a Zarr hierarchy have in common."""

import base64
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from arraystore.errors import interpreting
from arraystore.formats import npy
from arraystore.formats.zarr import attributes, documents
from arraystore.formats.zarr.documents import Document
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import GroupNode, Node
from arraystore.storage.location import Location


def _numbers(values: Any, least: int = 0) -> bool:
    return isinstance(values, list) and all(type(n) is int and least <= n < 1 << 63 for n in values)


def _is_filter(step: Any) -> bool:
    number, flags, parameters = step
    largest = 9 if number == 1 else (1 << 32) - 1  # gzip's only parameter is its level
    return _numbers([number, flags]) and _numbers(parameters) and max([0, *parameters]) <= largest


def _fits(inner: list[int], outer: list[int]) -> bool:
    return len(inner) == len(outer) and all(map(int.__le__, inner, outer))


# What an export takes on trust, with the check of each.
_ORIGIN: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("type", "named_type", "name", "comment"), lambda v: type(v) is str),
    "fill": lambda v: type(v) is str and bool(base64.b64decode(v, validate=True)),
    "chunks": lambda v: _numbers(v, 1),
    "type_shape": _numbers,
    "maxshape": lambda v: type(v) is list and _numbers([n for n in v if n is not None]),
    "allocated": lambda v: type(v) is list and all(_numbers(s) and len(s) == 2 for s in v),
    "filters": lambda v: type(v) is list and all(map(_is_filter, v)),
    "padded": lambda v: type(v) is list and len(v) == 2 and all(map(_numbers, v)) and _fits(*v),
    "fill_time": lambda v: v in (0, 1, 2),
}


class StoredNode(Node):
    why_read_only = npy.READ_ONLY
    location: Location

    def __init__(self, document: Document, name: str, top: GroupNode | None) -> None:
        self.document, self.name, self._top = document, name, top
        self.location, self.writable = document.directory, document.store.writable

    @property
    def identity(self) -> Hashable:
        return self.location

    def root(self) -> GroupNode | None:
        return self._top

    def attributes(self) -> Mapping[str, Attribute]:
        return attributes.StoredAttributes(self.document)

    def change_attributes(self, changes: Mapping[str, Attribute | None]) -> None:
        if not self.writable:
            raise self.read_only()
        attributes.change(self.document, changes)

    def origin(self) -> dict[str, Any]:
        with interpreting(self.document.path):
            found = dict(documents.private(self.document.current()).get("hdf5", {}))
            for key, is_valid in _ORIGIN.items():
                if key in found and not is_valid(found[key]):
                    raise ValueError(f"its record of the HDF5 object's {key} is malformed")
        if "user_block" in found:
            found["user_block"] = self.document.blob(found["user_block"])
        return found

    def files(self) -> list[Location] | None:
        return [self.document.path, *(p for p in [self.location / ".zattrs"] if p.exists())]
