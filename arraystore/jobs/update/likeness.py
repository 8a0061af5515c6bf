"""Whether a type, some values or an attribute of the source is what the destination has already."""

import json

import numpy as np

from arraystore.model import dtypes, elements
from arraystore.model.attributes import Attribute
from arraystore.model.origin import Origin

_STRINGS = ("text", "string")


def same_type(new: np.dtype, new_origin: Origin, old: np.dtype, old_origin: Origin) -> bool:
    """Whether values can go into the old type unchanged, and nothing says that they need another.

    Two recorded HDF5 types must agree exactly. An array from elsewhere says nothing of byte order,
    padding or the encoding of text, and arithmetic strips the labels of an enum.
    """
    if "type" in new_origin and "type" in old_origin:
        from arraystore.formats.hdf5 import types  # which loads h5py

        return types.alike(new_origin["type"], old_origin["type"])
    if new.kind == "U" or (new.hasobject and dtypes.holds(new) in (*_STRINGS, "blob")):
        return new == old if old.kind == "U" else _holds_strings(old, dtypes.holds(new))
    if new.hasobject or old.hasobject:
        return dtypes.to_json(new) == dtypes.to_json(old)
    return _same_fixed_type(new, old)


def _holds_strings(old: np.dtype, given: str) -> bool:
    return dtypes.holds(old) in _STRINGS or dtypes.holds(old) == given == "blob"


def _same_fixed_type(new: np.dtype, old: np.dtype) -> bool:
    (new, new_shape), (old, old_shape) = dtypes.split_block(new), dtypes.split_block(old)
    if new_shape != old_shape or new.names != old.names:
        return False
    if new.names:
        return all(_same_fixed_type(new[name], old[name]) for name in new.names)
    labels = [dtypes.marks_of(dtype).get("enum") for dtype in (new, old)]
    return new.newbyteorder("=") == old.newbyteorder("=") and labels[0] in (None, labels[1])


def differing(values: np.ndarray, old: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Where values differ, in any bit, from old ones of `dtype`, which `same_type` has accepted."""
    if dtype.hasobject:
        return np.asarray(elements.pack(values, dtype) != elements.pack(old, dtype))
    return elements.differing(old, values)


def same_attribute(new: Attribute, old: Attribute) -> bool:
    if new.dtype is None and old.dtype is None:
        return json.dumps(new.values) == json.dumps(old.values)
    new, old = new.typed(), old.typed()
    assert new.dtype is not None and old.dtype is not None
    if not same_type(new.dtype, new.origin, old.dtype, old.origin):
        return False
    if new.values is None or old.values is None:
        return new.values is old.values
    return (
        new.values.shape == old.values.shape
        and not differing(new.values, old.values, old.dtype).any()
    )
