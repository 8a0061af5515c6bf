"""Sort the attributes at one path into those of the joined object and those of each part."""

import json
from typing import TypeAlias

from arraystore.conventions import netcdf, scales, times
from arraystore.model.attributes import Attribute
from arraystore.sources.joining.columns import ABSENT, Column
from arraystore.sources.joining.report import PerPart, Report

Varying: TypeAlias = dict[str, PerPart[str]]
# These describe the file's structure, which the joined tree takes from the first part.
_STRUCTURE = {*netcdf.BOOKKEEPING, "_NCProperties"}
_UNPACK = (
    "Packed numbers with different scales cannot share an array. Unpack them first: open the files "
    "with xarray.open_mfdataset, call drop_encoding() on the result, and convert that."
)


def split(column: Column, report: Report) -> tuple[dict[str, Attribute], Varying]:
    """The attributes that all parts share, and the others. Meaningful ones must not differ."""
    first, shared, varying = column.item.attributes, dict[str, Attribute](), Varying()
    is_scale = scales.is_scale(first)
    for name, values in column.attributes.items():
        attribute = first.get(name)
        if name in _STRUCTURE or (is_scale and name in scales.MARKS):
            if attribute is not None:
                shared[name] = attribute
        elif attribute is not None and attribute.has_references:
            varying[name] = values
        elif not values.others or _means_the_same(column, name, report):
            if attribute is not None:
                shared[name] = attribute
        else:
            varying[name] = values
    return shared, varying


def _means_the_same(column: Column, name: str, report: Report) -> bool:
    """For an attribute that is spelled in several ways. If it must agree and does not, say so."""
    if name.lower() not in netcdf.MEANING:
        return False
    values = column.attributes[name]
    spelled = PerPart(_spelled(name, values.first))
    for number, text in values.others.items():
        spelled.add(number, _spelled(name, text))
    agreed = report.agree(column.path, f"the attribute {name!r}", spelled)
    if not agreed and name in netcdf.PACKING:
        report.advice.append(_UNPACK)
    return agreed


def _spelled(name: str, text: str) -> str:
    plain = None if text == ABSENT else json.loads(text)
    if name == "calendar":
        return json.dumps(times.calendar_name(plain))
    return text if text == ABSENT else json.dumps(netcdf.simplest(plain))


def of_each_part(varying: Varying, count: int) -> list[str]:
    """Each part's own attributes, as the text of a JSON object."""
    keys = {json.dumps(name): values for name, values in varying.items()}
    found = ([f"{k}: {v[n]}" for k, v in keys.items() if v[n] != ABSENT] for n in range(count))
    return ["{" + ", ".join(pairs) + "}" for pairs in found] if keys else ["{}"] * count
