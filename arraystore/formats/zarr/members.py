"""A group's members: the table of their directories and links, and what can become one."""

from typing import Protocol

from arraystore.formats.zarr import documents, names
from arraystore.formats.zarr.documents import Json
from arraystore.storage.location import Location


class NewMember(Protocol):
    """What a group can add as a member, such as the `Blueprint` of an array."""

    def create(self, directory: Location, name: str) -> list[Location]:
        """Fill the member's directory, and return the paths that have yet to be synced."""


class MemberTable:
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
