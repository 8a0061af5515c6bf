"""Say which members of a destination go when it is replaced."""

from collections.abc import Iterator
from contextlib import suppress

from arraystore.errors import ArrayStoreError, warn
from arraystore.formats import detect
from arraystore.model.nodes import GroupNode, Node, join_path
from arraystore.model.references import UNNAMED
from arraystore.sources.tree import Tree, TreeObject
from arraystore.storage.location import Location

_MOST_NAMED = 20


def warn_of_lost_members(dest: Location, new: Tree, advice: str) -> None:
    """Warn if `dest` is a group with members that `new` does not have."""
    lost: list[str] = []
    with suppress(ArrayStoreError):  # what cannot be read may still be replaced
        if dest.exists():
            lost.extend(_lost(detect.open_path(dest), new.root))
    if lost:
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        warn(f"replacing {dest} removes {', '.join(lost[:_MOST_NAMED])}{more}; {advice}")


def _lost(old: Node, new: TreeObject) -> Iterator[str]:
    if not isinstance(old, GroupNode):
        return
    for name in old.names():
        member = new.members.get(name)
        if member is None and not name.startswith(UNNAMED):
            yield join_path(new.path, name)
        elif isinstance(member, TreeObject) and new.owns(name):
            with suppress(ArrayStoreError):
                if isinstance(inner := old.entry(name), Node):
                    yield from _lost(inner, member)
