"""Arrow columns as NumPy arrays, with one shape and type for all batches.

Structs become groups, and a list of structs becomes a group of lists. What only the data can tell
(where nulls occur, which lists have one length) is noted in a `Layout` before any is converted.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.tables.table import Attributes, Batch, array_names
from arraystore.model import dtypes, elements
from arraystore.model.attributes import Attribute

Place = tuple[str, int]  # a path, and the number of lists that the values there lie in
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class Leaf(NamedTuple):
    """A column, or a field within one, that becomes one array."""

    name: str  # as the file spells it
    type: pa.DataType
    depth: int

    def show(self) -> str:
        dtype = dtype_of(self.type)
        plain = dtype is not None and dtype.hasobject and not pa.types.is_decimal(self.type)
        name = dtypes.show(dtype) if dtype is not None and plain else str(self.type)
        return "list of " * self.depth + name


class _Lists(NamedTuple):
    """One level of lists in a batch."""

    place: Place
    lengths: np.ndarray  # -1 for a null list


_Levels = tuple[_Lists, ...]  # the outermost first


def stored_type(kind: pa.DataType) -> pa.DataType:
    while isinstance(kind, pa.BaseExtensionType) or pa.types.is_dictionary(kind):
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind.storage_type
    return kind


def _is_list(kind: pa.DataType) -> bool:
    return kind.num_fields == 1 and not pa.types.is_struct(kind)


def leaves(path: str, name: str, kind: pa.DataType, depth: int = 0) -> dict[str, Leaf]:
    kind = stored_type(kind)
    if _is_list(kind):
        return leaves(path, name, kind.field(0).type, depth + 1)
    if not pa.types.is_struct(kind) or not kind.num_fields:
        return {path: Leaf(name, kind, depth)}
    found: dict[str, Leaf] = {}
    for member, field in zip(array_names(kind.names), kind, strict=True):
        found |= leaves(f"{path}/{member}", field.name, field.type, depth)
    return found


def dtype_of(kind: pa.DataType) -> np.dtype | None:
    """The NumPy type that holds an Arrow type exactly, if there is one."""
    if pa.types.is_decimal(kind):
        return np.dtype("i8") if kind.scale == 0 and kind.precision <= 18 else dtypes.TEXT
    if kind in _TEXTS:
        return dtypes.TEXT
    if kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        return dtypes.BLOB
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if kind == pa.date32() else "M8[ms]")
    if pa.types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        letter = "f" if pa.types.is_floating(kind) else str(kind)[0]
        return np.dtype(f"{letter}{kind.byte_width}")
    return {pa.bool_(): np.dtype(bool), pa.null(): np.dtype("f8")}.get(kind)


def walk(
    path: str, array: pa.Array, above: _Levels = ()
) -> Iterator[tuple[Place, pa.Array, _Levels]]:
    """An array and all that it nests, each with the levels of lists above it."""
    while stored_type(array.type) != array.type:
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array.storage
    place = path, len(above)
    yield place, array, above
    if pa.types.is_struct(array.type):
        for name, field in zip(array_names(array.type.names), array.flatten(), strict=True):
            yield from walk(f"{path}/{name}", field, above)
    elif _is_list(array.type):
        if pa.types.is_map(array.type):
            array = array.cast(pa.list_(array.type.field(0)))
        lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
        yield from walk(path, array.flatten(), (*above, _Lists(place, lengths)))


def _nulls(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def _missing(dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "fMm":
        return np.array("nan" if dtype.kind == "f" else "NaT", dtype)
    return elements.default(dtype)


def _values(array: pa.Array, dtype: np.dtype) -> np.ndarray:
    if array.type in (pa.string_view(), pa.binary_view()):  # Arrow cannot filter these
        array = array.cast(pa.large_string() if array.type in _TEXTS else pa.large_binary())
    if array.null_count:
        values = np.empty(len(array), dtype)
        values[...] = _missing(dtype)
        values[~_nulls(array)] = _values(array.drop_null(), dtype)
        return values
    if pa.types.is_decimal(array.type):
        # Arrow's own cast to integers wrongly refuses decimal32, so whole numbers go through text.
        array = array.cast(pa.large_string())
        array = array if dtype.hasobject else array.cast(pa.int64())
    if dtype.kind in "Mm":
        array = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    if dtype.hasobject:
        array.validate(full=True)  # Parquet readers take a file's word that its text is UTF-8
        return array.to_numpy(zero_copy_only=False).view(dtype)
    return array.to_numpy(zero_copy_only=False).astype(dtype, copy=False)


class Layout:
    """The arrays that some leaves become. `others` has paths that a null mask may not take."""

    def __init__(self, chosen: Mapping[str, Leaf], others: Collection[str]) -> None:
        self._leaves = chosen
        self._dtypes = {(path, leaf.depth): dtype_of(leaf.type) for path, leaf in chosen.items()}
        self._wanted, self._taken = _with_groups(chosen), _with_groups(others)
        self._masks: dict[Place, str] = {}
        self._lengths: dict[Place, set[int]] = {}

    def note_nulls(self, place: Place) -> None:
        if place not in self._masks and place[0] in self._wanted:
            path = f"{place[0]}__{'item_' * place[1]}null"
            while path in self._taken:
                path += "_"
            self._masks[place] = path
            self._taken.add(path)

    def note(self, columns: Mapping[str, pa.Array]) -> None:
        """Learn from one batch."""
        for path, column in columns.items():
            for place, array, above in walk(path, column):
                if array.null_count:
                    self.note_nulls(place)
                if pa.types.is_fixed_size_list(array.type):
                    self._lengths[place] = {array.type.list_size}
                if above and (lengths := above[-1].lengths[above[-1].lengths >= 0]).size:
                    seen = self._lengths.setdefault(above[-1].place, set())
                    seen.update((int(lengths.min()), int(lengths.max())))

    def attributes(self) -> Attributes:
        found: dict[str, dict[str, str]] = {}
        for path, (name, kind, _) in self._leaves.items():
            own = found[path] = {} if path.rpartition("/")[2] == name else {"column_name": name}
            if pa.types.is_timestamp(kind) and kind.tz:
                own["timezone"] = kind.tz
            if pa.types.is_decimal(kind):
                own["column_type"] = f"decimal({kind.precision}, {kind.scale})"
        found |= {mask: {"nulls_of": path[1:]} for (path, _), mask in self._masks.items()}
        return {
            path: {key: Attribute.of(value) for key, value in own.items()}
            for path, own in found.items()
        }

    def convert(self, columns: Mapping[str, pa.Array]) -> Batch:
        batch = {}
        for path, column in columns.items():
            for place, array, above in walk(path, column):
                if (dtype := self._dtypes.get(place)) is not None and not array.type.num_fields:
                    batch[place[0]] = self._nested(_values(array, dtype), above)
                if place in self._masks:
                    batch[self._masks[place]] = self._nested(_nulls(array), above, mask=True)
                elif array.null_count and place[0] in self._wanted:
                    raise pa.ArrowInvalid(f"{place[0][1:]!r} has nulls that were not announced")
        return batch

    def _nested(self, values: np.ndarray, above: _Levels, mask: bool = False) -> np.ndarray:
        """Put flat values back into their lists, the innermost first."""
        for place, lengths in reversed(above):
            seen, inner = self._lengths.get(place, set()), values.shape[1:]
            if len(seen) == 1 and (length := min(seen)):
                values = values.reshape(-1, length, *inner)
                if len(values) < len(lengths):
                    present, values = values, np.empty((len(lengths), length, *inner), values.dtype)
                    values[...] = (
                        True if mask and not values.dtype.hasobject else _missing(values.dtype)
                    )
                    values[lengths >= 0] = present
            else:
                ends = np.cumsum(np.maximum(lengths, 0)).tolist()
                rows = [values[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
                base = np.dtype((values.dtype, inner)) if inner else values.dtype
                values = elements.listed(rows, dtypes.ragged(base))
        return values


def _with_groups(paths: Iterable[str]) -> set[str]:
    return {path.rsplit("/", up)[0] for path in paths for up in range(path.count("/"))}
