"""Carry a source's dimension names, attributes and coordinates over to a transform's results.

Only arrays with named dimensions pass anything on. What no longer holds is left out, with a warning.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from arraystore.conventions import netcdf, xarray
from arraystore.errors import UsageError, some, warn
from arraystore.jobs.transform.tiling import checked_axes
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode
from arraystore.sources.joining.axes import dimensions
from arraystore.sources.source import fields_of
from arraystore.sources.tree import Tree, TreeObject
from arraystore.sources.xarray import trees
from arraystore.sources.xarray.objects import XarrayVariable
from arraystore.virtual.memory import MemoryGroup


class Labels:
    """`data` is the part of the source that the function gets, and `axes` are the ones to split.

    Coordinates are set aside if the source `is_xarray`, or if they do not line up with its data.
    """

    def __init__(self, source: Tree, split_axis: object, is_xarray: bool) -> None:
        self._source, self._is_netcdf = source, source.is_netcdf
        self._names = {item: dimensions(item) for item in source.arrays}
        self._is_named = any(map(any, self._names.values()))
        self._coordinates = trees.coordinates_in(source) if self._is_named else []
        if len(self._coordinates) == len(source.arrays):
            self._coordinates = []
        self._variables = [item for item in source.arrays if item not in self._coordinates]
        self._left_out: dict[str, None] = {}
        self._gone: list[str] = []  # The names of the coordinates that are left out.
        self.data = source
        if is_xarray or not _lines_up(source, split_axis):
            self.data = _without(source, self._coordinates) if self._coordinates else source
        if is_xarray and self.data.root.members:
            fields = fields_of(self.data).items()
            self.data = Tree(MemoryGroup.of({name: _as_shown(node) for name, node in fields}))
        self.axes = checked_axes(self.data, split_axis)

    @property
    def has_coordinates(self) -> bool:
        return bool(self._coordinates)

    def _model(self, path: str, is_alone: bool) -> tuple[TreeObject | None, bool]:
        """The array whose dimensions a result has, and whether it is a new version of that one."""
        if same := next((item for item in self._source.arrays if item.path == path), None):
            return same, True
        rank = max(len(item.array.shape) for item in self._variables)
        fullest = [item for item in self._variables if len(item.array.shape) == rank]
        if len({tuple(self._names[item]) for item in fullest}) > 1:
            return None, False
        return fullest[0], is_alone and len(self._variables) == 1

    def _names_of(self, model: TreeObject | None, result: ArrayNode) -> xarray.Names:
        if model is None:
            return [None] * len(result.shape)
        return xarray.names_after(self._names[model], model.array.shape, result.shape, self.axes)

    def coordinates(
        self, results: Mapping[str, ArrayNode], as_netcdf: bool
    ) -> dict[str, ArrayNode]:
        """The coordinates that fit the results, by path. A lone array has none, except in netCDF."""
        self._left_out, self._gone, is_alone = {}, [], list(results) == ["/"]
        offered, root = self._coordinates, self._source.root
        if not self._is_named:
            return {}
        if isinstance(root.node, ArrayNode):
            offered = trees.coordinates_beside(root) if as_netcdf or _is_data_array(root) else []
        lengths: dict[str | None, set[int]] = {
            name: set() for item in self._variables for name in self._names[item]
        }
        for path, node in results.items():
            names = self._names_of(self._model(path, is_alone)[0], node)
            for name, length in zip(names, node.shape, strict=True):
                lengths.setdefault(name, set()).add(length)
        kept = {}
        for item in offered:
            is_bare, axes = netcdf.is_bare_dimension(item.attributes), dimensions(item)
            sizes = zip(axes, item.array.shape, strict=True)
            fits = all(lengths.get(name, {n}) == {n} for name, n in sizes)
            if item.path in results:
                continue
            if fits and (as_netcdf or not is_alone):
                kept[item.path] = item.array
            elif not is_bare:
                self._gone.append(item.name)
                why = "the result is one array" if fits else "a dimension changed"
                self._left_out[f"the coordinate {item.path[1:]!r}, as {why}"] = None
        return kept

    def path_beside(self, coordinates: Mapping[str, ArrayNode]) -> str:
        """Where a lone result goes among its coordinates: under its source's name, if that is free."""
        node = self._variables[0].node if len(self._variables) == 1 else None
        name = node.given_name if isinstance(node, XarrayVariable) else None
        name = name or (node and (self._variables[0].path[1:] or node.name.rpartition("/")[2]))
        return f"/{name}" if name and f"/{name}" not in coordinates else "/data"

    def apply(self, tree: Tree, results: Sequence[TreeObject], in_place: bool) -> None:
        """Label the results in `tree`. In place, they have their old attributes already."""
        if not self._is_named:
            return
        before = {item.path: item for item in self._source.objects}
        for item in tree.objects:
            if item in results:
                self._label(item, len(results) == 1, in_place)
                if _is_data_array(self._source.root):
                    _name_coordinates(item, [c for c in tree.arrays if c not in results])
            elif not isinstance(item.node, ArrayNode) and not in_place and item.path in before:
                was = before[item.path]
                item.attributes |= {} if isinstance(was.node, ArrayNode) else _plain(was)
            xarray.without_coordinates(item.attributes, self._gone)
            if self._is_netcdf or "netcdf" in self._source.root.origin:
                item.origin = item.origin | {"netcdf": True}

    def _label(self, item: TreeObject, is_alone: bool, in_place: bool) -> None:
        model, is_same = self._model(item.path, is_alone)
        item.dimensions, shown = self._names_of(model, item.array), item.path[1:] or "the result"
        if None in item.dimensions and (model is None or all(self._names[model])):
            self._left_out[f"names for the axes of {shown} that func may have moved or added"] = (
                None
            )
        if model is None or not any(self._names[model]):
            return
        if is_same:
            old = _as_shown(model.array)
            given = _plain(model) if old is model.array else dict(old.attributes())
            item.attributes |= {} if in_place else given
            for name in xarray.outdated_by(item.attributes, old.dtype, item.array.dtype):
                del item.attributes[name]
                self._left_out[f"the attribute {name!r} of {shown}, as its type changed"] = None
            xarray.retype_fill(item.attributes, item.array.dtype)
        elif "coordinates" in model.attributes and None not in item.dimensions:
            item.attributes.setdefault("coordinates", model.attributes["coordinates"])

    def report(self) -> None:
        if self._left_out:
            warn(f"the transform leaves out {some(self._left_out, 12)}")


def _lines_up(tree: Tree, split_axis: object) -> bool:
    with suppress(UsageError):
        return bool(checked_axes(tree, split_axis))
    return False


def _without(tree: Tree, coordinates: list[TreeObject]) -> Tree:
    aside = {item.node.identity for item in coordinates}
    fields = fields_of(tree).items()
    return Tree(MemoryGroup.of({name: n for name, n in fields if n.identity not in aside}))


def _is_data_array(item: TreeObject) -> bool:
    return isinstance(item.node, XarrayVariable)


def _name_coordinates(result: TreeObject, others: list[TreeObject]) -> None:
    """A DataArray has no attribute for its coordinates, so its result has yet to name them."""
    if names := [item.path[1:] for item in others if not trees.is_coordinate(item)]:
        result.attributes["coordinates"] = Attribute(" ".join(names))


def _as_shown(node: ArrayNode) -> ArrayNode:
    """The function gets xarray's times as times, and not as the counts in which they are stored."""
    return (node.decoded or node) if isinstance(node, XarrayVariable) else node


def _plain(item: TreeObject) -> dict[str, Attribute]:
    """The attributes that mean the same in another file."""
    found = xarray.descriptive(item.attributes).items()
    return {name: attribute for name, attribute in found if not attribute.has_references}
