"""What every format provides: arrays, groups, named types and links.

Nodes pickle by reference. A subclass overrides what its format can do; the rest is refused here.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from arraystore.errors import NoSuchMemberError, ReadOnlyError
from arraystore.indexing.selection import Box, Selection
from arraystore.model import elements
from arraystore.model.attributes import Attribute
from arraystore.model.origin import Origin
from arraystore.model.references import Reference
from arraystore.model.shortcuts import ShortCuts
from arraystore.storage.location import Location

DEEPEST_NESTING = 200
MOST_LINKS_IN_A_ROW = 16  # as in libhdf5


class SoftLink(NamedTuple):
    path: str


class ExternalLink(NamedTuple):
    """A link into another HDF5 file that could not be followed."""

    file: str
    path: str


class Node:
    """Something that has a name and attributes."""

    name = "/"  # its path from the root of its file or store
    location: Location | None = None  # its file or directory
    writable = False
    why_read_only = "it is not stored in a form that can be changed"

    @property
    def label(self) -> str:
        """How messages name it."""
        return self.location or "an array in memory"

    @property
    def identity(self) -> Hashable:
        """Equal for two nodes exactly when they are the same object, as hard links are."""
        return id(self)

    def attributes(self) -> Mapping[str, Attribute]:
        return {}

    def change_attributes(self, changes: Mapping[str, Attribute | None]) -> None:
        """Set attributes, and delete those given as None."""
        raise self.read_only()

    def origin(self) -> Origin:
        """What an export needs in order to restore the HDF5 object, as JSON."""
        return {}

    def root(self) -> "GroupNode | None":
        """The group from which its references and absolute links count."""
        return None

    def files(self) -> list[Location] | None:
        """Every file that its own contents depend on, or None if they are not all in files."""
        return None

    def recipe(self) -> object:
        """What tells it from other nodes that depend on the same files, in a form with a full repr."""
        return self.name

    def problem(self) -> str | None:
        """Why it cannot be read, found without reading its data."""
        return None

    def referent(self, reference: Reference) -> "Node | None":
        """What a reference that was read from this node points to, if that exists."""
        root = self.root()
        return root.lookup(root.current_path(reference.path)) if root and reference else None

    def read_only(self) -> ReadOnlyError:
        return ReadOnlyError(f"cannot change {self.label}: {self.why_read_only}")


Entry = Node | SoftLink | ExternalLink


class TypeNode(Node):
    """A named HDF5 type."""

    dtype: np.dtype


class ArrayNode(Node, ShortCuts):
    """An array that can be read. A format must offer `shape`, `dtype` and `read`.

    It may also override the quicker ways of reading in `shortcuts`, and what it tells planners in
    `hints`. Writing, growing and mapping are the protocols in `capabilities`.
    """

    dtype: np.dtype
    null = False  # HDF5's null dataspace, which `shape` shows as (0,)
    given_fill: np.ndarray | None = None  # for nodes that have no fill value of their own
    local = False  # whether only this process can read it

    @property
    def fill(self) -> np.ndarray:
        """What elements that were never written read as, as a 0-d array."""
        return elements.default(self.dtype) if self.given_fill is None else self.given_fill

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, selection: Selection) -> np.ndarray:
        """The selected block, as a new contiguous array."""
        raise NotImplementedError

    def dimension_names(self) -> list[str | None] | None:
        return None

    def narrowed(self, box: Box) -> tuple["ArrayNode", Box]:
        """The smallest node that serves `box`, to send to another process, and the box within it."""
        return self, box

    def check(self) -> None:
        """Raise for damage that reading every element would not show."""


class GroupNode(Node):
    """A group. `names` and `entry` are all that a format must offer."""

    def names(self) -> list[str]:
        raise NotImplementedError

    def entry(self, name: str) -> Entry | None:
        """What `name` stands for in this group, or None."""
        raise NotImplementedError

    def link_files(self, link: ExternalLink) -> list[Location]:
        """The files whose appearing or changing could make a dangling link resolve."""
        return []

    def current_path(self, path: str) -> str:
        """Where the object that a reference names is now."""
        return path

    def find(self, path: str, budget: Iterator[int] | None = None) -> Node:
        """Follow a path, through any soft links on the way."""
        budget = iter(range(MOST_LINKS_IN_A_ROW)) if budget is None else budget
        node: Node = (self.root() or self) if path.startswith("/") else self
        for name in split_path(path):
            found = node.entry(name) if isinstance(node, GroupNode) else None
            if isinstance(found, SoftLink) and isinstance(node, GroupNode):
                if next(budget, None) is None:
                    raise NoSuchMemberError(f"{path!r} in {self.label} is a loop of soft links")
                found = node.find(found.path, budget)
            if isinstance(found, ExternalLink):
                raise NoSuchMemberError(
                    f"{name!r} in {node.label} links to {found.path!r} in {found.file}, "
                    "which was not found"
                )
            if not isinstance(found, Node):
                raise NoSuchMemberError(f"{node.label} has no member {name!r}")
            node = found
        return node

    def lookup(self, path: str) -> Node | None:
        """As `find`, but None where the path leads nowhere."""
        try:
            return self.find(path)
        except NoSuchMemberError:
            return None

    def add(self, name: str, array: Any = None) -> Node:
        """Create a group, or an array from its `Blueprint`."""
        raise self.read_only()

    def remove(self, name: str) -> None:
        raise self.read_only()


def files_of(nodes: Iterable[Node]) -> list[Location] | None:
    """Every file that some nodes depend on, or None if one of them is not all in files."""
    found = [node.files() for node in nodes]
    return None if None in found else [path for paths in found for path in paths or ()]


def split_path(path: str) -> list[str]:
    """The names in a path. As in HDF5, "." is the group itself and ".." is an ordinary name."""
    return [name for name in path.split("/") if name not in ("", ".")]


def join_path(group: str, name: str) -> str:
    return f"{group.rstrip('/')}/{name}"
