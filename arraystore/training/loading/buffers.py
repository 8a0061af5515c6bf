"""Reading ahead for fields whose rows are costly one by one, so that each is read once an epoch."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator

import numpy as np

from arraystore.caching import cached_property
from arraystore.indexing.selection import whole_box
from arraystore.model.nodes import ArrayNode
from arraystore.storage import system
from arraystore.training.fields import Sources
from arraystore.training.loading import disk, fetching
from arraystore.training.loading.pools import DecodedRows, Pool
from arraystore.training.reading import Field
from arraystore.training.recycling import Recycler
from arraystore.training.sampling.plan import Piece, Traits
from arraystore.units import MIB
from arraystore.virtual.sparse import SparseRows

_SEQUENTIAL_POOL = 16 * MIB
_RUNS_IN_A_POOL = 256  # with shuffle="blocks", unless that makes a run longer than a MiB
_REMOTE_FIELDS = 8  # at a time
_SCATTERED_WINDOW = 4096  # samples
_DENSE_WINDOWS = 8  # With more in an epoch, fetching the gaps between rows would waste too much.


class Buffering:
    """How each field is read: held whole if it is small, through pools, or a batch at a time.

    A field on a server is never read a batch at a time. If it has no pools of its own it is
    `fetched`: with the pools of other fields, or else for a window of the coming positions, which
    leaves the order as it would be on a disk.

    The size of a ragged row is estimated from a sample. That sets only how many rows a pool has:
    whatever the estimate, an epoch gives each sample once, and a saved state records its pools.
    """

    def __init__(
        self, sources: Sources, traits: Traits, buffer: int, shuffle: bool | str, enabled: bool
    ) -> None:
        self._sources, self._traits, self._buffer, self._shuffle = sources, traits, buffer, shuffle
        self._in_runs = shuffle == "blocks"
        self.held: list[Field] = []
        self.pooled: dict[Field, int] = {}  # the bytes in a row of each, smallest first
        self.fetched: dict[Field, int] = {}  # likewise
        nodes = {
            (number, field): node
            for number, source in enumerate(sources)
            for field, node in enumerate(source.nodes)
        }
        self.remote = {field for field, node in nodes.items() if fetching.is_remote(node)}
        if not enabled or traits.patches:
            return
        row_bytes = {
            field: disk.row_memory(node)
            for field, node in nodes.items()
            if self._in_runs or (node.chunks and node.chunks[0] > 1)
        }
        room = buffer // 8
        for field, size in sorted(row_bytes.items(), key=lambda item: item[1]):
            node = self._node(field)
            height = (node.chunks or (1,))[0]
            if size * node.shape[0] <= room and not node.dtype.hasobject:
                self.held.append(field)
                room -= size * node.shape[0]
            elif self._in_runs or (height * size > disk.CHEAP_CHUNK and height > traits.width):
                self.pooled[field] = size
        others = self.remote.difference(self.held, self.pooled)
        for size, field in sorted(
            (row_bytes.get(f) or disk.row_memory(nodes[f]), f) for f in others
        ):
            node = nodes[field]
            if shuffle and size * node.shape[0] <= room and not node.dtype.hasobject:
                self.held.append(field)
                room -= size * node.shape[0]
            else:
                self.fetched[field] = size

    def _node(self, field: Field) -> ArrayNode:
        return self._sources[field[0]].nodes[field[1]]

    def _edges(self, field: Field) -> np.ndarray:
        """The first row of each run of a pooled field that is read in one piece."""
        node = self._node(field)
        edges = node.chunk_edges()
        if not self._in_runs:
            assert edges is not None
            return edges
        rows = max(1, min(MIB, self._buffer // 2 // _RUNS_IN_A_POOL) // self._sample_bytes)
        rows *= min(self._traits.stride, self._traits.width)
        if edges is None or node.splits_chunks:
            return np.arange(0, node.shape[0], rows)
        return edges[:: max(1, rows // (node.chunks or (1,))[0])]

    def row_edges(self) -> np.ndarray:
        """Where blocks begin, across all sources: at the runs of each one's largest field."""
        largest = {field[0]: field for field in self.pooled}
        found = []
        for number, source in enumerate(self._sources):
            if number in largest:
                edges = self._edges(largest[number])
            else:
                edges = np.arange(0, source.length, max(64, source.length // 4096))
            found.append(self._sources.first_rows[number] + edges[edges < source.length])
        return np.concatenate(found)

    @cached_property
    def _sample_bytes(self) -> int:
        """The memory that a sample takes in a pool, with the row numbers that lead to it."""
        by_source = Counter[int]()
        for (source, _), size in (self.pooled | self.fetched).items():
            by_source[source] += size
        width = self._traits.width
        # Only in a pool, or in order, do neighbouring samples come together and share their rows.
        is_apart = not self.pooled and (self._shuffle or self._traits.unordered)
        rows = width if is_apart else min(self._traits.stride, width)
        return 32 * width + rows * max(by_source.values())

    @property
    def requests_each_row(self) -> bool:
        """Whether small rows of a shuffle lie so far apart in a window that each costs a request."""
        if self.pooled or not self.fetched or self._is_dense:
            return False
        return self._sample_bytes < fetching.REQUEST_BYTES

    @property
    def _is_dense(self) -> bool:
        size = sum(each * self._node(field).shape[0] for field, each in self.fetched.items())
        return size <= _DENSE_WINDOWS * (self._buffer // 2)

    def windows(self, batch_size: int) -> Iterator[int]:
        """How many positions to fetch for, time after time. One is in use while the next is read."""
        most = self._buffer // 2 // self._sample_bytes
        if not self._shuffle or self._sample_bytes >= fetching.REQUEST_BYTES:
            most //= 4  # which fills every connection
        elif not self._is_dense:
            most = min(most, _SCATTERED_WINDOW)
        else:  # The more small rows are fetched together, the more of them share a request.
            batch_size = max(batch_size, most)
        for size in itertools.count():  # small at first, so that the first batch comes soon
            if batch_size << size >= most:
                break
            yield batch_size << size
        yield from itertools.repeat(max(batch_size, most))

    @cached_property
    def _exceeds_memory(self) -> bool:
        """Whether the page cache would lose each run before the next epoch comes back to it."""
        each = (size * self._node(field).shape[0] for field, size in self.pooled.items())
        return sum(each) > system.usable_memory()

    def pool_samples(self, longest_block: int) -> int:
        size = self._buffer // 2  # one pool is in use while the next is read
        if not self._shuffle and not self._traits.unordered:
            size = min(size, max(_SEQUENTIAL_POOL, 8 * longest_block * self._sample_bytes))
        return max(longest_block, size // self._sample_bytes)

    def read_held(self, is_stopped: Callable[[], bool]) -> Pool:
        def read(field: Field) -> Pool:
            node = self._node(field)
            return {} if is_stopped() else {field: DecodedRows(None, _read_whole(node))}

        return self._gathered(read, self.held)

    def _gathered(self, read: Callable[[Field], Pool], fields: list[Field]) -> Pool:
        """Fields on a server are read side by side, so that they share their round trips."""
        most = _REMOTE_FIELDS if self.remote.intersection(fields) else 1
        found = fetching.side_by_side(read, fields, most) if most > 1 else map(read, fields)
        return {field: rows for pool in found for field, rows in pool.items()}

    def _wanted(self, plan: list[Piece], fields: Container[Field]) -> dict[Field, np.ndarray]:
        return {
            field: disk.distinct(piece.read(number).rows.ravel())
            for piece in plan
            for number in range(len(self._sources[piece.source].nodes))
            if (field := (piece.source, number)) in fields
        }

    def announce_pool(self, plan: list[Piece], is_stopped: Callable[[], bool]) -> Pool:
        """For a subclass that reads its own samples, the page cache is the pool."""
        for field, rows in self._wanted(plan, self.pooled.keys() - self.remote).items():
            disk.announce_rows(self._node(field), rows, self._edges(field), is_stopped)
        return {}

    def read_pool(
        self, plan: list[Piece], memory: Recycler, is_stopped: Callable[[], bool]
    ) -> Pool:
        row_bytes = self.pooled | self.fetched
        wanted = self._wanted(plan, row_bytes)
        total = sum(row_bytes[field] * len(rows) for field, rows in wanted.items())

        def read(field: Field) -> Pool:
            if is_stopped():
                return {}
            node, rows, size = self._node(field), wanted[field], row_bytes[field]
            empty = functools.partial(memory.blank, field[1])
            if isinstance(node, SparseRows):
                values = node.sparse_rows(rows)
            elif not len(rows):
                values = node.take(rows)
            elif field in self.remote:
                room = self._buffer // 8 * size * len(rows) // max(1, total)
                values = fetching.read_rows(node, rows, size, room, empty, is_stopped)
            else:
                edges, direct = self._edges(field), self._exceeds_memory
                values = disk.read_rows(node, rows, edges, empty, is_stopped, direct)
            return {field: DecodedRows(rows, values)}

        return self._gathered(read, list(wanted))


def _read_whole(node: ArrayNode) -> np.ndarray:
    if isinstance(node, SparseRows):
        return node.sparse_rows(np.arange(node.shape[0]))
    return node.read_box(whole_box(node.shape))
