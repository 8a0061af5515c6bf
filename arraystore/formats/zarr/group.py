"""A group in a Zarr hierarchy, with the links and named types that Zarr itself lacks.

An object with several hard links lies in one directory, and its other links are entries in their
groups' metadata. If that directory's name is deleted, the object moves to another of its links,
and the root group records the move for the links and references that still give the old path.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from arraystore.errors import (
    DamagedError,
    ExistsError,
    NoSuchFileError,
    NoSuchMemberError,
    UnsupportedError,
    UsageError,
    interpreting,
    naming,
)
from arraystore.formats.zarr import consolidated, documents, names
from arraystore.formats.zarr.arrays.array import ZarrArray
from arraystore.formats.zarr.arrays.blueprint import Blueprint
from arraystore.formats.zarr.documents import Document, Json, Store
from arraystore.formats.zarr.metadata import (
    GROUP_ATTRIBUTE,
    METADATA_FILES,
    ensure_private,
    is_transient,
    new_private,
)
from arraystore.formats.zarr.node import StoredNode
from arraystore.model import dtypes
from arraystore.model.nodes import (
    DEEPEST_NESTING,
    ExternalLink,
    GroupNode,
    Node,
    SoftLink,
    TypeNode,
    join_path,
    split_path,
)
from arraystore.model.references import UNNAMED
from arraystore.storage.file import Status
from arraystore.storage.location import Location, is_within


def group_document(own: Json) -> Json:
    attributes = {GROUP_ATTRIBUTE: new_private() | own}
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def write_group(directory: Location, document: Json) -> list[Location]:
    """Write the metadata of a group that is not yet published. Return what must be synced."""
    path = directory / "zarr.json"
    path.create(documents.serialise(document, path))
    return [path, directory]


def open_node(store: Store, directory: Location, name: str, top: GroupNode | None) -> Node:
    document = Document(store, directory)
    metadata = document.current()
    if metadata["node_type"] == "array":
        return ZarrArray(document, name, top)
    own = documents.private(metadata)
    if own.get("top"):  # a store inside another keeps its own root for links and references
        name, top = "/", None
    return (ZarrType if "dtype" in own else ZarrGroup)(document, name, top)


class ZarrType(StoredNode, TypeNode):
    def __init__(self, document: Document, name: str, top: GroupNode | None) -> None:
        super().__init__(document, name, top)
        with interpreting(document.path):
            self.dtype = dtypes.from_json(documents.private(document.current())["dtype"])


class _Tables:
    """What one version of a group's metadata says about its members."""

    def __init__(self, metadata: Json) -> None:
        own = documents.private(metadata)
        self.metadata = metadata
        self.directories: dict[str, str] = dict(own.get("directories", {}))
        self.links: dict[str, dict[str, str]] = dict(own.get("links", {}))
        self.members: dict[str, None] = dict.fromkeys(own.get("members", ()))
        self.moved = [(str(old), str(new)) for old, new in own.get("moved", ())]
        self.ordered = bool(own.get("hdf5", {}).get("ordered"))
        kinds = ({"soft"}, {"hard"}, {"file", "path"})
        valid = all(map(names.is_member_directory, self.directories.values()))
        valid &= all(set(link) in kinds for link in self.links.values())
        texts = [*self.members, *(text for link in self.links.values() for text in link.values())]
        if not valid or not all(isinstance(text, str) for text in texts):
            raise ValueError("its table of members is malformed")
        self.renamed = {names.DIMENSIONS, *(d for n, d in self.directories.items() if d != n)}


class ZarrGroup(StoredNode, GroupNode):
    _tables: _Tables | None = None
    _taken: tuple[Status | None, set[str]] = (None, set())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_tables", "_taken")}

    def root(self) -> GroupNode:
        return self._top or self

    def _current(self) -> _Tables:
        metadata, tables = self.document.confirm(), self._tables
        if tables is None or tables.metadata is not metadata:
            with interpreting(self.document.path):
                tables = self._tables = _Tables(metadata)
        return tables

    def _directory(self, name: str) -> Location | None:
        """The directory of a member that is not a link."""
        tables = self._current()
        inner = tables.directories.get(name)
        if inner is None:
            impossible = name in ("", ".", "..") or "/" in name or "\0" in name
            if impossible or name in tables.renamed or is_transient(name):
                return None
            inner = name
        path = self.location / inner
        if documents.metadata_file(path) is None:
            return None
        if "/" in inner or path.is_link():
            return path.confined(self.document.store.boundary)
        return path

    def _is_member(self, name: str) -> bool:
        """A directory that may not be searched is listed, so that opening it gives the reason."""
        try:
            return self._directory(name) is not None
        except PermissionError:
            return name != "lost+found"

    def names(self) -> list[str]:
        with self.document.unreplaced(), naming(self.location):
            listed, tables = self.location.names(), self._current()
            # Recorded members are listed even if their directory is gone, so that loss shows.
            known = {*tables.members, *tables.links}
            known.update(
                n for n in [*listed, *tables.directories] if n not in known and self._is_member(n)
            )
        first = tables.members if tables.ordered else {}
        return [n for n in [*first, *sorted(known.difference(first))] if not n.startswith(UNNAMED)]

    def entry(self, name: str) -> Node | SoftLink | ExternalLink | None:
        if node := self._child(name):
            return node
        tables = self._current()
        link = tables.links.get(name)
        if link is None:
            if name in tables.members:
                raise DamagedError(
                    f"{self.location}/{tables.directories.get(name, name)}/zarr.json is missing, "
                    f"so {name!r} was lost; if that was meant, delete it from its group "
                    "in mode 'r+'"
                )
            return None
        if "hard" not in link:
            return (
                SoftLink(link["soft"])
                if "soft" in link
                else ExternalLink(link["file"], link["path"])
            )
        root = self.root()
        whole = isinstance(root, ZarrGroup) and "top" in documents.private(root.document.current())
        if whole and (target := self._stored_at(self.current_path(link["hard"]))):
            return target
        raise DamagedError(
            f"{name!r} in {self.location} is a hard link to {link['hard']!r}, which is missing"
        )

    def _child(self, name: str) -> Node | None:
        directory = self._directory(name)
        if directory is None:
            return None
        try:
            with self.document.unreplaced():
                path = join_path(self.name, name)
                return open_node(self.document.store, directory, path, self.root())
        except (DamagedError, NoSuchFileError):
            if self._directory(name):
                raise
            return None  # it has just been deleted

    def member_in(self, directory: str) -> Node | None:
        """The member whose directory has this name."""
        known = self._current().directories.items()
        return self._child(next((name for name, inner in known if inner == directory), directory))

    def _stored_at(self, path: str) -> Node | None:
        node: Node | None = self.root()
        for name in split_path(path):
            node = node._child(name) if isinstance(node, ZarrGroup) else None
        return node

    def current_path(self, path: str) -> str:
        root = self.root()
        assert isinstance(root, ZarrGroup)
        moves = root._current().moved
        for number, (old, new) in enumerate(moves, 1):
            # A move is recorded before it is made, so the last one may not have happened.
            if is_within(path, old) and (number < len(moves) or self._stored_at(new)):
                path = new + path[len(old) :]
        return path

    def _directory_for(self, name: str) -> str:
        stamp, taken = self._taken
        if stamp is None or stamp != self.location.status():
            taken = set(map(names.folded, self.location.names()))
        self._taken = None, taken
        return names.directory_for(name, taken)

    def _changing_members(self) -> AbstractContextManager[None]:
        self.document.confirm()
        return consolidated.changing(self.location)

    def add(self, name: str, array: Blueprint | None = None) -> Node:
        if not self.writable:
            raise self.read_only()
        if "\0" in name:
            raise UsageError(f"the name {name!r} has a NUL character, which HDF5 cannot hold")
        if len(split_path(self.name)) >= DEEPEST_NESTING:
            raise UnsupportedError(f"groups may be nested at most {DEEPEST_NESTING} deep")
        with naming(self.location), self._changing_members(), self.document.locked():
            tables = self._current()
            if name in tables.links or name in tables.members or self._directory(name):
                raise ExistsError(f"{self.location} has a member {name!r} already")
            inner = tables.directories.get(name) or self._directory_for(name)
            if inner != name and name not in tables.directories:
                with self.document.edit() as edited:
                    ensure_private(edited).setdefault("directories", {})[name] = inner
                retry = True  # saving ended the lock
            else:
                retry = False
                self._build(name, inner, array)
        return self.add(name, array) if retry else self.find(name)

    def _build(self, name: str, inner: str, array: Blueprint | None) -> None:
        def build(hidden: Location) -> list[Location]:
            return array.create(hidden, name) if array else write_group(hidden, group_document({}))

        (self.location / inner).build_tree(build, self.document.confirm, self.document.path)
        self._taken = self.location.status(), self._taken[1]
        if self._current().ordered:
            with self.document.edit() as edited:
                earlier = dict.fromkeys([*self._current().members, *self.names()])
                documents.private(edited)["members"] = [*(n for n in earlier if n != name), name]

    def remove(self, name: str) -> None:
        if not self.writable:
            raise self.read_only()
        if name not in self.names():
            raise NoSuchMemberError(f"{self.location} has no member {name!r}")
        with naming(self.location), self._changing_members():
            if self._directory(name):
                self._rescue_linked(join_path(self.name, name))
            directory = self._directory(name)
            self._unlist(name)
            if directory and (link := self.location / name).is_link():
                link.remove()
            elif directory:
                directory.remove_tree(self.location, METADATA_FILES)

    def _unlist(self, name: str) -> None:
        """Drop a name from the tables. A directory of that name stays a member until it goes."""
        with self.document.edit() as edited:
            own = documents.private(edited)
            own.get("links", {}).pop(name, None)
            with suppress(ValueError):
                own.get("members", []).remove(name)

    def _hard_links(self, outside: str) -> Iterator[tuple["ZarrGroup", str, str]]:
        """Each hard link at or under this group but not under `outside`: group, name and target."""
        for name, link in self._current().links.items():
            if "hard" in link and not self._directory(name):
                yield self, name, self.current_path(link["hard"])
        for name in {*self.names(), *self._current().members}:
            child = self._child(name)
            if isinstance(child, ZarrGroup) and child.name != outside:
                yield from child._hard_links(outside)

    def _rescue_linked(self, doomed: str) -> None:
        """Move what lies at or under `doomed` and has another hard link to that link's place."""
        root = self.root()
        assert isinstance(root, ZarrGroup)
        while documents.private(root.document.current()).get("hard_links"):
            inside = [link for link in root._hard_links(doomed) if is_within(link[2], doomed)]
            if not inside:
                return
            group, name, target = min(inside, key=lambda link: len(link[2]))
            node, inner = self._stored_at(target), group._directory_for(name)
            if not isinstance(node, StoredNode):
                raise DamagedError(f"{target!r} in {root.location} is missing")
            with root.document.edit() as edited:
                moved = documents.private(edited).setdefault("moved", [])
                if moved and self._stored_at(moved[-1][0]) and not self._stored_at(moved[-1][1]):
                    moved.pop()  # a killed process recorded it and never made it
                moved.append([target, join_path(group.name, name)])
            with group.document.edit() as edited:
                documents.private(edited).setdefault("directories", {})[name] = inner
            parent_path, _, own_name = target.rpartition("/")
            parent = self._stored_at(parent_path)
            assert isinstance(parent, ZarrGroup)
            with parent.document.edit() as edited:  # a cycle of links may yet save the parent
                documents.private(edited).setdefault("links", {})[own_name] = {"hard": target}
            node.location.move(group.location / inner)
            parent.location.sync()
