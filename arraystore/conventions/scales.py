"""HDF5's dimension scales: datasets that label the axes of others, tied to them by attributes."""

from collections.abc import Mapping

import numpy as np

from arraystore.model import dtypes, elements
from arraystore.model.attributes import Attribute

ATTACHED = "DIMENSION_LIST"  # on a dataset: the scales of each axis
USERS = "REFERENCE_LIST"  # on a scale: its datasets, even those deleted without being detached
LINKS = (ATTACHED, USERS)
ABOUT_AXES = (*LINKS, "DIMENSION_LABELS", "_Netcdf4Coordinates", "_ARRAY_DIMENSIONS")
MARKS = ("CLASS", "NAME")


def is_scale(attributes: Mapping[str, Attribute | None]) -> bool:
    return (mark := attributes.get("CLASS")) is not None and mark.plain() == "DIMENSION_SCALE"


def without_null_links(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """An attribute's references without links to what is gone, on which libhdf5 would fail."""
    if name == USERS and dtype.names and values.ndim == 1:
        alive = values[[bool(target) for target in values[dtype.names[0]]]]
        return alive if len(alive) else None
    if name == ATTACHED and dtypes.holds(dtype) == "ragged" and values.ndim == 1:
        axes = [scales[[bool(scale) for scale in scales]] for scales in values]
        return elements.objects(axes, values.shape, dtype) if any(map(len, axes)) else None
    return values
