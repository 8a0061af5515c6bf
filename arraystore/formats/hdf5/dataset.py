"""An HDF5 dataset, read by the engines where its bytes are plain to us, else by libhdf5."""

import base64
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from h5py import h5d, h5s

from arraystore.caching import cached_property
from arraystore.conventions import netcdf
from arraystore.engines.chunked import Chunked
from arraystore.engines.chunks import ChunkCoder
from arraystore.engines.mapped import Region
from arraystore.errors import ArrayStoreError, StaleError, UnsupportedError
from arraystore.formats import npy
from arraystore.formats.hdf5 import chunks as chunk_index
from arraystore.formats.hdf5 import external, filters, lengths, library, types, values, virtual
from arraystore.formats.hdf5.chunks import ChunkTable, TableSource
from arraystore.formats.hdf5.file import Hdf5File
from arraystore.formats.hdf5.node import Hdf5Node, type_origin
from arraystore.indexing import spans
from arraystore.indexing.selection import (
    Box,
    Selection,
    Shape,
    gather_boxes,
    grid_shape,
    pieces,
    run_shape,
)
from arraystore.model import dtypes, items
from arraystore.model.nodes import ArrayNode, Node
from arraystore.storage.cache import Cache
from arraystore.units import KIB

_tables = Cache()  # by file and dataset, so that a task's own copy of a node finds its table built
_SMALL_TABLE = 4096  # chunks
_READ_COST = 16  # libhdf5 reads a chunk in about the time that it takes to list this many
_MOST_SPANS = 10_000
_checking = threading.local()


class _Facts:
    """What is fixed about a dataset, gathered in one visit to libhdf5."""

    def __init__(self, dataset: Any, file: Hdf5File, name: str) -> None:
        kind, space, creation = dataset.get_type(), dataset.get_space(), dataset.get_create_plist()
        self.element = types.dtype_of(kind)
        self.dtype, self.type_shape = dtypes.split_block(self.element)
        self.null = space.get_simple_extent_type() == h5s.NULL
        self.extent: Shape = (0,) if self.null else space.shape
        if file.live:
            self.extent = file.extents.setdefault(name, self.extent)
        self.shape = self.extent + self.type_shape
        self.limits = () if self.null else space.get_simple_extent_dims(True)
        self.type_origin = type_origin(kind, file)
        if math.prod(filter(None, self.shape)) * self.dtype.itemsize >= 1 << 62:
            raise UnsupportedError(f"its shape {self.shape} is past the limit of 2**62 bytes")
        self.layout, self.filters = creation.get_layout(), filters.pipeline(creation)
        self.chunks: Shape | None = creation.get_chunk() if self.layout == h5d.CHUNKED else None
        self.linked = self.layout == h5d.VIRTUAL or creation.get_external_count() > 0
        self.allocated = self.linked or dataset.get_space_status() != h5d.SPACE_STATUS_NOT_ALLOCATED
        self.declared_fill = None
        if creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            self.declared_fill = values.read(
                lambda memory, image: library.call("H5Pget_fill_value", creation, memory, image),
                kind, self.element, (), file.handle(),
            )  # fmt: skip
        self.fill_time = creation.get_fill_time()
        self.fill, self.uniform_fill = items.default(self.dtype), True
        if self.declared_fill is not None and self.fill_time != h5d.FILL_TIME_NEVER:
            if not dtypes.has_references(self.dtype):  # they would not follow their targets
                self.fill = self.declared_fill.reshape(-1)[:1].reshape(())
            repeated = np.broadcast_to(self.fill, self.declared_fill.shape)
            self.uniform_fill = items.to_bytes(repeated, self.dtype) == items.to_bytes(
                self.declared_fill, self.dtype
            )
        plain = file.direct and not self.linked and not self.dtype.hasobject and self.uniform_fill
        plain = plain and kind == types.memory_type(kind, self.element, writing=False)
        self.offset, self.chain = None, None
        if plain and self.layout == h5d.CONTIGUOUS and self.allocated:
            # The offset counts the user block. Storage of another size would be damage.
            if dataset.get_storage_size() == math.prod(self.extent) * kind.get_size():
                self.offset = dataset.get_offset()
        elif plain and self.chunks and library.filters_partial_chunks(creation):
            listed = chunk_index.can_tabulate(dataset, file.handle().user_block_size)
            self.chain = filters.chain(self.filters, kind.get_size()) if listed else None


class Hdf5Dataset(Hdf5Node, ArrayNode):
    _mapped: Cache | None = None

    @cached_property
    def _facts(self) -> _Facts:
        with library.reading(self.label):
            return _Facts(self.open(), self.file, self.name)

    def __getstate__(self) -> dict[str, Any]:
        if self.file.live:  # the copy must have the same rows
            self.file.extents[self.name] = self.extent
        return super().__getstate__()

    @property
    def extent(self) -> Shape:
        """The shape of the dataspace, which lacks the axes of an array type."""
        return self._facts.extent

    @property
    def relative_storage(self) -> bool:
        facts = self._facts
        return facts.linked and facts.layout != h5d.VIRTUAL and self._external.relative

    @property
    def shape(self) -> Shape:
        return self._facts.shape

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._facts.dtype

    @cached_property
    def null(self) -> bool:  # type: ignore[override]
        return self._facts.null

    @property
    def local(self) -> bool:  # type: ignore[override]
        return self.file.borrowed is not None

    @property
    def chunks(self) -> Shape | None:  # type: ignore[override]
        facts = self._facts
        if facts.layout == h5d.VIRTUAL and not self.problem():
            alike = (s.chunks for s in self._virtual.sources if len(s.extent) == len(facts.extent))
            return next(alike, None)
        return facts.chunks and facts.chunks + facts.type_shape

    @property
    def route(self) -> str:  # type: ignore[override]
        if self._facts.offset is not None:
            return "mapped" if self.file.use_map else "pread"
        return "chunked" if self._facts.chain else "h5py"

    @property
    def fill(self) -> np.ndarray:
        return self._facts.fill

    def region(self) -> Region | None:
        region: Region | None = self._mapped.get(0) if self._mapped is not None else None
        if region is not None and not region.file.changed() and not self.file.flusher:
            return region
        facts = self._facts
        if facts.offset is None:
            return None
        file = self.file.raw()
        region = npy.region_in(file, facts.offset, facts.shape, facts.dtype, self.file.use_map)
        if file.status.st_size < region.end:
            raise file.cut_short(region.end)
        self._mapped = Cache()
        return self._mapped.keep(0, region)

    def _table(self, selection: Selection) -> ChunkTable | None:
        """The table of chunks, unless libhdf5 has so far read fewer than would pay for it."""
        key = self.location, self.file.version, self.name
        table = _tables.get(key, 0)  # until it is built, the number of chunks read without it
        if isinstance(table, ChunkTable):
            return table
        chunks = self._facts.chunks or ()
        # A chunk takes at least 8 bytes of the file, which bounds the table of a sparse dataset.
        entries = min(math.prod(grid_shape(self.extent, chunks)), self.file.stamp[1] // 8)
        if entries > _SMALL_TABLE:
            worth = entries // _READ_COST
            least = math.prod(selection.shape) // math.prod(self.chunks or ())
            touched = itertools.islice(pieces(selection, self.chunks or ()), worth)
            if least < worth and (count := table + sum(1 for _ in touched)) < worth:
                _tables.keep(key, count)
                return None
        with library.reading(self.label):
            table = _tables.get(key)
            if not isinstance(table, ChunkTable):
                table = ChunkTable(self.open(), chunks)
                _tables.keep(key, table, table.nbytes)
        return table

    @cached_property
    def _allocated(self) -> np.ndarray | None:
        """The sorted numbers of the allocated chunks, if they can be told."""
        if self.file.live:
            return None
        with library.reading(self.label):
            return chunk_index.allocated(self.open(), self._facts.chunks or ())

    @cached_property
    def _coder(self) -> ChunkCoder | None:
        facts = self._facts
        return ChunkCoder(self.chunks or (), facts.fill, facts.chain) if facts.chain else None

    def element_sizes(self) -> Iterator[np.ndarray] | None:
        if self._facts.declared_fill is not None:
            return None  # an element that was never written may then have no entry of its own
        with library.reading(self.label):
            return lengths.element_sizes(self.open(), self._facts.element, self.file)

    def read(self, selection: Selection) -> np.ndarray:
        if 0 in selection.shape:
            return np.empty(selection.shape, self.dtype)
        if region := self.region():
            return region.read(selection)
        if self._coder and (table := self._table(selection)):
            source = TableSource(table, self.file.raw(), self.label)
            return Chunked(self.shape, self._coder, source).read(selection)
        if self.file.flusher:
            self.file.raw()
        if problem := self._problem:
            raise type(problem)(f"cannot read {self.label}: {problem}")
        facts = self._facts
        scattered = selection.point_axes and self.dtype.hasobject
        if scattered and not (facts.linked or facts.type_shape or self._has_holes_to_fill):
            return self._read_points(selection)
        grid = self.chunks or run_shape(
            self.shape, self.dtype.itemsize, 1 if self.dtype.hasobject else 16 * KIB
        )
        return gather_boxes(selection, grid, self.dtype, self._read_box)

    def _read_box(self, box: Box) -> np.ndarray:
        rank = len(self._facts.extent)
        if self._reads_own_mappings:
            self.check_unchanged()
            stated = self._facts.declared_fill
            found = self._virtual.read_plain(box, self.fill if stated is None else stated)
        elif self._facts.layout == h5d.VIRTUAL:
            found = self._virtual.read_by_library(box[:rank], self._read_by_library)
        elif self._facts.linked:
            found = self._external.read(box[:rank])
        elif self._has_holes_to_fill:
            found = self._read_around_holes(box[:rank])
        else:
            found = self._read_by_library(box[:rank])
        return found[(slice(None),) * rank + box[rank:]].copy() if box[rank:] else found

    @cached_property
    def _reads_own_mappings(self) -> bool:
        facts = self._facts
        simple = facts.extent and not (facts.type_shape or facts.dtype.hasobject)
        return bool(facts.layout == h5d.VIRTUAL and simple and self._virtual.plain)

    @cached_property
    def _has_holes_to_fill(self) -> bool:
        """libhdf5 cannot fill a hole with a variable-length value unless it may write the file."""
        facts = self._facts
        stated = facts.dtype.hasobject and facts.declared_fill is not None
        return bool(stated and facts.chunks and facts.allocated and not self._has_every_chunk)

    def _read_around_holes(self, box: Box) -> np.ndarray:
        facts, selection = self._facts, Selection.of_box(box)
        chunks, allocated = facts.chunks or (), self._allocated
        if allocated is None:
            return self._read_by_library(box)
        assert facts.declared_fill is not None
        found = np.empty(selection.shape + facts.type_shape, facts.dtype)
        found[...] = facts.declared_fill
        for chunk, inner, outer in pieces(selection, chunks):
            ordinal = np.ravel_multi_index(chunk, grid_shape(facts.extent, chunks))
            if allocated.searchsorted(ordinal) < allocated.searchsorted(ordinal, "right"):
                parts = zip(inner.key, np.multiply(chunk, chunks).tolist(), strict=True)
                part = tuple(slice(at + s.start, at + s.stop, s.step) for s, at in parts)
                found[outer] = self._read_by_library(part)
        return found

    def _read_points(self, selection: Selection) -> np.ndarray:
        """Scattered variable-length elements, in one call and in the order in which they lie."""
        points = selection.coordinates()
        order = np.lexsort(points.T[::-1])
        found = self._read_selected(
            (len(order),), lambda space: space.select_elements(points[order])
        )
        return found[order.argsort()].reshape(selection.shape)

    def _read_by_library(self, box: Box) -> np.ndarray:
        shape = Selection.of_box(box).shape
        starts, steps = tuple(s.start for s in box), tuple(s.step for s in box)
        return self._read_selected(
            shape, lambda space: space.select_hyperslab(starts, shape, steps) if box else None
        )

    def _read_selected(self, shape: Shape, select: Callable[[Any], object]) -> np.ndarray:
        with library.reading(self.label):
            self.file.catch_up()
            facts, handle = self._facts, self.file.handle()
            if facts.linked:  # opened anew each time, so that its other files are closed again
                dataset = handle.open(self.name)
                handle.last = None, None
            else:
                dataset = handle.datasets.get(self.name) or handle.datasets.keep(
                    self.name, self.open(), 1 << 23
                )
            space, block = dataset.get_space(), h5s.create_simple(shape)
            if self.file.live and not all(map(int.__ge__, space.shape, facts.extent)):
                raise StaleError(f"{self.label} has shrunk since it was opened; open it again")
            select(space)

            def transfer(memory: Any, image: np.ndarray) -> None:
                if facts.dtype.hasobject:
                    library.call("H5Dread", dataset, memory, block, space, library.DEFAULT, image)
                else:  # h5py's errors say more
                    dataset.read(block, space, image, memory)

            return values.read(transfer, dataset.get_type(), facts.element, shape, handle)

    @cached_property
    def _virtual(self) -> virtual.Virtual:
        def find(file: Hdf5File, path: str) -> Node:
            return Hdf5Node(file, "/").root().find(path)

        with library.reading(self.label):
            return virtual.Virtual(self.file, self.open(), find)

    @cached_property
    def _external(self) -> external.External:
        with library.reading(self.label):
            return external.External(self.file.place, self.open(), self._facts.element)

    def _other_files(self) -> list[str] | None:
        if self._facts.layout != h5d.VIRTUAL:
            return self._external.paths if self._facts.linked else []
        each = [source.files() for source in self._virtual.sources]
        found = [path for paths in each for path in paths or ()]
        return None if None in each else found + self._virtual.absent

    @cached_property
    def _problem(self) -> ArrayStoreError | None:
        within = vars(_checking).setdefault("datasets", [])
        within.append(self.identity)
        try:
            facts = self._facts
            for number, _, _ in facts.filters:
                if (
                    facts.allocated
                    and not (facts.chain and number < 4)
                    and not filters.available(number)
                ):
                    raise UnsupportedError(
                        f"it needs {filters.name(number)}, which is not installed"
                    )
            if facts.layout == h5d.VIRTUAL:
                if len(within) > virtual.DEEPEST or self.identity in within[:-1]:
                    raise UnsupportedError(
                        "it is a virtual dataset whose sources lead round in a loop"
                    )
                for source in self._virtual.sources:
                    if problem := source.problem():
                        raise UnsupportedError(
                            f"its virtual source {source.label} is unreadable: {problem}"
                        )
                if not self._reads_own_mappings:
                    self._virtual.check_library_agrees()
            self._other_files()
        except ArrayStoreError as error:
            return error
        finally:
            within.pop()
        return None

    def problem(self) -> str | None:
        return str(self._problem) if self._problem else None

    def check_unchanged(self) -> None:
        if self.file.on_disk:
            self.file.raw()

    def check(self) -> None:
        self.check_unchanged()
        self.file.refuse_writer()

    def files(self) -> list[str] | None:
        own, others = super().files(), [] if self._problem else self._other_files()
        return None if own is None or others is None else own + others

    def memmap(self) -> np.ndarray:
        region = self.region()
        return npy.map_region(region, writable=False) if region else super().memmap()

    @cached_property
    def _has_every_chunk(self) -> bool:
        grid = grid_shape(self._facts.extent, self._facts.chunks or ())
        with library.reading(self.label):
            return bool(self.open().get_num_chunks() == math.prod(grid))

    def stored(self) -> tuple[Shape, np.ndarray] | None:
        facts = self._facts
        if not facts.shape or 0 in facts.shape or not facts.uniform_fill or self.file.live:
            return None
        if not facts.allocated:
            return self.chunks or facts.shape, np.zeros((0, len(facts.shape)), np.int64)
        if facts.chunks is None or self._has_every_chunk:
            return None
        if self._allocated is None:  # so all of it is read, and holes are told by their values
            return facts.shape, np.zeros((1, len(facts.shape)), np.int64)
        grid = grid_shape(facts.extent, facts.chunks) + (1,) * len(facts.type_shape)
        places = np.stack(np.unravel_index(self._allocated, grid), axis=1)
        return facts.chunks + facts.type_shape, places

    def stored_bytes(self) -> int | None:
        if self.dtype.hasobject:
            return None  # its elements lie in heaps that the whole file shares
        with library.reading(self.label):
            return int(self.open().get_storage_size())

    def origin(self) -> dict[str, Any]:
        facts = self._facts
        origin = super().origin() | facts.type_origin
        if facts.type_shape:
            origin["type_shape"] = list(facts.type_shape)
        if facts.chunks:
            origin |= {"chunks": list(facts.chunks), "filters": facts.filters}
            origin["maxshape"] = [None if n == h5s.UNLIMITED else n for n in facts.limits]
        if facts.layout == h5d.COMPACT:
            origin["compact"] = True
        if facts.declared_fill is not None:
            origin["fill"] = base64.b64encode(
                items.to_bytes(facts.declared_fill, facts.dtype)
            ).decode()
        origin["fill_time"] = facts.fill_time
        if (stored := self.stored()) is not None:
            ordinals = self._allocated if facts.chunks and len(stored[1]) else None
            allocated = [] if ordinals is None else spans.of_numbers(ordinals)
            origin["allocated"] = allocated if len(allocated) <= _MOST_SPANS else []
        return origin

    def dimension_names(self) -> list[str | None] | None:
        return netcdf.axis_names(self)
