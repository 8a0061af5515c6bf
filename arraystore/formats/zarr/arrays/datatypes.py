"""NumPy types and fill values as Zarr v3 spells them."""

import base64
from typing import Any

import numpy as np

from arraystore.model import dtypes
from arraystore.storage.file import as_bytes

_CORE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_SIZED = {"null_terminated_bytes": ("S", 1), "fixed_length_utf32": ("U", 4)}
_TIMES = {"numpy.datetime64": "M", "numpy.timedelta64": "m"}
TEXT, BYTES = "string", "variable_length_bytes"


def name_of(dtype: np.dtype) -> Any:
    """Zarr's name for a type, or None if its elements must be stored along an axis of bytes."""
    if dtype.hasobject:
        return TEXT if dtypes.holds(dtype) in ("text", "string") else BYTES
    if dtype.name in _CORE and dtype.char not in "gG":
        return dtype.name
    for name, (kind, _) in _SIZED.items():
        if dtype.kind == kind:
            return {"name": name, "configuration": {"length_bytes": dtype.itemsize}}
    for name, kind in _TIMES.items():
        if dtype.kind == kind:
            unit, factor = np.datetime_data(dtype)
            return {"name": name, "configuration": {"unit": unit, "scale_factor": factor}}
    return None


def dtype_of(name: Any, endian: str) -> np.dtype | None:
    """The inverse of `name_of`, or None for a type that only zarr-python knows."""
    order = ">" if endian == "big" else "<"
    if isinstance(name, str):
        ragged = {TEXT: dtypes.TEXT, BYTES: dtypes.BLOB, "bytes": dtypes.BLOB}
        return np.dtype(order + np.dtype(name).str[1:]) if name in _CORE else ragged.get(name)
    settings = name.get("configuration", {})
    if name["name"] in _SIZED:
        kind, width = _SIZED[name["name"]]
        return dtypes.from_json(f"{order}{kind}{int(settings['length_bytes']) // width}")
    if name["name"] in _TIMES:
        unit = f"[{int(settings['scale_factor'])}{settings['unit']}]"
        return dtypes.from_json(f"{order}{_TIMES[name['name']]}8{unit.replace('[1generic]', '')}")
    return dtype_of(name["name"], endian) if not settings else None


def fill_to_json(fill: np.ndarray, name: object) -> Any:
    """A packed fill value as JSON."""
    if name is None:
        raw = as_bytes(fill)
        return int(raw[0]) if (raw == raw[0]).all() else 0
    if fill.dtype.kind in "OS":
        data = bytes(fill[()])
        return data.decode("utf-8", "replace") if name == TEXT else base64.b64encode(data).decode()
    if fill.dtype.kind == "c":
        return [_float_to_json(part) for part in (fill.real, fill.imag)]
    if fill.dtype.kind in "Mm":
        return int(fill.astype(np.int64))
    return _float_to_json(fill) if fill.dtype.kind == "f" else fill.item()


def _float_to_json(number: np.ndarray) -> Any:
    if np.isfinite(number):
        return float(number)
    return "NaN" if np.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def fill_from_json(value: Any, dtype: np.dtype) -> np.ndarray:
    """A fill value of Zarr v2 or v3, packed."""
    if dtype.hasobject:
        text = value if isinstance(value, str) else ""
        is_text = dtypes.holds(dtype) in ("text", "string")
        data = text.encode("utf-8", "surrogateescape") if is_text else base64.b64decode(text)
        return np.array(bytes(value) if isinstance(value, list) else data, object)
    if value is None:
        return np.zeros((), dtype)
    if dtype.kind == "S":
        return np.array(base64.b64decode(value), dtype)
    if dtype.kind == "c":
        part = np.dtype(f"{dtype.str[0]}f{dtype.itemsize // 2}")
        real, imaginary = (fill_from_json(number, part) for number in value)
        return np.frombuffer(real.tobytes() + imaginary.tobytes(), dtype).reshape(())
    if dtype.kind == "f" and isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"{dtype.str[0]}u{dtype.itemsize}").view(dtype)
    if dtype.kind in "Mm" and value != "NaT":
        return np.array(value, f"{dtype.str[0]}i8").view(dtype)
    with np.errstate(over="ignore"):
        return np.array(float(value) if dtype.kind == "f" else value, dtype).reshape(())
