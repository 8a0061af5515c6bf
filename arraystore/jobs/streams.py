"""Batches of rows whose number is not known in advance."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from arraystore.errors import UsageError, WrongTypeError
from arraystore.formats import dtypes, items
from arraystore.formats.attributes import Attribute
from arraystore.formats.memory import Growing, MemoryGroup, in_memory
from arraystore.formats.nodes import Node, split_path
from arraystore.indexing.selection import blank

Batch = dict[str, np.ndarray]  # by path; a lone array has the path "/"


def as_batch(value: Any, axis: int = 0) -> Batch:
    """An array, or a dict of arrays that are equally long along `axis`."""
    fields = value if isinstance(value, Mapping) else {"/": value}
    batch = {}
    for name, field in fields.items():
        if not isinstance(name, str) or field is None or isinstance(field, Mapping):
            raise WrongTypeError(
                f"expected an array or a dict of arrays by name, not {value!r:.80}"
            )
        values = in_memory(field)
        if values.ndim <= axis:
            raise UsageError(
                f"{_called(name)} has shape {values.shape}, with no axis {axis} to join along"
            )
        batch["/" + "/".join(split_path(name))] = (
            values.astype(object) if values.dtype.kind == "U" else values
        )
    lengths = {
        name: values.shape[axis] for name, values in zip(fields, batch.values(), strict=True)
    }
    if len(set(lengths.values())) != 1:
        raise UsageError(
            f"the arrays of a batch must be equally long, and these are not: {lengths}"
        )
    return batch


def _called(path: str) -> str:
    return "the array" if path == "/" else repr(path.lstrip("/"))


def as_root(fields: Mapping[str, Node]) -> Node:
    return fields["/"] if list(fields) == ["/"] else MemoryGroup.of(fields)


class Stream:
    """Batches that must all be like the first one that has rows."""

    def __init__(
        self,
        batches: Iterable[Any],
        attributes: Mapping[str, Mapping[str, Attribute]] | None = None,
    ) -> None:
        self._rest = map(self._checked, batches)
        first = None
        for first in self._rest:
            if len(next(iter(first.values()))):
                break
        if first is None:
            raise UsageError("the source gave no batch, so there is no shape or type to store")
        self._first = [first]
        self.fields: dict[str, Growing] = {}
        for path, values in first.items():
            dtype = dtypes.inferred(values)
            size = items.mean_size(values[:256], dtype)
            self.fields[path] = Growing(
                (0, *values.shape[1:]), dtype, size, (attributes or {}).get(path)
            )
        self.root = as_root(self.fields)
        self.length = 0

    @staticmethod
    def _checked(batch: Any) -> Batch:
        if isinstance(batch, tuple) and any(hasattr(field, "shape") for field in batch):
            raise WrongTypeError(
                "name the arrays of a batch: yield a dict, such as {'x': x, 'y': y}"
            )
        return as_batch(batch)

    def blocks(self, heights: Mapping[str, int]) -> Iterator[tuple[str, int, np.ndarray]]:
        """Regroup the rows of some fields: the path, first row and own copy of each block."""
        pending: dict[str, list[np.ndarray]] = {path: [] for path in heights}
        for number, batch in enumerate(itertools.chain([self._first.pop()], self._rest)):
            if batch.keys() != self.fields.keys():
                raise UsageError(
                    f"batch {number} has the fields {list(batch)}, not {list(self.fields)}"
                )
            count = len(next(iter(batch.values())))
            for path, height in heights.items() if count else ():
                values, done = _conformed(batch[path], self.fields[path], number, path), 0
                while done < count:
                    filled = (self.length + done) % height
                    if not filled:
                        pending[path] = [
                            blank((height, *values.shape[1:]), self.fields[path].dtype)
                        ]
                    some = values[done : done + height - filled]
                    pending[path][0][filled : filled + len(some)] = some
                    done += len(some)
                    if filled + len(some) == height:
                        yield path, self.length + done - height, pending[path].pop()
            self.length += count
        for path, height in heights.items():
            if rest := self.length % height:
                yield path, self.length - rest, pending[path][0][:rest]


def _conformed(values: np.ndarray, field: Growing, number: int, path: str) -> np.ndarray:
    """A later batch's values, if the first batch's type holds them exactly."""
    where = f"{_called(path)} in batch {number}"
    if values.shape[1:] != field.shape[1:]:
        if dtypes.holds(field.dtype) != "ragged" or values.dtype.hasobject:
            raise UsageError(f"{where} has rows of shape {values.shape[1:]}, not {field.shape[1:]}")
        values = items.as_array(
            values, field.dtype, len(field.shape)
        )  # rows that happen to be even
    if dtypes.holds(field.dtype) == "ragged":
        base = dtypes.split_block(dtypes.base_of(field.dtype))[0]
        rows = [
            row if base.hasobject else _exactly(np.array(row), base, where) for row in values.flat
        ]
        return items.objects(rows, values.shape)
    return values if field.dtype.hasobject else _exactly(values, field.dtype, where)


def _exactly(values: np.ndarray, dtype: np.dtype, where: str) -> np.ndarray:
    if values.dtype == dtype or not values.size:
        return values
    numbers = values.dtype.kind in "biuf" and dtype.kind in "biuf"
    if numbers or values.dtype.kind == dtype.kind != "V":
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
            same = not items.differing(values, cast.astype(values.dtype), any_nan=True).any()
        if same and not (numbers and ((cast < 0) != (values < 0)).any()):
            return cast
    raise UsageError(
        f"{where} has type {values.dtype}, with values that the first batch's {dtype} cannot hold"
    )
