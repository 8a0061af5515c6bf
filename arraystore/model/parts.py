"""Where each part of a joined array begins. Kept in attributes, so that every format carries it."""

import bisect
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from arraystore.model import dtypes, items
from arraystore.model.attributes import Attribute

NAMES, OFFSETS, ATTRS = "arraystore_part_names", "arraystore_part_offsets", "arraystore_part_attrs"


class Part(NamedTuple):
    """Rows `start` to `stop` came from `name`. `attrs` has those that not all parts share."""

    name: str
    start: int
    stop: int
    attrs: dict[str, Any]


def recorded(attributes: Mapping[str, Attribute]) -> list[Part]:
    if NAMES not in attributes or OFFSETS not in attributes:
        return []
    names, offsets = attributes[NAMES].value(), np.asarray(attributes[OFFSETS].value()).tolist()
    own = attributes[ATTRS].value() if ATTRS in attributes else ["{}"] * len(names)
    return list(map(Part, names, offsets, offsets[1:], map(json.loads, own)))


def as_attributes(parts: Sequence[Part]) -> dict[str, Attribute]:
    def text(values: list[str]) -> Attribute:
        return Attribute(items.objects(values, (len(values),), dtypes.TEXT), dtypes.TEXT)

    offsets = np.array([parts[0].start, *(part.stop for part in parts)], np.int64)
    found = {NAMES: text([part.name for part in parts]), OFFSETS: Attribute(offsets, offsets.dtype)}
    if any(part.attrs for part in parts):
        found[ATTRS] = text([json.dumps(part.attrs) for part in parts])
    return found


def covering(parts: Sequence[Part], length: int) -> list[Part]:
    """The parts of an array that may have changed length. Appended rows are a nameless part."""
    kept = [
        p._replace(stop=min(p.stop, length)) for p in parts if p.start < length or p.stop == length
    ]
    end = kept[-1].stop if kept else 0
    return [*kept, Part("", end, length, {})] if end < length else kept


def selected(attributes: dict[str, Attribute], rows: Sequence[int] | None) -> dict[str, Attribute]:
    """The attributes of a view that has these ascending rows. With None, the parts are dropped."""
    parts = recorded(attributes)
    kept = {
        name: value for name, value in attributes.items() if name not in (NAMES, OFFSETS, ATTRS)
    }
    if parts and rows is not None:

        def before(row: int) -> int:
            return bisect.bisect_left(rows, row)

        kept |= as_attributes(
            [p._replace(start=before(p.start), stop=before(p.stop)) for p in parts]
        )
    return kept
