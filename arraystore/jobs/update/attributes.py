"""Work out the attributes that an update sets, with the ties between arrays and their scales.

Attributes are merged: those that the source lacks stay, also on an array that is replaced, unless
they describe its old type or its old axes.
"""

from collections.abc import Hashable, Mapping
from contextlib import suppress

import numpy as np

from arraystore.conventions import anndata, scales, xarray
from arraystore.errors import ArrayStoreError, warn
from arraystore.jobs.update import frames, likeness
from arraystore.jobs.update.matching import Match, lookup, walk
from arraystore.model import dtypes, elements, parts
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, Node
from arraystore.model.references import Reference, is_unnamed
from arraystore.sources.tree import TreeObject

Changes = dict[str, Attribute | None]
Axes = list[list[str]]  # the paths of each axis's scales
_NUMBER, _NUMBERS = "_Netcdf4Dimid", "_Netcdf4Coordinates"  # of a dimension; of a variable's
_ABOUT_ENCODING = {"encoding-type", "encoding-version"}  # AnnData's, which differ for text


def merge(match: Match) -> dict[str, Changes]:
    """Complete the attributes of the new items. Return the changes to other objects, by path."""
    changes: dict[str, Changes] = {}
    ties = _Ties(match)
    for item in match.tree.objects:
        old = match.counterpart(item)
        ties.settle(item, old)
        if item in match.succeeded:
            item.attributes = _carried_over(item, match.succeeded[item]) | item.attributes
        elif old is not None and not match.tree.is_only_on_the_way(item):
            changes[item.path] = _differences(item.attributes, old)
            if isinstance(old, ArrayNode):
                changes[item.path] |= dict.fromkeys(_outdated(item, old))
        if old is not None and (columns := frames.columns_after(match, item, old)):
            changes.setdefault(item.path, {}).pop(anndata.COLUMNS, None)
            changes[item.path] |= _differences(columns, old)
    for placement in match.placements:
        if isinstance(placement.old, ArrayNode) and not placement.succeeds:
            ties.note(placement.path, _axes(placement.old.attributes()), [])
    new = {item.path: item for item in match.new_items}
    for path, users in ties.users().items():
        if path not in new:
            changes.setdefault(path, {})[scales.USERS] = users
        elif users is None:
            new[path].attributes.pop(scales.USERS, None)
        else:
            new[path].attributes[scales.USERS] = users
    return {path: found for path, found in changes.items() if found}


def _differences(attributes: Mapping[str, Attribute], old: Node) -> Changes:
    before, found = old.attributes(), Changes(attributes)
    for name in filter(before.__contains__, attributes):
        with suppress(ArrayStoreError):  # one that cannot be read is replaced
            if likeness.same_attribute(attributes[name], before[name]):
                del found[name]
    return found


def _outdated(item: TreeObject, old: ArrayNode) -> list[str]:
    """The attributes of an old array that the source lacks, and that would misdescribe its values."""
    new, before = item.array, old.attributes()
    outdated = set() if len(new.shape) == len(old.shape) else {"DIMENSION_LABELS"}
    if not likeness.same_type(new.dtype, {}, old.dtype, {}):
        outdated.update(xarray.outdated_by(before, old.dtype, new.dtype))
        if (new.dtype.kind in "OU") != (old.dtype.kind in "OU"):
            outdated |= _ABOUT_ENCODING
    axis = parts.axis_of(before)
    if new.shape[axis : axis + 1] != old.shape[axis : axis + 1]:
        outdated.update(parts.RECORD)
    # One record of parts takes the place of another as a whole.
    superseded = set(parts.RECORD) if parts.NAMES in item.attributes else set()
    lacking = [name for name in before if name not in item.attributes]
    if lost := [name for name in lacking if name in outdated - superseded]:
        warn(f"{item.path} gets another type or shape, and so loses {', '.join(lost)}")
    return [name for name in lacking if name in outdated | superseded]


def _carried_over(item: TreeObject, old: ArrayNode) -> dict[str, Attribute]:
    skipped, before = {*_outdated(item, old), scales.ATTACHED, _NUMBERS}, old.attributes()
    kept = {name: before[name] for name in before if name not in skipped}
    fill = kept.get(xarray.FILL)
    if fill is not None and fill.dtype is not None and item.array.dtype != old.dtype:
        # netCDF wants it in the array's own type.
        kept[xarray.FILL] = xarray.fill_attribute(fill.values, item.array.dtype) or fill
    return kept


def _axes(attributes: Mapping[str, Attribute]) -> Axes:
    found = attributes.get(scales.ATTACHED)
    if found is None or not found.has_references or found.values is None:
        return []
    assert found.dtype is not None
    if dtypes.holds(found.dtype) != "ragged":
        return []
    return [[scale.path for scale in axis if scale] for axis in found.values.ravel()]


def _number(attributes: Mapping[str, Attribute]) -> int | None:
    values = attributes[_NUMBER].typed().values if _NUMBER in attributes else None
    return int(values.item()) if values is not None and values.size == 1 else None


class _Ties:
    """Keeps both ends of each tie true: an array lists its scales, and a scale its arrays.

    The source's lists of arrays are never copied, since they know nothing of the destination's.
    """

    def __init__(self, match: Match) -> None:
        self._match, self._items = match, {item.path: item for item in match.tree.objects}
        self._edits: dict[str, dict[tuple[str, int], bool]] = {}  # by scale: attach or detach
        self._number_dimensions()

    def _key(self, path: str) -> Hashable:
        """Equal for all the paths of one object."""
        old = None if is_unnamed(path) else lookup(self._match.root, path)
        return old.identity if old else path

    def _number_dimensions(self) -> None:
        """netCDF numbers the dimensions of a whole file, so those from another may clash."""
        numbered = [i for i in self._items.values() if _number(i.attributes) is not None]
        taken: set[int | None] | None = None
        for item in numbered:
            old = self._match.counterpart(item)
            if old is not None and _NUMBER in old.attributes():
                item.attributes[_NUMBER] = old.attributes()[_NUMBER]
            elif scales.is_scale(item.attributes):
                if taken is None:
                    each = (node.attributes() for node, _ in walk(self._match.root))
                    taken = {_number(found) for found in each if scales.is_scale(found)}
                number = _number(item.attributes)
                if number in taken:
                    number = 1 + max(n or 0 for n in taken)
                    item.attributes[_NUMBER] = Attribute.of(np.int32(number))
                taken.add(number)

    def _scale(self, path: str) -> tuple[Node | None, Mapping[str, Attribute]]:
        """A scale as it will be."""
        item, old = self._items.get(path), lookup(self._match.root, path)
        if item and (_NUMBER in item.attributes or old is None):
            return item.node, item.attributes
        return item.node if item else old, old.attributes() if old else {}

    def settle(self, item: TreeObject, old: Node | None) -> None:
        """Give an item the scales that it is to have. An axis that is given none keeps its own."""
        if not isinstance(item.node, ArrayNode):
            return
        item.attributes.pop(scales.USERS, None)
        attributes = old.attributes() if old else {}
        if isinstance(old, ArrayNode):
            self._warn_of_misfits(item, old)
        before, given = _axes(attributes), _axes(item.attributes)
        inherited = self._inherited(item, old, before)
        after = given or inherited
        if len(given) == len(inherited):
            after = [new or kept for new, kept in zip(given, inherited, strict=True)]
        if self.note(item.path, before, after):
            self._attach(item, after)
        else:
            item.attributes |= {
                n: attributes[n] for n in (scales.ATTACHED, _NUMBERS) if n in attributes
            }

    def _warn_of_misfits(self, item: TreeObject, old: ArrayNode) -> None:
        """A scale may grow ahead of its arrays, as an unlimited dimension does."""
        length, was = item.array.shape[:1], old.shape[:1]
        if length < was or (length != was and item in self._match.succeeded):
            users = _entries(old.attributes().get(scales.USERS))
            if left := [path for path, _ in users if path not in self._items]:
                warn(f"{item.path} changes its length, and is a scale of {', '.join(left)}")

    def _inherited(self, item: TreeObject, old: Node | None, before: Axes) -> Axes:
        """The old scales, if all still fit. netCDF cannot read a variable that has only some."""
        if item not in self._match.succeeded or not isinstance(old, ArrayNode):
            return before
        shape = item.array.shape
        if len(shape) == len(old.shape) and all(
            length == was or getattr(self._scale(path)[0], "shape", ())[:1] == (length,)
            for length, was, paths in zip(shape, old.shape, before, strict=False)
            for path in paths
        ):
            return before
        if any(before) and scales.ATTACHED not in item.attributes:
            names = ", ".join(path for paths in before for path in paths)
            warn(f"{item.path} gets another shape, and is detached from its scales {names}")
        return []

    def _attach(self, item: TreeObject, axes: Axes) -> None:
        had_numbers = item.attributes.pop(_NUMBERS, None) is not None
        if not any(axes):
            item.attributes.pop(scales.ATTACHED, None)
            return
        kind = dtypes.reference()
        rows = [
            elements.objects(list(map(Reference, paths)), (len(paths),), kind) for paths in axes
        ]
        dtype = dtypes.ragged(kind)
        item.attributes[scales.ATTACHED] = Attribute(
            elements.objects(rows, (len(rows),), dtype), dtype
        )
        numbers = [_number(self._scale(paths[0])[1]) if paths else None for paths in axes]
        if (had_numbers or item in self._match.kept) and None not in numbers:
            item.attributes[_NUMBERS] = Attribute.of(np.array(numbers, np.int32))

    def note(self, path: str, before: Axes, after: Axes) -> bool:
        """Record how an array's scales change. Return whether they do."""
        old, new = (
            {(axis, self._key(scale)): scale for axis, row in enumerate(axes) for scale in row}
            for axes in (before, after)
        )
        for tie, scale in (old | new).items():
            if (tie in old) != (tie in new):
                self._edits.setdefault(scale, {})[path, tie[0]] = tie in new
        return old.keys() != new.keys()

    def users(self) -> dict[str, Attribute | None]:
        """The new list of arrays for each scale whose list changes."""
        found: dict[str, Attribute | None] = {}
        for scale, edits in self._edits.items():
            if is_unnamed(scale) and scale not in self._items:
                continue
            old = None if is_unnamed(scale) else lookup(self._match.root, scale)
            listed = old.attributes().get(scales.USERS) if old else None
            edited = {(self._key(path), axis) for path, axis in edits}
            entries = [e for e in _entries(listed) if (self._key(e[0]), e[1]) not in edited]
            entries += [entry for entry, attached in edits.items() if attached]
            dtype = np.dtype([("dataset", dtypes.reference()), ("dimension", "i4")], align=True)
            values = np.array([(Reference(path), axis) for path, axis in entries], dtype)
            found[scale] = Attribute(values, dtype) if entries else None
        return found


def _entries(users: Attribute | None) -> list[tuple[str, int]]:
    """The arrays that a scale lists, with their axes, but for those that were deleted."""
    if users is None or users.values is None or not users.values.dtype.names:
        return []
    found = [(row[0].path, int(row[1])) for row in users.values.ravel().tolist()]
    return [(path, axis) for path, axis in found if path and not is_unnamed(path)]
