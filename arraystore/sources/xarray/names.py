"""What a surveyed tree says about its dimensions."""

from arraystore.conventions import netcdf, xarray
from arraystore.sources.tree import Tree, TreeObject


def chosen_names(item: TreeObject) -> xarray.Names:
    """The name of each axis of an array, or None where nobody has chosen one."""
    return xarray.chosen_names(item.dimension_names(), len(item.array.shape))


def is_netcdf(tree: Tree) -> bool:
    return any(netcdf.is_marked(item.attributes) for item in tree.objects)
