"""Keep the list of columns true in an AnnData's data frame, since anndata reads only those."""

import numpy as np

from arraystore.conventions import anndata
from arraystore.errors import warn
from arraystore.jobs.update.matching import Match
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, GroupNode, Node
from arraystore.sources.tree import TreeObject


def columns_after(match: Match, item: TreeObject, old: Node) -> dict[str, Attribute]:
    """The list of columns for a data frame, unless merging the attributes gives it anyway."""
    if not isinstance(old, GroupNode) or anndata.encoding_of(old) != "dataframe":
        return {}
    before = old.attributes()
    listed = _listed(before.get(anndata.COLUMNS))
    given = None if match.tree.is_only_on_the_way(item) else item.attributes.get(anndata.COLUMNS)
    if given is not None:
        names = _listed(given)
    else:
        index = old.lookup(anndata.text_of(before, anndata.INDEX))
        if isinstance(index, GroupNode):  # A nullable or categorical index is a group.
            index = index.lookup("values") or index.lookup("codes")
        names = listed + [
            name
            for name, member in item.members.items()
            if isinstance(member, TreeObject) and old.entry(name) is None and _admit(member, index)
        ]
    names = list(dict.fromkeys(names + listed))  # An update deletes no column.
    if names == (listed if given is None else _listed(given)):
        return {}
    if names == listed:
        return {anndata.COLUMNS: before[anndata.COLUMNS]}
    return {anndata.COLUMNS: Attribute.of_texts(names)}


def _listed(order: Attribute | None) -> list[str]:
    return list(map(str, np.ravel(order.plain() if order else []).tolist()))


def _admit(member: TreeObject, index: Node | None) -> bool:
    """Give a new member the encoding of a column, or warn that it cannot be one."""
    values = member.members.get("codes") or member.members.get("values") or member
    node = values.node if isinstance(values, TreeObject) else None
    encoded = anndata.TYPE in member.attributes
    if not (
        isinstance(node, ArrayNode)
        and isinstance(index, ArrayNode)
        and node.shape == index.shape
        and (encoded or values is member)
    ):
        warn(f"{member.path} has no value for each row of its data frame, so anndata will skip it")
        return False
    if not encoded:
        member.attributes |= anndata.encoded("string-array" if node.dtype.kind in "OU" else "array")
    return True
