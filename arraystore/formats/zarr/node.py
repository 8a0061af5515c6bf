"""What arrays and groups of a Zarr hierarchy have in common."""

from collections.abc import Hashable, Mapping

from arraystore.errors import interpreting
from arraystore.formats import npy
from arraystore.formats.zarr import attributes, documents
from arraystore.formats.zarr.documents import Document
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import GroupNode, Node
from arraystore.model.origin import Origin, checked_origin
from arraystore.storage.location import Location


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

    def origin(self) -> Origin:
        with interpreting(self.document.path):
            found = checked_origin(dict(documents.private(self.document.current()).get("hdf5", {})))
        if "user_block" in found:
            found["user_block"] = self.document.blob(found["user_block"])
        return found

    def files(self) -> list[Location] | None:
        return [self.document.path, *(p for p in [self.location / ".zattrs"] if p.exists())]
