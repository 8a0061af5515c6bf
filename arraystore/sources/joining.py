"""Join arrays, or groups of like arrays, along their first axis, listing every mismatch first."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from arraystore.conventions import netcdf, scales
from arraystore.errors import UsageError, listing
from arraystore.indexing.maps import IndexMap
from arraystore.model import dtypes, parts
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, GroupNode, Node, SoftLink, join_path
from arraystore.sources.anndata.joining import join_encoded
from arraystore.sources.filters import Choice
from arraystore.sources.tree import Item, Tree, member_kind
from arraystore.virtual.joined import Joined
from arraystore.virtual.memory import MemoryGroup
from arraystore.virtual.views import View

_NOT_JOINED = {parts.NAMES, parts.OFFSETS, parts.ATTRS}


def natural(name: str) -> list[Any]:
    """A sort key that puts "demo_2" before "demo_10"."""
    return [
        [int(p) if i % 2 else p.casefold() for i, p in enumerate(re.split(r"([0-9]+)", name))],
        name,
    ]


def join(named: Sequence[tuple[str, Node]], choice: Choice | None = None) -> Node:
    if not named:
        raise UsageError("there is nothing to join: no parts were given")
    choice = choice or Choice()
    for _, node in named:  # so that a pattern means the same in every part
        choice.look_up_names(node)
    trees = [Tree(node, choice) for _, node in named]
    joiner = _Joiner([name for name, _ in named])
    for name, tree in zip(joiner.names, trees, strict=True):
        joiner.problems += [f"{path} in {name}: {problem}" for path, problem in tree.problems]
    joined = (
        None if joiner.problems else joiner.join("/", [t.root for t in trees], [{}] * len(trees))
    )
    if joiner.problems or not isinstance(joined, Node):
        advice = (
            "Leave out the parts that differ, or convert with exclude (--exclude) for the fields."
        )
        raise UsageError(listing("cannot join the parts", joiner.problems, advice))
    return joined


class _Joiner:
    def __init__(self, names: list[str]) -> None:
        self.names, self.problems = names, list[str]()

    def _agree(self, path: str, what: str, values: list[str]) -> bool:
        """Whether all parts have the same value. If not, note which have which."""
        holders: dict[str, list[str]] = {}
        for name, value in zip(self.names, values, strict=True):
            holders.setdefault(value, []).append(name)
        if len(holders) > 1:
            usual = max(holders, key=lambda value: len(holders[value]))
            others = len(holders[usual]) - 1
            shown = holders.pop(usual)[0] + (f" and {others} more" if others else "")
            odd = "; ".join(f"{value} in {', '.join(names)}" for value, names in holders.items())
            self.problems.append(f"{path}: {what} is {usual} in {shown}, but {odd}")
            return False
        return True

    def join(self, path: str, found: list[Any], inherited: list[dict[str, Any]]) -> Any:
        found = [SoftLink(m.path) if isinstance(m, Item) and m.path != path else m for m in found]
        if not self._agree(path, "the object", [member_kind(m, path) for m in found]):
            return None
        first = found[0]
        if not isinstance(first, Item):
            return first
        if encoded := join_encoded(self.names, path, found, self.problems):
            return encoded
        shared, own = self._split_attributes(path, found)
        own = [above | mine for above, mine in zip(inherited, own, strict=True)]
        if isinstance(first.node, ArrayNode):
            return self._join_arrays(path, found, shared, own)
        if not isinstance(first.node, GroupNode):
            return first.node
        group = MemoryGroup(shared)
        for name in dict.fromkeys(name for item in found for name in item.members):
            members = [item.members.get(name) for item in found]
            group.members[name] = self.join(join_path(path, name), members, own)
        return group

    def _split_attributes(
        self, path: str, found: list[Item]
    ) -> tuple[dict[str, Attribute], list[dict]]:
        """The attributes that all parts share, and each part's others as JSON."""
        shared: dict[str, Attribute] = {}
        own: list[dict[str, Any]] = [{} for _ in found]
        for name in dict.fromkeys(
            n for item in found for n in item.attributes if n not in _NOT_JOINED
        ):
            each = [item.attributes.get(name) for item in found]
            if any(a and a.has_references for a in each):
                if name in scales.LINKS:
                    continue  # dimension names stand in for these
            elif _all_same(each) or (
                name.lower() in netcdf.MEANING
                and self._agree(path, f"the attribute {name!r}", list(map(_spelled, each)))
            ):
                shared[name] = each[0]  # type: ignore[assignment]
                continue
            for mine, attribute in zip(own, each, strict=True):
                if attribute is not None:
                    mine[name] = attribute.plain()
        return shared, own

    def _join_arrays(
        self, path: str, found: list[Item], shared: dict[str, Attribute], own: list[dict]
    ) -> Any:
        # A scalar gives one row, so that each part's number or name is kept.
        nodes = [
            n if n.shape else View(n, IndexMap((1,), ())) for n in (item.array for item in found)
        ]
        shapes = [f"({', '.join(['n', *map(str, node.shape[1:])])})" for node in nodes]
        types = [_comparable(node.dtype) for node in nodes]
        if not self._agree(path, "the shape", shapes) & self._agree(path, "the type", types):
            return None
        record, start = [], 0
        for name, item, node, attrs in zip(self.names, found, nodes, own, strict=True):
            length = node.shape[0]
            within = parts.covering(parts.recorded(item.attributes), length)
            for inner, first, stop, more in within or [parts.Part("", 0, 0, {})]:
                label = f"{name}:{inner}" if inner else name
                record.append(parts.Part(label, start + first, start + stop, attrs | more))
            start += length
        joined = Joined(nodes, 0, shared | parts.as_attributes(record))
        joined.dtype = max((node.dtype for node in nodes), key=lambda dtype: dtype.itemsize)
        return joined


def _comparable(dtype: np.dtype) -> str:
    """A type's name, without the byte order and string width that joining can even out."""
    if dtype.kind in "SU":
        return f"{dtype.kind} (fixed-length strings)"
    labels = dtype.metadata.get("enum") if dtype.metadata else None
    name = dtypes.show(dtype if dtype.hasobject else dtype.newbyteorder("="))
    return f"{name} {dict(sorted(labels.items()))}" if labels else name


def _spelled(attribute: Attribute | None) -> str:
    if attribute is None:
        return "absent"
    plain = attribute.plain()
    plain = plain[0] if isinstance(plain, list) and len(plain) == 1 else plain
    return json.dumps(int(plain) if isinstance(plain, float) and plain.is_integer() else plain)


def _all_same(each: list[Attribute | None]) -> bool:
    return None not in each and len({json.dumps(a and a.plain()) for a in each}) == 1
