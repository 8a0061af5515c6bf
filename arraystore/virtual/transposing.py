"""Views that put an array's axes in another order."""

from arraystore.indexing.maps import IndexMap, Stride
from arraystore.indexing.selection import Shape
from arraystore.model.nodes import ArrayNode
from arraystore.virtual.views import View


def transposed(node: ArrayNode, axes: Shape) -> View:
    """The view whose axis `i` is the node's axis `axes[i]`."""
    shape = node.shape
    strides = tuple(Stride(axes.index(axis), range(n)) for axis, n in enumerate(shape))
    return View(node, IndexMap(tuple(shape[axis] for axis in axes), strides))


def storage_order(node: ArrayNode) -> Shape:
    """The node's axes from the one that varies slowest in storage to the one that varies fastest."""
    order = list(range(len(node.shape)))
    if isinstance(node, View):
        followed = [c.axis for c in node.index.coordinates if isinstance(c, Stride)]
        for place, axis in zip(sorted(followed), followed, strict=True):
            order[place] = axis
    return tuple(order)
