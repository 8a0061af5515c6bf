"""Where the members of a group go in a store, so that xarray lists them as netCDF would."""

from collections import Counter

from arraystore.conventions import anndata, netcdf
from arraystore.errors import some, warn
from arraystore.formats.zarr import names
from arraystore.model.nodes import ArrayNode
from arraystore.sources.tree import Tree, TreeObject
from arraystore.sources.xarray import trees


def owned_by(group: TreeObject) -> dict[str, TreeObject]:
    return {n: m for n, m in group.members.items() if isinstance(m, TreeObject) and group.owns(n)}


def warn_of_renamed_variables(tree: Tree) -> None:
    """xarray and anndata know a member by its directory, which cannot always have its name."""
    escaped = {
        owned[name]: inner
        for owned in map(owned_by, tree.objects)
        for name, inner in directories_of(owned).items()
        if inner.startswith("~") and "/" not in inner
    }
    if elements := [repr(item.path[1:]) for item in escaped if anndata.TYPE in item.attributes]:
        warn(
            f"the names {some(elements)} cannot be directories on every file system, so "
            "anndata.read_zarr will fail on such a column, and show anything else under another "
            "name. arraystore and an export keep the names; for read_zarr, rename them in the source"
        )
    if renamed := [f"{i.path[1:]!r} as {d!r}" for i, d in escaped.items() if trees.is_variable(i)]:
        warn(
            "some names cannot be directories on every file system, so xarray will show "
            f"{some(renamed)}. arraystore and an export keep the names; in xarray, use rename()"
        )


def directories_of(members: dict[str, TreeObject]) -> dict[str, str]:
    """The directory of each member of a group, by its name."""
    arrays = {name: m.attributes for name, m in members.items() if isinstance(m.node, ArrayNode)}
    bare = {name for name, found in arrays.items() if netcdf.is_bare_dimension(found)}
    found, taken, taken_below = {}, set[str](), set[str]()
    # Of two names that differ only in case, a coordinate keeps its own, as its dimension needs it.
    alike = Counter(map(names.folded, members))
    first = {n for n in arrays if alike[names.folded(n)] > 1 and trees.is_coordinate(members[n])}
    for name in sorted(members, key=lambda name: name not in first):
        short = name.removeprefix(netcdf.NON_COORDINATE)
        if name in bare:
            found[name] = f"{names.DIMENSIONS}/{names.directory_for(name, taken_below)}"
        else:
            found[name] = names.directory_for(short if short in bare else name, taken)
    return found
