"""Say which members of a destination, and which files kept inside it, go when it is replaced."""

import re
from collections.abc import Iterator
from contextlib import suppress

from arraystore.errors import ArrayStoreError, some, warn
from arraystore.formats import detect
from arraystore.formats.zarr.node import StoredNode
from arraystore.model.nodes import GroupNode, Node, join_path
from arraystore.model.references import UNNAMED
from arraystore.sources.tree import Tree, TreeObject
from arraystore.storage.location import Location

# Zarr's metadata and chunks, hidden files, and the directories that we make up for members.
_OF_A_STORE = re.compile(r"zarr\.json|[.~].*|(c|\d+)(\.\d+)*", re.DOTALL)


def warn_of_lost_members(dest: Location, new: Tree, advice: str) -> None:
    """Warn if `dest` has members that `new` lacks, or files that are no part of a store."""
    lost: list[str] = []
    with suppress(ArrayStoreError):  # what cannot be read may still be replaced
        if dest.exists():
            lost.extend(_lost(detect.open_path(dest), new.root))
    if lost:
        warn(f"replacing {dest} removes {some(lost, 20)}; {advice}")


def _lost(old: Node, new: TreeObject) -> Iterator[str]:
    names = old.names() if isinstance(old, GroupNode) else []
    if isinstance(old, StoredNode):
        others = sorted(set(old.location.names()).difference(names))
        yield from (join_path(new.path, n) for n in others if not _OF_A_STORE.fullmatch(n))
    if not isinstance(old, GroupNode):
        return
    for name in names:
        member = new.members.get(name)
        if member is None and not name.startswith(UNNAMED):
            yield join_path(new.path, name)
        elif isinstance(member, TreeObject) and new.owns(name):
            with suppress(ArrayStoreError):
                if isinstance(inner := old.entry(name), Node):
                    yield from _lost(inner, member)
