"""What an AnnData has once for all its cells: the genes, their annotations, and `uns`."""

from collections.abc import Sequence

import numpy as np

from arraystore.conventions import anndata, sparse
from arraystore.model import parts
from arraystore.model.nodes import ArrayNode, GroupNode, Node
from arraystore.model.sizes import blocks_of
from arraystore.sources.anndata import elements
from arraystore.sources.anndata.elements import members
from arraystore.virtual.memory import MemoryGroup
from arraystore.virtual.sparse import as_group


def genes_of(root: Node, raw: bool) -> list[str] | None:
    """The names of the variables, even if `var` was not chosen. None if there is no `var`."""
    found = members(root)
    var = found.get("raw.var") or members(found.get("raw")).get("var") if raw else found.get("var")
    if var is None:
        return None
    frame = elements.modern_frame(var, {})
    names: list[str] = elements.values_of(
        elements.array_in(frame, elements.index_name(frame))
    ).tolist()
    return names


def order_of(first: list[str], own: list[str]) -> np.ndarray | None:
    """Where a part has each of the first part's genes. None unless it has just those, once each."""
    places = {gene: place for place, gene in enumerate(own)}
    if not len(first) == len(own) == len(places) or places.keys() != set(first):
        return None
    return np.array([places[gene] for gene in first], np.intp)


def reordered(node: Node, order: np.ndarray | None) -> Node | None:
    """An element that has a row for each gene, in the first part's order. None if that cannot be."""
    if order is None:
        return node
    if isinstance(node, ArrayNode):
        return elements.selected(node, order) if node.shape[:1] == order.shape else None
    if sparse.is_sparse(node):
        return None
    made = MemoryGroup(node.attributes())
    for name, member in members(node).items():
        is_table = name == "categories" and anndata.encoding_of(node) == "categorical"
        if (found := member if is_table else reordered(member, order)) is not None:
            made.members[name] = found
    return made


def is_dict(node: Node) -> bool:
    is_plain = anndata.encoding_of(node) in ("", "dict") and not sparse.is_sparse(node)
    return isinstance(node, GroupNode) and is_plain


def are_same(nodes: Sequence[Node]) -> bool:
    return all(_equal(nodes[0], other) for other in nodes[1:])


def _facts(node: Node) -> dict[str, object]:
    """The attributes, other than those that say how a node is stored."""
    ignored = (*sparse.STATEMENTS, *parts.RECORD, "na-value")
    return {name: own.plain() for name, own in node.attributes().items() if name not in ignored}


def _equal(a: Node, b: Node) -> bool:
    if _facts(a) != _facts(b):
        return False
    if isinstance(a, GroupNode) and isinstance(b, GroupNode):
        if sparse.is_sparse(a) and sparse.is_sparse(b):
            one, other = sparse.matrix_of(a), sparse.matrix_of(b)
            if (one.shape, one.by_rows) != (other.shape, other.by_rows):
                return False
        ours, theirs = members(a), members(b)
        return ours.keys() == theirs.keys() and all(_equal(ours[n], theirs[n]) for n in ours)
    if not isinstance(a, ArrayNode) or not isinstance(b, ArrayNode):
        return False
    if _is_none(a) or _is_none(b):
        return _is_none(a) and _is_none(b)
    if a.shape != b.shape or a.dtype.names != b.dtype.names:
        return False
    if fields := elements.record_fields(a):
        return all(map(_equal, fields.values(), elements.record_fields(b).values()))
    a, b = elements.as_text(a), elements.as_text(b)
    has_nan = a.dtype.kind in "fc" and b.dtype.kind in "fc"
    return all(np.array_equal(a.read_box(box), b.read_box(box), has_nan) for box in blocks_of(a))


def _is_none(node: ArrayNode) -> bool:
    return node.null or anndata.encoding_of(node) == "null"


def modern(node: Node) -> Node:
    """An element that is kept once, in a form that anndata reads from HDF5 and from a store."""
    if isinstance(node, ArrayNode):
        fields = elements.record_fields(node)
        return elements.group("dict", _without_slashes(fields)) if fields else elements.stated(node)
    if isinstance(node, GroupNode) and sparse.is_sparse(node) and not anndata.encoding_of(node):
        return as_group(sparse.matrix_of(node), node.attributes())
    return elements.modern_frame(node, {}) if anndata.encoding_of(node) == "dataframe" else node


def _without_slashes(fields: dict[str, ArrayNode]) -> dict[str, ArrayNode]:
    """A field may be called "CD4+/CD25", and a member of a group may not."""
    renamed: dict[str, ArrayNode] = {}
    for name, field in fields.items():
        new = name.replace("/", "_")
        while new != name and (new in fields or new in renamed):
            new += "_"
        renamed[new] = field
    return renamed
