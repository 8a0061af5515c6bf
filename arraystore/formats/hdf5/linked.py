"""Datasets whose data lies in other files: virtual datasets and external storage.

libhdf5 answers with fill values when it cannot open a virtual source, and with zeros past the end
of an external file. So every such file is checked here first.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t

from arraystore.errors import NoSuchFileError, NoSuchMemberError, UnsupportedError
from arraystore.formats.hdf5 import types
from arraystore.formats.hdf5.file import Hdf5File
from arraystore.indexing.selection import (
    Box,
    Selection,
    box_shape,
    chunk_box,
    pieces,
    run_shape,
    strides,
)
from arraystore.model.nodes import ArrayNode, Node
from arraystore.storage import system
from arraystore.storage.files import File
from arraystore.units import MIB

DEEPEST_VIRTUAL = 16


class External:
    """The raw files that hold a dataset. libhdf5 would look for them in the working directory."""

    def __init__(self, file: Hdf5File, dataset: Any, element: np.dtype) -> None:
        if element.hasobject:
            raise UnsupportedError("it keeps variable-length data in external files")
        creation, self._kind = dataset.get_create_plist(), dataset.get_type().copy()
        self._extent, self._element = dataset.shape or (), element
        self._segments: list[tuple[str, int, int]] = []
        self.relative = False
        left = math.prod(self._extent) * self._kind.get_size()
        for name, offset, size in map(creation.get_external, range(creation.get_external_count())):
            size = min(size, left)
            if size:
                path = file.locate(os.fsdecode(name))
                if path is None:
                    raise NoSuchFileError(
                        f"its external file {file.candidates(os.fsdecode(name))[0]} is missing"
                    )
                if os.path.getsize(path) < offset + size:
                    raise File(path).cut_short(offset + size)
                self._segments.append((path, offset, size))
                self.relative |= not os.path.isabs(name)
            left -= size
        self.paths = [path for path, _, _ in self._segments]

    def read(self, box: Box) -> np.ndarray:
        selection, size = Selection.of_box(box), self._kind.get_size()
        out, windows = np.zeros(selection.shape, self._element), run_shape(self._extent, size, MIB)
        memory = types.memory_type(self._kind, self._element, writing=False)
        for chunk, inner, outer in pieces(selection, windows):
            window = chunk_box(chunk, windows, self._extent)
            first = sum(
                s.start * step for s, step in zip(window, strides(self._extent), strict=True)
            )
            count = math.prod(box_shape(window))
            raw = np.zeros(count * max(size, memory.get_size()), np.uint8)
            self._read_bytes(first * size, raw[: count * size])
            h5t.convert(self._kind, memory, count, raw, np.zeros_like(raw))
            out[outer] = np.ndarray(box_shape(window), self._element, raw)[(*inner.key, ...)]
        return out

    def _read_bytes(self, start: int, out: np.ndarray) -> None:
        for path, offset, size in self._segments:
            if start < size and out.size:
                File(path).read_into(offset + start, out[: size - start])
                out = out[size - start :]
            start = max(0, start - size)


def _is_unlimited(space: Any) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5s.UNLIMITED in numbers for numbers in space.get_regular_hyperslab()[2:])


def _spelled(pattern: str, block: int) -> str:
    return "%".join(part.replace("%b", str(block)) for part in pattern.split("%%"))


class Virtual:
    """The sources of a virtual dataset, and the part of it that each supplies."""

    def __init__(self, file: Hdf5File, dataset: Any, find: Callable[[Hdf5File, str], Node]) -> None:
        creation = dataset.get_create_plist()
        self.sources: list[ArrayNode] = []
        self.absent: list[str] = []  # where the next file of a numbered series would appear
        bounds, unlimited = [], 0
        for number in range(
            creation.get_virtual_count() if creation.get_layout() == h5d.VIRTUAL else 0
        ):
            space = creation.get_virtual_vspace(number)
            patterns = creation.get_virtual_filename(number), creation.get_virtual_dsetname(number)
            whole = _is_unlimited(space) or space.get_select_type() == h5s.SEL_ALL
            if not whole and not space.get_select_npoints():
                continue
            for source in self._resolve(file, patterns, find):
                self.sources.append(source)
                unlimited += _is_unlimited(space)
                rank = len(space.shape)
                bounds.append(
                    ((0,) * rank, (1 << 62,) * rank) if whole else space.get_select_bounds()
                )
        self._bounds = np.array(bounds, np.int64).reshape(len(bounds), 2, dataset.rank)
        self._most_open = max(4, system.descriptor_limit() // 4)
        if unlimited > self._most_open:
            raise self._too_many(unlimited)

    def _too_many(self, count: int) -> UnsupportedError:
        return UnsupportedError(
            f"it needs {count} source files open at once; "
            f"raise the limit with 'ulimit -n {4 * count}'"
        )

    def _resolve(
        self, file: Hdf5File, patterns: tuple[str, str], find: Callable[[Hdf5File, str], Node]
    ) -> Iterator[ArrayNode]:
        numbered = any(_spelled(p, 0) != _spelled(p, 1) for p in patterns)
        for block in itertools.count() if numbered else [0]:
            name, path = (_spelled(pattern, block) for pattern in patterns)
            located = file.path if name == "." else file.locate(name)
            try:
                source = located and find(file.sibling(located), path)
            except NoSuchMemberError:
                source = None
            if isinstance(source, ArrayNode):
                yield source
            elif numbered and block:
                self.absent += file.candidates(name)
                return
            else:
                missing = f"{path!r} in {located}" if located else file.candidates(name)[0]
                raise NoSuchFileError(f"its virtual source {missing} is missing")

    def touched(self, box: Box) -> np.ndarray:
        """The numbers of the sources that may supply part of a box."""
        low, high = np.array([(s.start, s.stop) for s in box], np.int64).reshape(-1, 2).T
        return np.flatnonzero(
            ((self._bounds[:, 0] < high) & (self._bounds[:, 1] >= low)).all(axis=1)
        )

    def read(self, box: Box, read_box: Callable[[Box], np.ndarray]) -> np.ndarray:
        """Read a box, in halves if need be, so that libhdf5 never runs out of descriptors."""
        touched = self.touched(box)
        paths = {self.sources[number].location for number in touched}
        if len(paths) <= self._most_open:
            for number in touched:
                self.sources[number].check()
            return read_box(box)
        ranges = [range(s.start, s.stop, s.step) for s in box]
        splittable = [axis for axis, values in enumerate(ranges) if len(values) > 1]
        if not splittable:
            raise self._too_many(len(paths))
        axis = max(splittable, key=lambda a: len(np.unique(self._bounds[touched, 0, a])))
        middle = len(ranges[axis]) // 2
        halves = [
            slice(r[0], r[-1] + 1, r.step) for r in (ranges[axis][:middle], ranges[axis][middle:])
        ]
        return np.concatenate(
            [self.read((*box[:axis], h, *box[axis + 1 :]), read_box) for h in halves], axis
        )
