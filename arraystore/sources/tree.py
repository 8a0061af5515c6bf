"""Survey a source: every object that a job will copy, where it goes, and what cannot be read."""

import base64
import copy
import errno
import glob
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arraystore.conventions import scales
from arraystore.errors import ArrayStoreError, UnsupportedError, listing, warn
from arraystore.indexing import blocks
from arraystore.model import dtypes, elements, sizes
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import (
    DEEPEST_NESTING,
    ArrayNode,
    ExternalLink,
    GroupNode,
    Node,
    SoftLink,
    join_path,
)
from arraystore.model.references import UNNAMED, Reference, is_unnamed, readable
from arraystore.sources.filters import PathFilter, has_member
from arraystore.storage.location import Location

# Given a node and the path by which it refers to an object that is not copied, this gives the path
# of that object in the destination, or "".
Outside = Callable[[Node, str], str]


@dataclass(eq=False)
class TreeObject:
    """An object of the source. One with several hard links is a member of several groups."""

    node: Node
    path: str
    attributes: dict[str, Attribute]
    origin: dict[str, Any]
    members: dict[str, "TreeObject | SoftLink | ExternalLink"] = field(default_factory=dict)
    dimensions: list[str | None] | None = None  # Names for its axes in place of the node's own.

    @property
    def array(self) -> ArrayNode:
        assert isinstance(self.node, ArrayNode)
        return self.node

    def dimension_names(self) -> list[str | None] | None:
        return self.array.dimension_names() if self.dimensions is None else self.dimensions

    def owns(self, name: str) -> bool:
        """Whether a member is an object at its own path, and not a link to one elsewhere."""
        member = self.members[name]
        return isinstance(member, TreeObject) and member.path == join_path(self.path, name)


def member_kind(member: TreeObject | SoftLink | ExternalLink | None, path: str) -> str:
    """In words, what a group has at `path`."""
    if member is None:
        return "absent"
    if not isinstance(member, TreeObject):
        where = "" if isinstance(member, SoftLink) else f" in {member.file}"
        return f"a link to {member.path}{where}"
    if member.path != path:
        return f"a hard link to {member.path}"
    if isinstance(member.node, ArrayNode):
        return "a null dataset" if member.node.null else "an array"
    return "a group" if isinstance(member.node, GroupNode) else "a named type"


class Tree:
    """The chosen objects of a source. `items` has each once, a group before what it owns."""

    def __init__(
        self,
        root: Node,
        path_filter: PathFilter | None = None,
        *,
        by_name: bool = False,
        outside: Outside | None = None,
    ) -> None:
        self._outside = outside
        self.objects: list[TreeObject] = []
        self.problems: list[tuple[str, str]] = []  # a path, and why it cannot be read
        self._filter, self._by_name = path_filter or PathFilter(), by_name
        self._placed: dict[Hashable, TreeObject] = {}
        self._excluded: set[str] = set()
        self._link_files: list[Location] = []
        self._soft: list[tuple[TreeObject, str, SoftLink]] = []
        self._moved: dict[tuple[Hashable, str], str] = {}
        self._lost: dict[str, None] = {}
        self._numbers = itertools.count()
        self._partial: set[TreeObject] = set()  # Groups that only lead to what is included.
        self._filter.look_up_names(root)
        self.root = self._visit(root, "/", not self._filter.include) or TreeObject(
            root, "/", {}, {}
        )
        self._settle_links()
        for item in self.objects if isinstance(root, GroupNode) else ():  # the list grows meanwhile
            self._adopt_unnamed(item)
        for item in self.objects:
            self._relocate_metadata(item)

    @property
    def arrays(self) -> list[TreeObject]:
        return [item for item in self.objects if isinstance(item.node, ArrayNode)]

    def is_only_on_the_way(self, item: TreeObject) -> bool:
        """Whether `include` left a group out, so that it is here only for some of its members."""
        return item in self._partial

    def part(self, root: TreeObject, items: list[TreeObject]) -> "Tree":
        """A tree of other items, whose references go where those of this one do."""
        part = copy.copy(self)
        part.root, part.objects = root, items
        return part

    def files(self) -> list[Location] | None:
        """Every file that the chosen objects depend on, or None if some are not in files."""
        found = dict.fromkeys(self._link_files)
        for item in self.objects:
            if (own := item.node.files()) is None:
                return None
            found.update(dict.fromkeys(own))
        return sorted(found)

    def unreadable_patterns(self) -> list[str]:
        """The `exclude` that gets past what cannot be read."""
        named = (path for path, _ in self.problems if path != "/" and not is_unnamed(path))
        escaped = {path[1:]: glob.escape(path[1:]) for path in named}
        # A pattern that happens to be another object's exact path would stand for that one.
        return [path if has_member(self.root.node, p) else p for path, p in escaped.items()]

    def unreadable_listing(self, label: str, advice: str = "") -> str:
        lines = [f"{readable(path)}: {problem}" for path, problem in self.problems]
        return listing(f"cannot read everything in {label}", lines, advice)

    def refuse_unreadable(self, label: str) -> None:
        if self.problems:
            paths = self.unreadable_patterns()
            way = f"convert or export with exclude={paths!r} (--exclude for each)"
            advice = f"To go on without them, {way}." if paths else ""
            raise UnsupportedError(self.unreadable_listing(label, advice))

    def _note_problem(self, path: str, error: ArrayStoreError) -> None:
        """Record why an object cannot be read, unless the fault is the system's and may pass."""
        if getattr(error, "errno", None) in (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise error
        self.problems.append((path, str(error)))

    def _visit(self, node: Node, path: str, included: bool) -> TreeObject | None:
        if (known := self._placed.get(node.identity)) is not None:
            if included and known in self._partial:
                self._partial.remove(known)
                assert isinstance(known.node, GroupNode)
                self._visit_members(known, known.node.names(), True)
            return known
        try:
            if path.count("/") > DEEPEST_NESTING:
                raise UnsupportedError(f"it lies more than {DEEPEST_NESTING} groups deep")
            if problem := node.problem():
                raise UnsupportedError(problem)
            item = TreeObject(node, path, dict(node.attributes()), node.origin())
            names = node.names() if isinstance(node, GroupNode) else []
        except ArrayStoreError as error:
            self._note_problem(path, error)
            return None
        self._placed[node.identity] = item
        self.objects.append(item)
        self._visit_members(item, names, included)
        if not included and not item.members and path != "/":
            del self._placed[self.objects.pop().node.identity]
            return None
        if not included and isinstance(node, GroupNode):
            self._partial.add(item)
        return item

    def _visit_members(self, group: TreeObject, names: list[str], included: bool) -> None:
        for name in sorted(names) if self._by_name else names:
            self._visit_member(group, name, included)
        group.members = {name: group.members[name] for name in names if name in group.members}

    def _visit_member(self, group: TreeObject, name: str, included: bool) -> None:
        assert isinstance(group.node, GroupNode)
        path = join_path(group.path, name)
        if self._filter.excludes(path):
            self._excluded.add(join_path(group.node.name, name))
            return
        included |= self._filter.includes(path)
        if not included and not self._filter.may_include_under(path):
            return
        try:
            entry = group.node.entry(name)
        except ArrayStoreError as error:
            if included:
                self._note_problem(path, error)
            return
        if isinstance(entry, Node):
            on_the_way = isinstance(entry, GroupNode) and entry.identity not in self._placed
            if (included or on_the_way) and (item := self._visit(entry, path, included)):
                group.members[name] = item
        elif included and entry is not None:
            group.members[name] = entry
            if isinstance(entry, ExternalLink):
                self._link_files += group.node.link_files(entry)
            elif self._filter.include or not self._keeps_its_path(group):
                self._soft.append((group, name, entry))

    def _keeps_its_path(self, group: TreeObject) -> bool:
        """Whether paths that start from a group's own root mean the same in the copy."""
        top = group.node.root()
        same_root = top is not None and top.identity == self.objects[0].node.identity
        return top is None or (same_root and group.node.name == group.path)

    def _settle_links(self) -> None:
        while self._soft:
            self._settle(*self._soft.pop())

    def _settle(self, group: TreeObject, name: str, link: SoftLink) -> None:
        """Keep a soft link pointing at its target, although only part of its file is copied."""
        assert isinstance(group.node, GroupNode)
        try:
            target = group.node.find(link.path)
        except ArrayStoreError:
            return  # it dangles, and will go on dangling
        if any(
            target.name == path or target.name.startswith(path + "/") for path in self._excluded
        ):
            return
        if (placed := self._placed.get(target.identity)) is None:
            group.members[name] = self._visit(target, join_path(group.path, name), True) or link
        elif placed.path != (
            link.path if link.path.startswith("/") else join_path(group.path, link.path)
        ):
            group.members[name] = SoftLink(placed.path)

    def _adopt_unnamed(self, item: TreeObject) -> None:
        """Take in the objects that have no name, and that this one refers to or has as a type.

        They are numbered as they are met, so that a file and its copy number them alike.
        """
        for path in dict.fromkeys(filter(is_unnamed, _paths_named_by(item))):
            try:
                target = item.node.referent(Reference(path))
            except ArrayStoreError as error:
                self._note_problem(path, error)
                continue
            if target is None or target.identity in self._placed:
                continue
            # Only HDF5 keeps the remains of deleted objects. In a store, damage is an error.
            in_hdf5 = target.location is not None and target.location.is_file()
            if in_hdf5 and not _is_readable(target):
                continue
            name, known = f"{UNNAMED}{next(self._numbers)}", len(self.problems)
            if adopted := self._visit(target, f"/{name}", True):
                self.root.members[name] = adopted
                self._settle_links()
            elif in_hdf5:
                del self.problems[known:]  # its references are reported as lost

    def _new_path(self, node: Node, path: str) -> str:
        """Where the object that `node` knows by `path` goes, or "" if it is not copied."""
        root = node.root()
        key = root and root.identity, path
        if key not in self._moved:
            try:
                target = node.referent(Reference(path))
            except ArrayStoreError:
                target = None
            placed = target and self._placed.get(target.identity)
            self._moved[key] = placed.path if placed else ""
        return self._moved[key] or (self._outside(node, path) if self._outside else "")

    def relocated(
        self, node: Node, values: np.ndarray, dtype: np.dtype, note: bool = True
    ) -> np.ndarray:
        """Values read from `node`, with their references pointing into the copy."""

        def moved(reference: Reference) -> Reference:
            if path := self._new_path(node, reference.path):
                return Reference(path, reference.region)
            if note:
                shown = "a deleted object" if is_unnamed(reference.path) else reference.path
                self._lost[shown] = None
            return Reference()

        return elements.map_references(values, dtype, moved)

    def _relocate_metadata(self, item: TreeObject) -> None:
        def with_type(origin: dict[str, Any]) -> dict[str, Any]:
            named = origin.get("named_type")
            return origin | {"named_type": self._new_path(item.node, named)} if named else origin

        item.origin = with_type(item.origin)
        if (fill := _fill_references(item)) is not None:
            data = elements.to_bytes(self.relocated(item.node, fill, fill.dtype), fill.dtype)
            item.origin = item.origin | {"fill": base64.b64encode(data).decode()}
        for name, attribute in list(item.attributes.items()):
            values, dtype = attribute.values, attribute.dtype
            if dtype is not None and values is not None and dtypes.has_references(dtype):
                values = self.relocated(item.node, values, dtype, note=name != scales.USERS)
                values = scales.without_null_links(name, values, dtype)
                if values is None:
                    del item.attributes[name]
                    continue
            item.attributes[name] = Attribute(values, dtype, with_type(attribute.origin))

    def report_lost_references(self) -> None:
        if self._lost:
            shown = ", ".join(list(self._lost)[:5]) + (", ..." if len(self._lost) > 5 else "")
            warn(f"references to objects that are not in the copy became null references: {shown}")
            self._lost.clear()


def _fill_references(item: TreeObject) -> np.ndarray | None:
    """The fill value that a dataset of references states, if any."""
    if "fill" not in item.origin or not dtypes.has_references(item.array.dtype):
        return None
    return elements.from_bytes(base64.b64decode(item.origin["fill"]), item.array.dtype)


def _paths_named_by(item: TreeObject) -> Iterator[str]:
    """The path of each named type that an object uses, and of each target of its references."""
    yield item.origin.get("named_type", "")
    for name, attribute in sorted(item.attributes.items()):
        yield attribute.origin.get("named_type", "")
        if attribute.dtype is not None and attribute.values is not None and name != scales.USERS:
            yield from elements.reference_paths(attribute.values, attribute.dtype)
    node = item.node
    if not isinstance(node, ArrayNode) or not dtypes.has_references(node.dtype) or not node.root():
        return
    if (fill := _fill_references(item)) is not None:
        yield from elements.reference_paths(fill, node.dtype)
    with suppress(ArrayStoreError):  # damage is reported when the array is copied or compared
        for values in _stored_blocks(node):
            yield from elements.reference_paths(values, node.dtype)


def _stored_blocks(node: ArrayNode) -> Iterator[np.ndarray]:
    shape = node.shape
    itemsize = sizes.item_memory(node.dtype, node.dtype.itemsize)
    block = blocks.grown(node.chunks or (1,) * len(shape), shape, itemsize, blocks.USUAL_BLOCK)
    return map(
        node.read_box, blocks.each_box(shape, block, blocks.occupied(shape, block, node.stored()))
    )


def _is_readable(node: Node) -> bool:
    """False for what a reference finds of a deleted dataset, once its space has been used again."""
    try:
        for _ in _stored_blocks(node) if isinstance(node, ArrayNode) else ():
            pass
    except ArrayStoreError:
        return False
    return True
