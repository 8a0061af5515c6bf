"""Try each format on a sample of one array."""

import functools
import itertools
import math
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from arraystore.array import Array
from arraystore.bench import readers, timing
from arraystore.bench.readers import Subject
from arraystore.errors import DamagedError, UsageError
from arraystore.jobs.copy.api import convert
from arraystore.model import dtypes, sizes
from arraystore.model.nodes import ArrayNode
from arraystore.units import MIB, show_size

_STORES: dict[str, dict[str, str]] = {
    "memmap": {"format": "memmap"},
    "zarr, zstd": {"format": "zarr"},
    "zarr, blosc": {"format": "zarr", "compression": "blosc"},
    "zarr, blosc-zstd": {"format": "zarr", "compression": "blosc-zstd:1"},
}
_BY_COLUMNS = {"zarr, zstd, columns": {"format": "zarr", "chunks": "columns"}}
_ROUNDS = 3


@dataclass
class Rate:
    """The speed of one kind of read. `spread` is None if there was time for one round only."""

    pattern: str
    cache: str
    processes: int
    bytes_per_second: float
    spread: float | None

    @property
    def kind(self) -> str:
        return (
            f"{self.pattern}, {self.cache}, {self.processes} process{'es' * (self.processes > 1)}"
        )


@dataclass
class Result:
    """One way of keeping and reading the sample. Its first rate is for warm, shuffled batches."""

    name: str
    options: dict[str, str] | None  # for `convert`; None for the file as it is
    stored_bytes: int | None  # None where the file does not say
    convert_seconds: float | None = None
    rates: list[Rate] = field(default_factory=list)

    @property
    def shuffled(self) -> float:
        return self.rates[0].bytes_per_second


@dataclass
class Comparison:
    dataset: str
    shape: tuple[int, ...]
    dtype: str
    sample_rows: int
    sample_bytes: int
    results: list[Result]
    notes: list[str]


@dataclass
class Conditions:
    """What each array's comparison may use."""

    size: int  # the most bytes to sample, from the start of the array
    seconds: float
    directory: str
    pool: Executor
    workers: int


class _Entrant(NamedTuple):
    result: Result
    subject: Subject


def compare(node: ArrayNode, whole: Subject, is_hdf5: bool, conditions: Conditions) -> Comparison:
    """Measure every way of keeping a sample of `node`, which `whole` says how to open."""
    deadline, shape = time.monotonic() + conditions.seconds, node.shape
    item_bytes = sizes.item_bytes(node)
    row_bytes = max(1, round(math.prod(shape[1:]) * item_bytes))
    if row_bytes > 4 * conditions.size:
        raise UsageError(
            f"one row of {node.label} has {show_size(row_bytes)}; pass a larger --sample"
        )
    rows = max(1, min(shape[0], conditions.size // row_bytes))
    sample = whole._replace(rows=rows, row_bytes=row_bytes)
    entrants = [*_as_it_is(node, sample, is_hdf5), *_converted(node, sample, conditions.directory)]
    if len({readers.checksum(entrant.subject, node.dtype) for entrant in entrants}) > 1:
        raise DamagedError(
            f"the formats gave different values for {node.label}; please report this"
        )
    notes, caches = _notes(node, rows, row_bytes), ["warm", "cold"]
    if not all(timing.chill(entrant.subject.path) for entrant in entrants[-2:]):
        notes.append("The page cache cannot be emptied here, so there are no cold figures.")
        caches.remove("cold")
    kinds = list(
        itertools.product(caches, sorted({1, conditions.workers}), readers.patterns(shape))
    )
    for done, (cache, count, pattern) in enumerate(kinds):
        allowed = max(0.0, deadline - time.monotonic()) / (len(kinds) - done)
        found = _race(entrants, pattern, cache == "warm", count, conditions.pool, allowed)
        for (result, _), rates in zip(entrants, found, strict=True):
            spread = rates.spread if len(rates.runs) > 1 else None
            result.rates.append(Rate(pattern, cache, count, rates.median * item_bytes, spread))
    results = [entrant.result for entrant in entrants]
    return Comparison(
        whole.name, shape, dtypes.show(node.dtype), rows, rows * row_bytes, results, notes
    )


def _as_it_is(node: ArrayNode, sample: Subject, is_hdf5: bool) -> Iterator[_Entrant]:
    stored = node.stored_bytes()
    stored = stored and round(stored * sample.rows / node.shape[0])
    # h5py cannot read raw types, and swaps the bytes of ragged big-endian numbers.
    readable = bool(node.dtype.kind != "V" or node.dtype.names)
    readable &= dtypes.holds(node.dtype) != "ragged" or dtypes.base_of(node.dtype).isnative
    if is_hdf5 and readable and "type_shape" not in node.origin():
        yield _Entrant(Result("h5py", None, stored), sample._replace(through_h5py=True))
    yield _Entrant(Result("arraystore, in place", None, stored), sample)


def _converted(node: ArrayNode, sample: Subject, directory: str) -> Iterator[_Entrant]:
    is_tall = len(node.shape) == 2 and sample.rows > 4 * node.shape[1]
    for number, (name, options) in enumerate((_STORES | (_BY_COLUMNS if is_tall else {})).items()):
        path = f"{directory}/{number}"
        shutil.rmtree(path, ignore_errors=True)
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about references that lead out of the sample
            made = convert(Array(node).lazy[: sample.rows], path, **options)  # type: ignore[arg-type]
        took = time.perf_counter() - start
        result = Result(name, options, made._node.stored_bytes(), took)
        yield _Entrant(result, Subject(path, "/", False, sample.rows, sample.row_bytes))


def _race(
    entrants: list[_Entrant], pattern: str, warm: bool, count: int, pool: Executor, seconds: float
) -> list[timing.Timing]:
    """The elements a second that `count` processes read together, for each entrant and round."""
    each_run = min(0.25, seconds / (2 * _ROUNDS * len(entrants)))
    rates = {entrant.result.name: timing.Timing([]) for entrant in entrants}

    def prepare(entrant: _Entrant, repeat: int) -> Callable[[], None]:
        if not warm:
            timing.chill(entrant.subject.path)
        elif not repeat and pattern == "shuffled" and count == 1:  # the first race of all
            readers.read(entrant.subject, "scan", 5, False, 0)
        read = functools.partial(readers.read, entrant.subject, pattern, each_run, warm)
        seeds = range(repeat * count, (repeat + 1) * count)
        run = pool.map if count > 1 else map
        return lambda: rates[entrant.result.name].runs.append(sum(run(read, seeds)))

    contestants = {entrant.result.name: functools.partial(prepare, entrant) for entrant in entrants}
    timing.race(contestants, _ROUNDS, seconds * 0.6)
    return list(rates.values())


def _notes(node: ArrayNode, rows: int, row_bytes: int) -> list[str]:
    notes = []
    if rows * row_bytes < 32 * MIB:
        notes.append(
            f"The sample is too small for these figures to mean much: {show_size(rows * row_bytes)} "
            "fits in the CPU's cache, and fixed costs rule conversion times and cold reads."
        )
    if rows < 64:
        notes.append(
            "The sample is too small, at under 64 rows, to tell shuffled reads from a scan."
        )
    if rows < node.shape[0] and node.stored() is not None:
        notes.append("Parts of the array were never written, so the sample may be unlike the rest.")
    return notes
