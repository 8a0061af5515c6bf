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
from arraystore.formats import dtypes
from arraystore.formats.nodes import ArrayNode
from arraystore.jobs import blocks
from arraystore.jobs.convert import convert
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
class Result:
    """One way of keeping and reading the sample. `rates` has bytes a second, by kind of read."""

    name: str
    options: dict[str, str] | None  # for `convert`; None for the file as it is
    disk_bytes: int
    convert_seconds: float | None = None
    rates: dict[str, float] = field(default_factory=dict)
    spreads: dict[str, float] = field(default_factory=dict)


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
    item_bytes = blocks.item_bytes(node)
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
    notes, caches = _notes(rows, row_bytes), ["warm", "cold"]
    if not all(timing.chill(entrant.subject.path) for entrant in entrants[-2:]):
        notes.append("The page cache cannot be emptied here, so there are no cold figures.")
        caches.remove("cold")
    kinds = list(
        itertools.product(caches, sorted({1, conditions.workers}), readers.patterns(shape))
    )
    for done, (cache, count, pattern) in enumerate(kinds):
        allowed = max(0.0, deadline - time.monotonic()) / (len(kinds) - done)
        found = _race(entrants, pattern, cache == "warm", count, conditions.pool, allowed)
        key = f"{pattern}, {cache}, {count} process{'es' * (count > 1)}"
        for (result, _), rates in zip(entrants, found, strict=True):
            result.rates[key], result.spreads[key] = rates.median * item_bytes, rates.spread
    results = [entrant.result for entrant in entrants]
    return Comparison(
        whole.name, shape, dtypes.show(node.dtype), rows, rows * row_bytes, results, notes
    )


def _as_it_is(node: ArrayNode, sample: Subject, is_hdf5: bool) -> Iterator[_Entrant]:
    stored = round((node.stored_bytes() or 0) * sample.rows / node.shape[0])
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


def _notes(rows: int, row_bytes: int) -> list[str]:
    notes = []
    if rows * row_bytes < 32 * MIB:
        notes.append(
            f"The sample is too small for these figures to mean much: {show_size(rows * row_bytes)} "
            "fits in the CPU's cache, and fixed costs rule conversion times and cold reads."
        )
    if rows < 64:
        notes.append(
            f"With {rows} rows the sample is too small to tell shuffled reads from a scan."
        )
    return notes


def recommend(comparison: Comparison) -> tuple[Result, str]:
    """The store to use for shuffled reads, and why."""
    key = "shuffled, warm, 1 process"
    stores = [result for result in comparison.results if result.options is not None]
    plain, present = stores[0], comparison.results[0]
    worthwhile = [
        result
        for result in stores[1:]
        if result.disk_bytes * 2 <= plain.disk_bytes and "chunks" not in (result.options or {})
    ]
    best = max(worthwhile, key=lambda result: result.rates[key], default=plain)
    if best.rates[key] < max(present.rates[key], 200 * MIB):
        best = plain
    gain = f"shuffled batches at {best.rates[key] / present.rates[key]:.1f} times the speed of {present.name}"
    if best is plain:
        return best, f"{gain}; no codec halves the size and stays fast"
    return (
        best,
        f"{gain}, in {best.disk_bytes / plain.disk_bytes:.0%} of the disk that memmap needs",
    )
