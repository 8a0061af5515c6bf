"""Stand-ins for the types that netCDF lacks, spelled so that xarray reads the original back."""

import json
from dataclasses import dataclass

import numpy as np

from arraystore.conventions import xarray
from arraystore.model import dtypes
from arraystore.model.attributes import Attribute

_TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


@dataclass
class Recast:
    """Turns values into the type `stored`, by way of the type `through`. No value changes."""

    through: str
    stored: str

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.through).astype(self.stored)


def stand_in(dtype: np.dtype) -> tuple[Recast, dict[str, Attribute]] | None:
    """How netCDF holds a type that it lacks, and the attributes that say so."""
    if dtype.kind == "b":
        return Recast("i1", "i1"), {"dtype": Attribute("bool")}
    if dtype.kind == "f" and dtype.itemsize == 2:
        return Recast("f4", "f4"), {}
    if dtype.kind not in "Mm":
        return None
    unit = np.datetime_data(dtype)[0]
    if unit == "W" or (unit in ("Y", "M") and dtype.kind == "M"):
        unit = "D"
    if unit not in _TIME_UNITS:
        return None
    if dtype.kind == "M":
        marks = {"units": f"{_TIME_UNITS[unit]} since 1970-01-01"}
        marks["calendar"] = "proleptic_gregorian"
    else:
        resolution = unit if unit.endswith("s") else "s"  # xarray has none coarser than seconds.
        marks = {"units": _TIME_UNITS[unit], "dtype": f"timedelta64[{resolution}]"}
    attributes = {name: Attribute(text) for name, text in marks.items()}
    return Recast(f"{dtype.kind}8[{unit}]", "i8"), attributes


def attribute_for(name: str, attribute: Attribute, dtype: np.dtype | None) -> Attribute | None:
    """An attribute as netCDF can hold it, or None if it is no text, number or flat list of them.

    `dtype` is that of the variable which it belongs to.
    """
    if name == xarray.FILL and dtype is not None:
        attribute = xarray.fill_attribute(attribute.values, dtype) or attribute
    typed = attribute.typed()
    values, kind = typed.values, typed.dtype
    assert kind is not None
    if values is None:
        return typed
    became_text = (
        kind is dtypes.TEXT and attribute.dtype is None and typed.plain() != attribute.values
    )
    if values.ndim > 1 or became_text:
        return None
    if kind.kind == "b" or (kind.kind == "f" and kind.itemsize == 2):
        return Attribute.of(values.astype("i1" if kind.kind == "b" else "f4"))
    is_number = kind.kind in "iuf" or (name == xarray.FILL and kind.kind == "c")
    return typed if is_number or dtypes.is_text(kind) else None


def as_json(attribute: Attribute) -> Attribute:
    return Attribute(json.dumps(attribute.plain()))
