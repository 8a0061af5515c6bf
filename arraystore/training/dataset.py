"""Aligned arrays as samples."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from arraystore.errors import BadIndexError, UsageError, WrongTypeError
from arraystore.indexing import keys
from arraystore.model import dtypes, parts
from arraystore.model.nodes import ArrayNode
from arraystore.sources.source import as_node, fields_of
from arraystore.sources.tree import Tree
from arraystore.training import batches, casts
from arraystore.training.samples import Samples
from arraystore.units import whole


class Dataset:
    """Sample `i` is row `i` of each field. A valid map-style dataset for PyTorch's `DataLoader`.

    `fields` is a dict or tuple of arrays of one length, a group of such arrays, or one array; samples
    have the same form. `transform` takes a sample and returns the one to use. A dataset pickles by
    reference, and keeps the length that its arrays had when it was made.
    """

    def __init__(self, fields: Any, transform: Callable[[Any], Any] | None = None) -> None:
        self.transform = transform
        self._names: list[Any] | None = None
        self._is_tuple = isinstance(fields, tuple | list)
        if isinstance(fields, dict):
            self._names, nodes = list(fields), list(map(as_node, fields.values()))
        else:
            nodes = list(map(as_node, fields if self._is_tuple else [fields]))
        if (
            nodes
            and self._names is None
            and not self._is_tuple
            and not isinstance(nodes[0], ArrayNode)
        ):
            tree = Tree(nodes[0])
            tree.refuse_unreadable(nodes[0].label)
            found = fields_of(tree)
            self._names, nodes = list(found), list(found.values())
        self._nodes = [node for node in nodes if isinstance(node, ArrayNode) and node.shape]
        labels = self._names or range(len(nodes))
        if odd := [
            label for label, node in zip(labels, nodes, strict=True) if node not in self._nodes
        ]:
            raise WrongTypeError(f"each field must be an array with rows, and {odd} are not")
        lengths = dict(zip(labels, (node.shape[0] for node in self._nodes), strict=True))
        if len(set(lengths.values())) != 1:
            raise UsageError(
                f"a dataset needs fields of one length, and these have the lengths {lengths}"
            )
        length = self._nodes[0].shape[0]
        records = [
            parts.covering(parts.recorded(node.attributes()), length) for node in self._nodes
        ]
        by_names: dict[tuple[str, ...], list[int]] = {}
        for record in records:
            starts = [part.start for part in record]
            if by_names.setdefault(tuple(part.name for part in record), starts) != starts:
                raise UsageError(
                    "the fields have the same parts, but not as many rows in each; see their `parts`"
                )
        edges = {part.start for record in records for part in record}
        self._samples = Samples(tuple(itertools.pairwise([*sorted(edges | {0}), length])))

    def __len__(self) -> int:
        return len(self._samples)

    def _with(self, samples: Samples) -> "Dataset":
        other = copy.copy(self)
        other._samples = samples
        return other

    def split(self, *fractions: float, seed: int = 0, by: str = "row") -> tuple["Dataset", ...]:
        """Divide the samples at random. With `by="part"`, each file or episode stays in one piece."""
        if by not in ("row", "part"):
            raise UsageError(f"by must be 'row' or 'part', not {by!r}")
        divide = self._samples.split_rows if by == "row" else self._samples.split_parts
        return tuple(map(self._with, divide(fractions, whole(seed, "seed", 0))))

    def windows(self, length: int, stride: int = 1) -> "Dataset":
        """Samples of `length` consecutive rows, `stride` apart, that never cross from part to part."""
        return self._with(self._samples.windows(whole(length, "length"), whole(stride, "stride")))

    def rows(self, indices: Any = slice(None)) -> np.ndarray:
        """The row of the arrays at which each of some samples starts."""
        return self._samples.first_rows(self._checked(indices))

    def _checked(self, indices: Any) -> np.ndarray:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(len(self)))
        found = keys.index_array(indices)
        if found.ndim != 1 or found.dtype == bool:
            raise BadIndexError("samples are chosen by an integer, a slice or a list of integers")
        return keys.checked_indices(found, len(self))

    def _columns(
        self, indices: np.ndarray, given: Mapping[int, np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Each field's values for some samples, in one read. `given` has those read already."""
        rows = self._samples.rows(indices)
        flat, columns = rows.reshape(-1), []
        for number, node in enumerate(self._nodes):
            values = given[number] if given and number in given else node.take(flat)
            values = values if rows.ndim == 1 else values.reshape(*rows.shape, *values.shape[1:])
            columns.append(casts.native(values))
        return columns

    def _ragged_ranks(self) -> dict[Any, int]:
        """The rank of a sample of each field that holds ragged numbers, by name, place or None."""
        keys: Any = self._names or (range(len(self._nodes)) if self._is_tuple else [None])
        return {
            key: 1 + len(dtypes.base_of(node.dtype).shape)
            for key, node in zip(keys, self._nodes, strict=True)
            if dtypes.holds(node.dtype) == "ragged" and len(node.shape) == 1
        }

    def _formed(self, fields: Sequence[Any]) -> Any:
        if self._names is not None:
            return dict(zip(self._names, fields, strict=True))
        return tuple(fields) if self._is_tuple else fields[0]

    def _each(self, columns: list[np.ndarray]) -> list[Any]:
        samples = map(self._formed, zip(*map(_elements, columns), strict=True))
        return [self.transform(sample) for sample in samples] if self.transform else list(samples)

    def _batch(self, indices: np.ndarray, given: Mapping[int, np.ndarray] | None = None) -> Any:
        columns = self._columns(indices, given)
        return (
            batches.stacked(self._each(columns))
            if self.transform and len(indices)
            else self._formed(columns)
        )

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Several samples, each field read in one call. PyTorch's `DataLoader` uses this."""
        return self._each(self._columns(self._checked(indices)))

    def __getitem__(self, index: Any) -> Any:
        """One sample; or for a slice or list, a batch with its fields stacked."""
        try:
            number = operator.index(index)
        except TypeError:
            return self._batch(self._checked(index))
        return self._each(self._columns(np.array([keys.checked_index(number, len(self))])))[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<arraystore.Dataset of {len(self)} samples, fields {self._names or len(self._nodes)}>"
        )


def _elements(column: np.ndarray) -> Any:
    if column.dtype == object and column.ndim == 1:
        return [casts.native(item) if isinstance(item, np.ndarray) else item for item in column]
    return column
