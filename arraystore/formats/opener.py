"""What the module that opens a format offers. `suffixes.FORMATS` names one for each."""

from typing import NamedTuple, Protocol

from arraystore.model.nodes import Node
from arraystore.storage.file import File
from arraystore.storage.location import Location


class Request(NamedTuple):
    """A path to open, with the options of `arraystore.open`."""

    path: Location
    named: Location  # as the user gave it, which may be a link to `path`
    writable: bool = False
    use_map: bool = True
    fill_missing: bool = False
    follow_external: bool = False


class Opener(Protocol):
    """If other programs buffer their writes to such files, it has `detect`'s two checks as well."""

    def recognises(self, path: Location, file: File | None) -> bool:
        """Whether the contents are of this format. `file` is None for a directory."""

    def open_node(self, request: Request) -> Node: ...
