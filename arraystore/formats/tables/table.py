"""What every kind of table shares: its interface, its columns' names, and the joining of files."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from arraystore.errors import UsageError, listing, some
from arraystore.model import parts
from arraystore.model.attributes import Attribute
from arraystore.storage.location import Location

Batch = dict[str, np.ndarray]
Attributes = dict[str, dict[str, Attribute]]


class Table:
    """Rows in files. `columns` has the path of each array that they can give."""

    columns: list[str]
    files: list[Location]

    def __init__(self, paths: Sequence[Location], names: Sequence[str] | None) -> None:
        self._paths, self._names = list(paths), names

    def read(self, columns: Sequence[str]) -> tuple[Iterable[Batch], Attributes]:
        """Batches of some columns, at least one, and the attributes of each array in them."""
        if not columns:
            raise UsageError(f"no column of {self._paths[0]} is left to copy")
        batches, attributes = self._read(columns)
        if self._names is not None:
            ends = list(itertools.accumulate(self._lengths()))
            spans = zip(self._names, [0, *ends], ends, strict=False)
            record = parts.as_attributes([parts.Part(*span, {}) for span in spans])
            attributes = {path: own | record for path, own in attributes.items()}
        return batches, attributes

    def _read(self, columns: Sequence[str]) -> tuple[Iterable[Batch], Attributes]:
        raise NotImplementedError

    def _lengths(self) -> list[int]:
        """The number of rows at each path. This is called after `_read`."""
        raise NotImplementedError


def array_names(given: Sequence[str]) -> list[str]:
    """Distinct names that can be part of a path. A name that is fit for that stays as it is."""
    fit = [
        f"column_{number}" if name in ("", ".") else re.sub("[/\0]", "_", name)
        for number, name in enumerate(given, 1)
    ]
    reserved = {name for name, old in zip(fit, given, strict=True) if name == old}
    found: dict[str, None] = {}
    for name, old in zip(fit, given, strict=True):
        chosen, number = name, 1
        while chosen in found or (chosen != old and chosen in reserved):
            number += 1
            chosen = f"{name}_{number}"
        found[chosen] = None
    return list(found)


def check_alike(columns: Sequence[str], files: Sequence[tuple[str, Mapping[str, str]]]) -> None:
    """List every column that the files, each given with its columns' types, disagree on."""
    lines, odd = [], []
    for path in columns:
        holders: dict[str, list[str]] = {}
        for file, types in files:
            holders.setdefault(types.get(path, "absent"), []).append(file)
        if len(holders) > 1:
            odd.append(path[1:])
            found = (f"{kind} in {some(names, 5)}" for kind, names in holders.items())
            lines.append(f"{path[1:]}: {'; '.join(found)}")
    if lines:
        advice = f"Leave out the files that differ, or pass exclude={odd!r} (--exclude for each)."
        raise UsageError(listing("cannot join the tables", lines, advice))
