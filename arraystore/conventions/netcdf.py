"""Name a dataset's axes after their dimension scales, as netCDF does."""

from collections.abc import Mapping

import numpy as np

from arraystore.errors import ArrayStoreError
from arraystore.model.attributes import Attribute, is_bare_dimension
from arraystore.model.nodes import ArrayNode, GroupNode, Node
from arraystore.model.references import Reference


def axis_names(node: ArrayNode) -> list[str | None]:
    attributes, shape = node.attributes(), node.shape
    scales: dict[int, Node | None] = {}
    for axis, attached in enumerate(_listed(attributes, "DIMENSION_LIST")):
        if isinstance(attached, np.ndarray) and attached.size:
            scales[axis] = node.referent(attached[0]) if type(attached[0]) is Reference else None
    if "CLASS" in attributes and attributes["CLASS"].plain() == "DIMENSION_SCALE":
        scales[0] = node
        # A scale cannot have scales, so netCDF numbers the further axes of such a variable.
        for axis, number in enumerate(_listed(attributes, "_Netcdf4Coordinates")[1:], 1):
            scales[axis] = _numbered_dimension(node, number)
    return [_name_for(scales.get(axis), length) for axis, length in enumerate(shape)]


def _listed(attributes: Mapping[str, Attribute], name: str) -> list[object]:
    values = attributes[name].values if name in attributes else None
    return [] if values is None else values.ravel().tolist()


def _name_for(scale: Node | None, length: int) -> str | None:
    if not isinstance(scale, ArrayNode):
        return None
    fits = scale.shape[:1] == (length,) or is_bare_dimension(scale.attributes())
    return scale.name.rpartition("/")[2] if fits else None


def _numbered_dimension(node: Node, number: object) -> Node | None:
    """Look in the node's own group, and then in those above it."""
    root, path = node.root(), node.name
    while root is not None and path:
        path = path.rpartition("/")[0]
        group = root.find(path)
        assert isinstance(group, GroupNode)
        for name in group.names():
            try:
                member = group.entry(name)
            except ArrayStoreError:
                continue
            attributes = member.attributes() if isinstance(member, ArrayNode) else {}
            if isinstance(member, Node) and _listed(attributes, "_Netcdf4Dimid") == [number]:
                return member
    return None
