"""A file as libhdf5 has it open, and the ways from its paths to its objects and back."""

import ctypes
from collections import deque
from collections.abc import Hashable

import h5py
import numpy as np
from h5py import h5f, h5g, h5i, h5l, h5o

from arraystore.caching import cached_property
from arraystore.formats.hdf5 import library, values
from arraystore.model.references import LOST, UNNAMED, Reference, is_unnamed
from arraystore.storage.cache import Cache

_OBJECT, _REGION = 0, 1  # H5R_OBJECT1 and H5R_DATASET_REGION1


class Handle:
    """A file that libhdf5 has open in this process, with what was learnt about it."""

    def __init__(self, identifier: h5f.FileID, contents: Hashable = None) -> None:
        self.id, self.contents = identifier, contents
        self.versions: set[Hashable] = set()  # those that were known before it was opened
        self.datasets = Cache()
        self.last: tuple[str | None, library.ObjectID] = None, None
        self.last_group: tuple[str | None, library.ObjectID] = None, None

    @cached_property
    def user_block_size(self) -> int:
        return int(self.id.get_create_plist().get_userblock())

    @cached_property
    def paths(self) -> dict[int, str]:
        """The shortest path to each object, by address. libhdf5 would walk the file for each."""
        root = h5g.open(self.id, b"/")
        found, queue = {library.address(root): "/"}, deque([""])
        while queue:
            path = queue.popleft()
            group = h5g.open(self.id, library.encoded(path or "/"))
            for name, address in hard_links(group).items():
                if address is not None and address not in found:
                    found[address] = f"{path}/{library.decoded(name)}"
                    if h5g.get_objinfo(group, name).type == h5g.GROUP:
                        queue.append(found[address])
        return found

    def path_of(self, address: int) -> str:
        return self.paths.get(address) or f"/{UNNAMED}{address}"

    def _dereference(self, form: int, raw: np.ndarray) -> library.ObjectID:
        found = library.call(
            "H5Rdereference2", self.id, library.DEFAULT, form, raw, returns=ctypes.c_int64
        )
        return h5i.wrap_identifier(found)

    def open(self, path: str) -> library.ObjectID:
        start = self.id
        if is_unnamed(path):
            address, _, path = path[2:].partition("/")
            start = self._dereference(_OBJECT, np.array([int(address)], np.uint64))
        return h5o.open(start, library.encoded(path or "."))

    def reference(self, raw: int | bytes) -> Reference:
        if isinstance(raw, int):
            return Reference(self.path_of(raw)) if raw else Reference()
        if not any(raw):
            return Reference()
        buffer = np.frombuffer(raw, np.uint8)
        try:
            path = self.path_of(library.address(self._dereference(_REGION, buffer)))
            space = library.call("H5Rget_region", self.id, _REGION, buffer, returns=ctypes.c_int64)
        except OSError:
            return Reference(LOST)
        return Reference(path, values.describe_region(h5py.h5s.SpaceID(space)))


def hard_links(group: library.ObjectID) -> dict[bytes, int | None]:
    """For each name in a group, the address of its object, or None if it is another kind of link.

    This takes one pass. Iterating over an h5py group starts anew for each name.
    """
    found: dict[bytes, int | None] = {}

    def note(name: bytes, link: h5l.LinkInfo) -> None:
        found[name] = link.u if link.type == h5l.TYPE_HARD else None

    group.links.iterate(note, info=True)
    return found
