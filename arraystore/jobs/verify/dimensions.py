"""Let two trees be compared although one names its axes as Zarr does, and the other as netCDF."""

from arraystore.conventions import netcdf, xarray
from arraystore.sources.tree import Tree, TreeObject
from arraystore.sources.xarray import padding


def compare_dimensions(a: Tree, b: Tree) -> list[str]:
    """Compare the names, and take from the trees what only one of the formats needs for them."""
    problems = []
    for tree, other in ((a, b), (b, a)):
        padding.unpad(tree)
        if any("type" in item.origin for item in other.arrays):
            continue  # That side came from HDF5, so it has scales of its own to compare.
        if not any("type" in item.origin for item in tree.arrays):
            continue
        _drop_bare_dimensions(tree)
        counterparts = {item.path: item for item in other.arrays}
        for item in tree.arrays:
            if counterpart := counterparts.get(item.path) or counterparts.get("/"):
                problems += _compare_names(item, counterpart)
    return problems


def _drop_bare_dimensions(tree: Tree) -> None:
    bare = {item for item in tree.arrays if netcdf.is_bare_dimension(item.attributes)}
    tree.objects = [item for item in tree.objects if item not in bare]
    for group in tree.objects:
        members, group.members = group.members, {}
        for name, member in members.items():
            if not isinstance(member, TreeObject) or member not in bare:
                short = name.removeprefix(netcdf.NON_COORDINATE)
                if short != name and isinstance(member, TreeObject) and members.get(short) in bare:
                    name, member.path = short, member.path.removesuffix(name) + short
                group.members[name] = member


def _compare_names(in_hdf5: TreeObject, other: TreeObject) -> list[str]:
    rank = len(other.array.shape)
    wanted = xarray.chosen_names(other.dimension_names(), rank)
    found = xarray.chosen_names(in_hdf5.dimension_names(), rank)
    if labels := in_hdf5.attributes.get("DIMENSION_LABELS"):
        found = found if any(found) else xarray.chosen_names(labels.plain(), rank)
    for item in (in_hdf5, other):
        item.attributes = xarray.descriptive(item.attributes)
    if found == wanted or not any(wanted):
        return []
    return [f"{in_hdf5.path}: the dimensions differ: {found} against {wanted}"]
