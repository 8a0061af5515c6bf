"""Try each format on a sample of one array."""

import functools
import math
import shutil
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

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


def compare(
    node: ArrayNode,
    subject: Subject,
    is_hdf5: bool,
    size: int,
    seconds: float,
    directory: str,
    pool: Executor | None,
    workers: int,
) -> Comparison:
    """Measure for about `seconds`, on at most `size` bytes from the start of the array."""
    item_bytes, shape = blocks.item_bytes(node), node.shape
    row_bytes = max(1, round(math.prod(shape[1:]) * item_bytes))
    rows = max(1, min(shape[0], size // row_bytes))
    if row_bytes > 4 * size:
        raise UsageError(
            f"one row of {node.label} has {show_size(row_bytes)}; pass a larger --sample"
        )
    subject, sample, deadline = (
        subject._replace(rows=rows),
        Array(node).lazy[:rows],
        time.monotonic() + seconds,
    )
    stored = round((node.stored_bytes() or 0) * rows / shape[0])
    entrants = [(Result("arraystore, in place", None, stored), subject)]
    # h5py cannot read raw types, and swaps the bytes of ragged big-endian numbers.
    readable = bool(node.dtype.kind != "V" or node.dtype.names)
    readable &= dtypes.holds(node.dtype) != "ragged" or dtypes.base_of(node.dtype).isnative
    if is_hdf5 and readable and "type_shape" not in node.origin():
        entrants.insert(0, (Result("h5py", None, stored), subject._replace(through_h5py=True)))
    by_columns = _BY_COLUMNS if len(shape) == 2 and rows > 4 * shape[1] else {}
    for number, (name, options) in enumerate((_STORES | by_columns).items()):
        path = f"{directory}/{number}"
        shutil.rmtree(path, ignore_errors=True)
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about references that lead out of the sample
            convert(sample, path, **options)  # type: ignore[arg-type]
        took, disk = (
            time.perf_counter() - start,
            Subject(path, "/", rows).open()._node.stored_bytes(),
        )
        entrants.append((Result(name, options, disk, took), Subject(path, "/", rows)))
    if len({readers.checksum(each, row_bytes, node.dtype) for _, each in entrants}) > 1:
        raise DamagedError(
            f"the formats gave different values for {node.label}; please report this"
        )

    notes = _notes(rows, row_bytes)
    patterns = [name for name in readers.PATTERNS if name != "columns" or len(shape) > 1]
    caches = (
        ["warm", "cold"] if all(timing.chill(each.path) for _, each in entrants[-2:]) else ["warm"]
    )
    if len(caches) == 1:
        notes.append("The page cache cannot be emptied here, so there are no cold figures.")
    kinds = [(p, cache, n) for cache in caches for n in sorted({1, workers}) for p in patterns]
    for done, (pattern, cache, count) in enumerate(kinds):
        allowed = max(0.0, deadline - time.monotonic()) / (len(kinds) - done)
        each_run = min(0.25, allowed / (2 * _ROUNDS * len(entrants)))
        rates: dict[str, list[float]] = {result.name: [] for result, _ in entrants}

        def contestant(
            name: str,
            each: Subject,
            repeat: int,
            kind: tuple = (pattern, cache, count, each_run, rates),
        ) -> Callable[[], None]:
            pattern, cache, count, each_run, rates = kind
            if cache == "cold":
                timing.chill(each.path)
            elif not repeat and pattern == "shuffled" and count == 1:
                readers.read(each, "scan", row_bytes, 0, 5, warm=False)
            calls = [
                (each, pattern, row_bytes, repeat * count + i, each_run, cache == "warm")
                for i in range(count)
            ]
            run = pool.map if pool and count > 1 else map
            return lambda: rates[name].append(
                sum(run(readers.read, *zip(*calls, strict=True))) * item_bytes
            )

        timing.race(
            {r.name: functools.partial(contestant, r.name, each) for r, each in entrants},
            _ROUNDS,
            allowed * 0.6,
        )
        for result, _ in entrants:
            key = f"{pattern}, {cache}, {count} process{'es' * (count > 1)}"
            result.rates[key] = statistics.median(rates[result.name])
            result.spreads[key] = timing.Timing(rates[result.name]).spread
    return Comparison(
        subject.name,
        shape,
        dtypes.show(node.dtype),
        rows,
        rows * row_bytes,
        [r for r, _ in entrants],
        notes,
    )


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
