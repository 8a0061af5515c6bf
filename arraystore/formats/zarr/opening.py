"""Recognise a Zarr directory, and open it as a part of the store that it lies in."""

from arraystore.formats.opener import Request
from arraystore.formats.zarr import documents, group
from arraystore.formats.zarr.documents import Store
from arraystore.formats.zarr.node import StoredNode
from arraystore.model.nodes import Node
from arraystore.storage.file import File
from arraystore.storage.location import Location


def recognises(path: Location, file: File | None) -> bool:
    return file is None and documents.metadata_file(path) is not None


def open_node(request: Request) -> Node:
    options = request.writable, request.use_map, request.fill_missing, request.follow_external
    return _open_directory(Store(request.path, *options))


def _open_directory(store: Store) -> Node:
    """Open what lies at `store.root`. Part of a store of ours is opened through its root."""
    node = group.open_node(store, store.root, "/", None)
    assert isinstance(node, StoredNode)
    own, parent = documents.private(node.document.current()), store.root.parent
    if "id" not in own or own.get("top") or parent == store.root:
        return node
    # Access to a remote array may have been granted without access to its group.
    if not ((parent / "zarr.json").is_file() if parent.remote else (parent / "zarr.json").exists()):
        return node
    above = _open_directory(store._replace(root=parent))
    if not isinstance(above, group.ZarrGroup):
        return node
    return above.member_in(store.root.name) or node
