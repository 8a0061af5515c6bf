"""What points at the objects that an update takes out of an HDF5 file.

HDF5's hard links and references hold addresses, so they do not follow a name to a new object.
Those to a replaced array are written again. Any other object stays in the file for their sake.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from arraystore.conventions import scales
from arraystore.errors import ArrayStoreError, warn
from arraystore.formats.hdf5 import library
from arraystore.formats.hdf5.node import Hdf5Node
from arraystore.indexing.selection import Box
from arraystore.jobs.update.matching import Match, walk
from arraystore.model import dtypes, elements
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, Node
from arraystore.model.origin import Origin
from arraystore.model.references import UNNAMED, Reference, is_unnamed
from arraystore.model.sizes import stored_boxes
from arraystore.sources.tree import TreeObject
from arraystore.storage.location import is_within


@dataclass
class Rewrite:
    """Values with references, to be written over the block of a dataset that they came from."""

    node: ArrayNode
    origin: Origin
    blocks: list[tuple[Box, np.ndarray]] = field(default_factory=list)


class Referrers:
    """Searches the whole file, if anything is taken out of it."""

    def __init__(self, match: Match) -> None:
        self.links: list[tuple[str, TreeObject]] = []  # other names of replaced arrays
        self.attributes: dict[str, dict[str, Attribute]] = {}
        self.datasets: list[Rewrite] = []
        self.still_needed: set[str] = set()  # the paths of removed objects that must not be freed
        self._root = match.root
        self._gone = {
            p.path: p.old
            for p in match.placements
            if isinstance(p.old, Node) and not match.is_foreign(p.old)
        }
        self._successors = {old.identity: item for item, old in match.succeeded.items()}
        self._targets: dict[str, Node | None] = {}
        self._orphaned: dict[str, dict[str, None]] = {}
        for node, first in walk(match.root) if self._gone else ():
            if any(is_within(node.name, path) for path in self._gone):
                continue
            if node.identity in self._successors:
                self.links.append((node.name, self._successors[node.identity]))
            elif first:
                self._search(node)
        for path, holders in self._orphaned.items():
            warn(
                f"references in {', '.join(holders)} cannot follow the new {path}, and still lead "
                "to the old one, which stays in the file without a name"
            )

    def _search(self, node: Node) -> None:
        found = node.attributes()
        for name in found:
            with suppress(ArrayStoreError):  # what we cannot read is left as it is
                old = found[name]
                if old.dtype is None or old.values is None or not old.has_references:
                    continue
                # A scale's list of its arrays is no reason to keep one.
                holder = None if name == scales.USERS else f"{node.name} (attribute {name})"
                if (moved := self._moved(old.values, old.dtype, holder)) is not None:
                    new = Attribute(moved, old.dtype, old.origin)
                    self.attributes.setdefault(node.name, {})[name] = new
        if isinstance(node, ArrayNode) and not node.problem() and dtypes.has_references(node.dtype):
            self._search_elements(node)

    def _search_elements(self, node: ArrayNode) -> None:
        rewrite = Rewrite(node, node.origin())
        for box in stored_boxes(node):
            if (moved := self._moved(node.read_box(box), node.dtype, node.name)) is not None:
                rewrite.blocks.append((box, moved))
        if rewrite.blocks:
            self.datasets.append(rewrite)

    def _moved(self, values: np.ndarray, dtype: np.dtype, holder: str | None) -> np.ndarray | None:
        """The values to write instead, or None if no reference among them has to move."""
        moves = []

        def moved(reference: Reference) -> Reference:
            path = reference.path
            if path not in self._targets:
                self._targets[path] = None if is_unnamed(path) else self._root.lookup(path)
            if not isinstance(target := self._targets[path], Hdf5Node):
                return reference
            successor = self._successors.get(target.identity)
            if successor and _selects_the_same(reference, target, successor.array):
                moves.append(reference)
                return Reference(successor.path, reference.region)
            for gone, old in self._gone.items():
                if holder and (old.identity == target.identity or is_within(target.name, gone)):
                    self.still_needed.add(gone)
                    self._orphaned.setdefault(gone, {})[holder] = None
            # By its address, since its path may lead to something else by then.
            return Reference(f"/{UNNAMED}{library.address(target.open())}", reference.region)

        found = elements.map_references(values, dtype, moved)
        return found if moves else None


def _selects_the_same(reference: Reference, old: Node, new: ArrayNode) -> bool:
    """Whether a reference means as much in the new array: a region must lie within it."""
    region = reference.region
    if region is None or "all" in region:
        return True
    if not isinstance(old, ArrayNode) or len(old.shape) != len(new.shape):
        return False
    if "slab" in region:
        start, stride, count, block = map(np.array, region["slab"])
        corners = start + stride * (count - 1) + block - 1
    else:
        corners = np.array(region.get("blocks") or region["points"])
    return not corners.size or bool((corners < new.shape[: corners.shape[-1]]).all())
