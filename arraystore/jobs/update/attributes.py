"""Work out the attributes that an update sets.

Attributes are merged: those that the source lacks stay, also on an array that is replaced, unless
they describe its old type or its old axes.
"""

from collections.abc import Mapping
from contextlib import suppress

from arraystore.conventions import anndata, scales, xarray
from arraystore.conventions.scales import DIMENSION_IDS
from arraystore.errors import ArrayStoreError, warn
from arraystore.jobs.update import frames, likeness
from arraystore.jobs.update.matching import Match
from arraystore.jobs.update.ties import Ties
from arraystore.model import parts
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, Node
from arraystore.sources.tree import TreeObject

Changes = dict[str, Attribute | None]
_ABOUT_ENCODING = {anndata.TYPE, anndata.VERSION}  # AnnData's, which differ for text


def merge(match: Match) -> dict[str, Changes]:
    """Complete the attributes of the new items. Return the changes to other objects, by path."""
    changes: dict[str, Changes] = {}
    ties = Ties(match)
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
            ties.detach(placement.path, placement.old)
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
    outdated = set() if len(new.shape) == len(old.shape) else {scales.LABELS}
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
    skipped, before = {*_outdated(item, old), scales.ATTACHED, DIMENSION_IDS}, old.attributes()
    kept = {name: before[name] for name in before if name not in skipped}
    fill = kept.get(xarray.FILL)
    if fill is not None and fill.dtype is not None and item.array.dtype != old.dtype:
        # netCDF wants it in the array's own type.
        kept[xarray.FILL] = xarray.fill_attribute(fill.values, item.array.dtype) or fill
    return kept
