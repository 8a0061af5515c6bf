"""Variables that are shorter than their unlimited dimension.

netCDF pads such a variable as it reads, and xarray needs that done in a store. The store records
both shapes, so that an export can take the padding off again.
"""

from collections.abc import Hashable

from arraystore.conventions import netcdf
from arraystore.indexing.selection import whole_box
from arraystore.model import elements
from arraystore.model.sizes import blocks_of
from arraystore.sources.tree import Tree, TreeObject
from arraystore.virtual.reshaped import Padded
from arraystore.virtual.views import View


def pad(tree: Tree) -> None:
    """Make all the variables on an unlimited dimension as long as the longest."""
    lengths: dict[Hashable, int] = {}
    growing: dict[TreeObject, dict[int, Hashable]] = {}
    for item in tree.arrays:
        if None not in item.origin.get("maxshape", ()) or netcdf.is_bare_dimension(item.attributes):
            continue
        found = netcdf.scales_of(item.array).items()
        growing[item] = {a: s.identity for a, s in found if netcdf.is_unlimited_dimension(s)}
        for axis, dimension in growing[item].items():
            lengths[dimension] = max(lengths.get(dimension, 0), item.array.shape[axis])
    for item, axes in growing.items():
        node = item.array
        shape = tuple(lengths[axes[a]] if a in axes else n for a, n in enumerate(node.shape))
        if shape != node.shape:
            item.node = Padded(node, shape, netcdf.padding_of(node, item.origin))
            item.origin = item.origin | {"padded": [list(node.shape), list(shape)]}


def unpad(tree: Tree) -> None:
    """Give each padded variable its own shape back, unless something was written in its padding."""
    for item in tree.arrays:
        if "padded" not in item.origin:
            continue
        node, (own, padded) = item.array, map(tuple, item.origin["padded"])
        if padded == node.shape and _is_only_padded(item, own):
            item.dimensions = item.dimension_names()
            item.node = View.of_box(node, whole_box(own))


def _is_only_padded(item: TreeObject, own: tuple[int, ...]) -> bool:
    node, whole = item.array, whole_box(item.array.shape)
    padding = netcdf.padding_of(node, item.origin)
    for axis, length in enumerate(own):
        box = (*whole[:axis], slice(length, node.shape[axis], 1), *whole[axis + 1 :])
        added = View.of_box(node, box)
        for block in map(added.read_box, blocks_of(added)):
            if elements.other_than(padding, block, node.dtype).any():
                return False
    return True
