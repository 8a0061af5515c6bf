"""Gather what the parts have at each path, one part at a time, keeping little of each."""

import json
from collections.abc import Iterator

import numpy as np

from arraystore.conventions import netcdf
from arraystore.model import dtypes, elements, parts
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, GroupNode, SoftLink, join_path
from arraystore.model.sizes import blocks_of
from arraystore.sources.anndata.joining import is_encoded
from arraystore.sources.joining.axes import Axes, dimensions
from arraystore.sources.joining.report import PerPart
from arraystore.sources.objects import Member
from arraystore.sources.tree import TreeObject, member_kind
from arraystore.storage.location import Location

ABSENT = "absent"


class Column:
    """What every part has at one path. The first part's object stands for the others."""

    def __init__(self, path: str, first: Member | None, axes: Axes) -> None:
        self.path, self.first = path, _as_link(first, path)
        self.kinds = PerPart(member_kind(self.first, path))
        self.attributes: dict[str, PerPart[str]] = {}  # as JSON text, or ABSENT
        self.members: dict[str, Column] = {}
        self.array: ArrayColumn | None = None
        self.encoded: list[TreeObject] | None = None  # every part's, if AnnData's rules join them
        if not isinstance(item := self.first, TreeObject):
            return
        self.attributes = {
            name: PerPart(_text(attribute))
            for name, attribute in item.attributes.items()
            if name not in parts.RECORD
        }
        if isinstance(item.node, ArrayNode):
            self.array = ArrayColumn(item, axes[path])
        elif isinstance(item.node, GroupNode) and is_encoded(item.node):
            self.encoded = []
        self.members = {n: Column(join_path(path, n), m, axes) for n, m in item.members.items()}

    @property
    def item(self) -> TreeObject:
        assert isinstance(self.first, TreeObject)
        return self.first

    def add(self, number: int, member: Member | None) -> None:
        member = _as_link(member, self.path)
        self.kinds.add(number, member_kind(member, self.path))
        if number in self.kinds.others or not isinstance(member, TreeObject):
            return
        if self.encoded is not None:
            self.encoded.append(member)
            return
        if member.attributes or self.attributes:
            self._add_attributes(number, member.attributes)
        if self.array is not None:
            self.array.add(number, member)
            return
        for name in member.members:
            if name not in self.members:
                self.members[name] = Column(join_path(self.path, name), None, {})
        for name, column in self.members.items():
            column.add(number, member.members.get(name))

    def _add_attributes(self, number: int, found: dict[str, Attribute]) -> None:
        for name in found:
            if name not in self.attributes and name not in parts.RECORD:
                self.attributes[name] = PerPart(ABSENT)
        first = self.item.attributes
        for name, values in self.attributes.items():
            if (attribute := found.get(name)) is not first.get(name):
                values.add(number, _text(attribute))

    def value(self, name: str, number: int) -> object:
        """An attribute of one part as JSON, or None if the part lacks it."""
        text = self.attributes[name][number] if name in self.attributes else ABSENT
        return None if text == ABSENT else json.loads(text)

    def walk(self) -> Iterator["Column"]:
        """This column and those beneath it, as far as the parts have the same kind of object."""
        yield self
        if not self.kinds.others and self.encoded is None:
            for column in self.members.values():
                yield from column.walk()


class ArrayColumn:
    """The arrays at one path. Those that lack the joined dimension are compared, and not kept."""

    def __init__(self, first: TreeObject, axis: int | None) -> None:
        self.first, self.axis, self.dimensions = first.array, axis, dimensions(first)
        self.is_bare = netcdf.is_bare_dimension(first.attributes)
        self.nodes: list[ArrayNode] = []
        self.inner: dict[int, dict[str, Attribute]] = {}  # the records of parts that have parts
        self.shapes = PerPart(self._shape(self.first.shape))
        self.types = PerPart(_comparable(self.first.dtype))
        self.names = PerPart(str(self.dimensions))
        self._spelled: dict[tuple[int, ...], str] = {}
        self.unequal: list[int] = []  # the parts whose values are not the first part's
        self.files: dict[Location, None] | None = {}

    @property
    def dimension(self) -> str | None:
        """The name of the joined axis."""
        return self.dimensions[self.axis] if self.dimensions and self.axis is not None else None

    def _shape(self, shape: tuple[int, ...]) -> str:
        shown = ["n" if axis == self.axis else str(n) for axis, n in enumerate(shape or (1,))]
        return f"({', '.join(shown)})" if shape or self.axis is not None else "()"

    def add(self, number: int, item: TreeObject) -> None:
        node = item.array
        if (shape := node.shape) not in self._spelled:
            self._spelled[shape] = self._shape(shape)
        self.shapes.add(number, self._spelled[shape])
        if node.dtype is not self.first.dtype:
            self.types.add(number, _comparable(node.dtype))
        if any(self.dimensions):
            pairs = zip(dimensions(item), self.dimensions, strict=False)
            self.names.add(number, str([first and (own or first) for own, first in pairs]))
        if parts.NAMES in item.attributes:
            self.inner[number] = {n: a for n, a in item.attributes.items() if n in parts.RECORD}
        if self.axis is not None:
            self.nodes.append(node)
            return
        if self.files is not None and (files := node.files()) is not None:
            self.files.update(dict.fromkeys(files))
        else:
            self.files = None
        alike = number not in self.shapes.others and number not in self.types.others
        if number and alike and not self.is_bare and not are_equal(self.first, node):
            self.unequal.append(number)


def are_equal(first: ArrayNode, other: ArrayNode) -> bool:
    dtype = max(first.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    for box in blocks_of(first):
        a, b = (node.read_box(box).astype(dtype, copy=False) for node in (first, other))
        if dtype.kind in "fc":
            if not np.array_equal(a, b, equal_nan=True):
                return False
        elif elements.to_bytes(a, dtype) != elements.to_bytes(b, dtype):
            return False
    return True


def _as_link(member: Member | None, path: str) -> Member | None:
    """An object's further names become soft links, so that it is joined once."""
    return (
        SoftLink(member.path) if isinstance(member, TreeObject) and member.path != path else member
    )


def _text(attribute: Attribute | None) -> str:
    return ABSENT if attribute is None else json.dumps(attribute.plain())


def _comparable(dtype: np.dtype) -> str:
    """A type's name, without the byte order and string width that joining can even out."""
    if dtype.kind in "SU":
        return f"{dtype.kind} (fixed-length strings)"
    labels = dtype.metadata.get("enum") if dtype.metadata else None
    name = dtypes.show(dtype if dtype.hasobject else dtype.newbyteorder("="))
    return f"{name} {dict(sorted(labels.items()))}" if labels else name
