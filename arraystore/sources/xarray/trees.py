"""What netCDF's and xarray's conventions ask of a whole tree before a job writes it."""

from collections.abc import Iterable

import numpy as np

from arraystore.conventions import netcdf, scales, xarray
from arraystore.errors import some, warn
from arraystore.model.nodes import ArrayNode
from arraystore.sources.tree import Tree, TreeObject
from arraystore.sources.xarray import padding
from arraystore.sources.xarray.objects import XarrayVariable, from_xarray
from arraystore.virtual.memory import MemoryGroup
from arraystore.virtual.views import View


def is_variable(item: TreeObject) -> bool:
    """Whether an object is an array that someone has prepared for xarray or netCDF."""
    return isinstance(item.node, ArrayNode) and (
        any(item.chosen_names()) or "netcdf" in item.origin or isinstance(item.node, XarrayVariable)
    )


def is_coordinate(item: TreeObject) -> bool:
    """Whether an array stands for its own first dimension."""
    return item.chosen_names()[:1] == [item.name]


def coordinates_in(tree: Tree) -> list[TreeObject]:
    """The arrays that label others: coordinates, their bounds, dimensions and scalars."""
    named = {name for item in tree.objects for name in xarray.named_coordinates(item.attributes)}
    return [
        item
        for item in tree.arrays
        if item.name in named
        or is_coordinate(item)
        or scales.is_scale(item.attributes)
        or not item.array.shape
    ]


def coordinates_beside(array: TreeObject) -> list[TreeObject]:
    """The coordinates of one array: a DataArray's own, or those in the group where it lies."""
    node = array.array
    if isinstance(node, XarrayVariable):
        return Tree(from_xarray(node.coordinates.to_dataset())).arrays if node.coordinates else []
    # A view has its base's name, and the base's coordinates do not line up with it.
    if (root := node.root()) is None or isinstance(node, View):
        return []
    group, own = node.name.rpartition("/")[::2]
    wanted, found = [*array.chosen_names(), *xarray.named_coordinates(array.attributes)], {}
    for name in wanted:  # The list grows meanwhile.
        if name and name != own and name not in found and (near := root.lookup(f"{group}/{name}")):
            found[name] = near
            wanted += xarray.named_coordinates(near.attributes())
    return Tree(MemoryGroup.of(found)).arrays


def for_store(tree: Tree) -> None:
    """Have xarray see in the store what it sees in the source."""
    _warn_of_lost_coordinates(tree.arrays)
    _warn_of_attributes(tree)
    if tree.is_netcdf:
        padding.pad(tree)
        for item in tree.objects:
            item.origin = item.origin | {"netcdf": True}


def _warn_of_attributes(tree: Tree) -> None:
    """Zarr's attributes are strict JSON, and xarray takes a fill value there only for numbers."""
    if not any(map(is_variable, tree.arrays)):
        return
    changed = []
    for item in tree.objects:
        for name, attribute in item.attributes.items():
            values = attribute.values
            kind = None if values is None or attribute.dtype is None else attribute.dtype.kind
            if name == xarray.FILL and isinstance(item.node, ArrayNode):
                if item.array.dtype.kind in "SUO" and is_variable(item):
                    changed.append(f"the strings of {item.path} unmasked by their {name}")
            elif kind == "f" and name not in netcdf.NUMBERS and not np.isfinite(values).all():
                changed.append(f"NaN or infinity in {name!r} of {item.path} as text")
    if changed:
        warn(f"in a store, xarray will show {some(changed)}. arraystore and an export keep them")


def for_hdf5(tree: Tree, dest: str, is_lone_array: bool) -> None:
    """Have netCDF see in the file what xarray sees in the source."""
    from arraystore.sources.xarray.exporting import declare_dimensions  # This loads h5py.

    _warn_of_lost_coordinates(tree.arrays)
    declare_dimensions(tree, netcdf.is_named_so(dest), is_lone_array)
    padding.unpad(tree)


def _warn_of_lost_coordinates(arrays: Iterable[TreeObject]) -> None:
    nodes = [item.node for item in arrays if isinstance(item.node, XarrayVariable)]
    if lost := sorted({str(name) for node in nodes for name in node.coordinates}):
        warn(
            f"a DataArray is stored as one array, without its coordinates {some(lost)}; to keep "
            "them, pass its to_dataset()"
        )
