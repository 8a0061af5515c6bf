"""What appended rows must keep: the meaning of their numbers, and the parts that they form."""

from collections.abc import Mapping

import numpy as np

from arraystore.conventions import netcdf, times
from arraystore.errors import UsageError, warn
from arraystore.model import capabilities, casts, dtypes, parts
from arraystore.model.attributes import Attribute
from arraystore.model.nodes import ArrayNode, GroupNode
from arraystore.virtual.memory import MemoryArray

Attributes = Mapping[str, Attribute]


class _Described(MemoryArray):
    """Values from another library, with the attributes that say what they mean."""

    label = "these rows"

    def __init__(self, values: np.ndarray, attributes: Mapping[str, object]) -> None:
        super().__init__(values)
        self._attributes = {name: Attribute.of(value) for name, value in attributes.items()}

    def attributes(self) -> Attributes:
        return self._attributes


def with_meaning_kept(target: ArrayNode, rows: object, source: ArrayNode | None) -> object:
    """The rows to append. `source` is their node, if they are one of our arrays."""
    if source is None:
        given = getattr(rows, "attrs", None)
        names = [n for n in given or () if str(n).lower() in netcdf.MEANING]
        if given and names:
            source = _Described(np.asarray(rows), {name: given[name] for name in names})
    if getattr(getattr(rows, "dtype", None), "kind", None) == "M" and target.dtype.kind in "iuf":
        source = _counted(target, np.asarray(rows)) or source
    if source is None:
        return rows
    return _in_units_of(
        target, source, source.data if type(source) is _Described else np.asarray(rows)
    )


def _counted(target: ArrayNode, dates: np.ndarray) -> _Described | None:
    """NumPy's dates as CF times, if the target holds such."""
    ours = _meaning(target)
    if not times.is_time(ours.get("units")) or dates.dtype.kind != "M":
        return None
    dates = dates.astype(np.promote_types(dates.dtype, "M8[s]"))
    # The standard calendar has been NumPy's since its reform.
    is_modern = ours["calendar"] == "standard" and not (dates < np.datetime64("1582-10-15")).any()
    units = f"{np.datetime_data(dates.dtype)[0]} since 1970-01-01"
    calendar = "standard" if is_modern else "proleptic_gregorian"
    return _Described(dates.astype(np.int64), {"units": units, "calendar": calendar})


def _in_units_of(target: ArrayNode, source: ArrayNode, values: np.ndarray) -> np.ndarray:
    """The values of `source` as `target` must store them. Refuses if they would be misread."""
    ours, theirs = _meaning(target), _meaning(source)
    differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    differing += [name for name in netcdf.PACKING if name in ours and name not in theirs and theirs]
    old, new = theirs.get("units"), ours.get("units")
    packed = [name for name in netcdf.PACKING if name in ours or name in theirs]
    is_time = times.is_time(old) and times.is_time(new) and not packed
    rebased = (
        is_time and "units" in differing and {values.dtype.kind, target.dtype.kind} <= {*"iuf"}
    )
    if differing := [name for name in differing if not (rebased and name == "units")]:
        shown = "; ".join(f"{n} is {theirs.get(n)!r} and not {ours[n]!r}" for n in differing)
        raise UsageError(
            f"cannot append {source.label} to {target.label}: its {shown}. Convert the values "
            "yourself, and append them as a NumPy array"
        )
    if lost := [name for name in packed if name not in ours]:
        warn(f"{source.label} is packed, and {target.label} lacks its {' and '.join(lost)}")
    if not rebased:
        return values
    missing = times.missing_values(source.attributes(), source.fill)
    missing += times.missing_values(target.attributes(), target.fill)
    try:
        rebasing = times.Rebasing.between(str(old), str(new), str(ours["calendar"]), missing)
        return rebasing.apply(values, target.dtype)
    except UsageError as error:
        raise UsageError(
            f"cannot append {source.label}, whose units are {old!r}, to times in {new!r}: {error}. "
            "Join the two with convert, which can choose a shorter unit"
        ) from None


def warn_of_lossy_cast(target: ArrayNode, rows: np.ndarray) -> None:
    """Rows are cast as in an assignment, where NumPy wraps integers and cuts strings silently."""
    if casts.is_lossy(rows, target.dtype):
        warn(
            f"{target.label} holds {dtypes.show(target.dtype)}, so some of the appended values are "
            "changed to fit; store a wider type, or cast them yourself if that is meant"
        )


def _meaning(node: ArrayNode) -> dict[str, object]:
    """The attributes that give an array's numbers their meaning."""
    attributes = node.attributes()
    names = [name for name in attributes if name.lower() in netcdf.MEANING]
    found = {name: netcdf.simplest(attributes[name].plain()) for name in names}
    if "units" not in found:
        found |= _of_bounded(node)
    if times.is_time(found.get("units")):
        found["calendar"] = times.calendar_name(found.get("calendar"))
    return found


def _of_bounded(node: ArrayNode) -> dict[str, object]:
    """CF's bounds have the units and calendar of the coordinate that names them."""
    root, (parent, _, name) = node.root(), node.name.rpartition("/")
    if root is None or len(node.shape) != 2 or node.shape[1] != 2:
        return {}
    # The coordinate of a dimension has that dimension's name.
    dimension = (node.dimension_names() or [None])[0]
    group = root.find(parent) if dimension else None
    owner = group.entry(dimension) if dimension and isinstance(group, GroupNode) else None
    attributes = owner.attributes() if isinstance(owner, ArrayNode) else {}
    if name not in [attributes[n].plain() for n in ("bounds", "climatology") if n in attributes]:
        return {}
    return {n: attributes[n].plain() for n in ("units", "calendar") if n in attributes}


def append(target: ArrayNode, values: np.ndarray, source: ArrayNode | None) -> None:
    """Add rows. If either side has parts, they are a new part, or bring their own."""
    growing = capabilities.resizable(target)
    given: Attributes = source.attributes() if source else {}
    if parts.NAMES not in given and parts.NAMES not in target.attributes():
        growing.append(values)
        return
    with capabilities.writable(target).locked():  # so that rows begin where their record says
        attributes, start = target.attributes(), target.shape[0]
        if not parts.axis_of(attributes):
            name = source.name[1:] if source else ""
            new = parts.recorded(given) or [parts.Part(name, 0, len(values), {})]
            moved = [
                part._replace(start=start + part.start, stop=start + part.stop)
                for part in parts.covering(new, len(values))
            ]
            # The record goes first. After a crash, parts that lie past the end are ignored.
            record = [*parts.covering(parts.recorded(attributes), start), *moved]
            target.change_attributes({parts.ATTRS: None} | parts.as_attributes(record))
        growing.append(values)
