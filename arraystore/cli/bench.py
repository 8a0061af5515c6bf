"""The `bench` command."""

import contextlib
import dataclasses
import json
import math
import os
import shlex
import tempfile
from collections.abc import Iterator
from typing import Any

import click

from arraystore.bench import compare
from arraystore.bench import plot as plotting
from arraystore.bench.compare import Comparison, Conditions
from arraystore.bench.readers import Subject
from arraystore.cli.table import printable, table
from arraystore.engines import system
from arraystore.errors import UsageError, listing, naming
from arraystore.formats import detect, dtypes
from arraystore.jobs import blocks, destination
from arraystore.jobs.choice import Choice
from arraystore.jobs.tree import Item, Tree
from arraystore.units import parse_size, show_size, whole


def _chosen(path: str, include: tuple[str, ...], follow_external: bool) -> list[Item]:
    choice = Choice(include)
    tree = Tree(detect.open_path(path, follow_external=follow_external), choice)
    choice.check_used(path)
    usable = [
        i
        for i in tree.arrays
        if i.array.shape and 0 not in i.array.shape and not dtypes.has_references(i.array.dtype)
    ]
    if tree.problems and (include or not usable):
        raise UsageError(
            listing(f"cannot read {path}", [": ".join(each) for each in tree.problems])
        )
    if not usable:
        raise UsageError(f"{path} has no array with rows to measure")
    return usable if include else [max(usable, key=_data_bytes)]


def _data_bytes(item: Item) -> float:
    return math.prod(item.array.shape) * blocks.item_bytes(item.array)


@contextlib.contextmanager
def _processes(count: int) -> Iterator[Any]:
    import loky

    pool = loky.ProcessPoolExecutor(count)
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


def run(
    file: str, include: tuple[str, ...], sample: str, seconds: float, workers: int | None,
    directory: str | None, as_json: bool, plot: str | None, follow_external: bool,
) -> None:  # fmt: skip
    path, size = detect.path_of(file), parse_size(sample, "sample")
    workers = whole(max(2, min(4, system.usable_cpus())) if workers is None else workers, "workers")
    if plot:
        plotting.check_available()
        destination.check_place(detect.path_of(plot))
        destination.check_apart(detect.path_of(plot), [path])
    items, is_hdf5 = _chosen(path, include, follow_external), detect.kind_of(path) == "hdf5"
    if directory is None and os.access(os.path.dirname(path), os.W_OK):
        directory = os.path.dirname(path)  # the same disk, so that cold reads compare fairly
    with naming(directory or path):
        scratch = tempfile.TemporaryDirectory(prefix=".arraystore-bench-", dir=directory)
    with scratch, _processes(workers) as pool:
        share = Conditions(size // len(items), seconds / len(items), scratch.name, pool, workers)
        found = [
            compare.compare(item.array, Subject(path, item.path, follow_external), is_hdf5, share)
            for item in items
        ]
    advice = [_advice(file, comparison, bool(include), follow_external) for comparison in found]
    if as_json:
        records = [
            dataclasses.asdict(c) | {"recommendation": a}
            for c, a in zip(found, advice, strict=True)
        ]
        click.echo(json.dumps({"file": file, "datasets": records}, indent=2))
    else:
        click.echo("\n\n".join(map(_report, found, advice)))
    if plot:
        panels = {
            f"{printable(c.dataset)}: {kind}": {
                result.name: result.rates[kind] / 1e6 for result in c.results
            }
            for c in found[:4]
            for kind in c.results[0].rates
        }
        plotting.draw(
            panels, plot, "MB/s", 3 if len(found[0].shape) > 1 else 2, marked=advice[0]["format"]
        )


def _advice(
    file: str, comparison: Comparison, alone: bool, follow_external: bool
) -> dict[str, str]:
    best, reason = compare.recommend(comparison)
    source = f"./{file}" if file.startswith("-") else file
    stem = os.path.splitext(os.path.basename(file.rstrip("/")))[0].lstrip("-")
    dest = f"{stem}-converted.zarr" if os.path.lexists(f"{stem}.zarr") else f"{stem}.zarr"
    words = ["arraystore", "convert", source, dest]
    words += [word for name, value in (best.options or {}).items() for word in (f"--{name}", value)]
    words += [f"--include={comparison.dataset[1:]}"] * (alone and comparison.dataset != "/")
    return {
        "format": best.name,
        "reason": reason,
        "command": shlex.join(words + ["--follow-external"] * follow_external),
    }


def _report(comparison: Comparison, advice: dict[str, str]) -> str:
    results = comparison.results
    rows = [
        ["", *(result.name for result in results)],
        ["size on disk", *(show_size(r.disk_bytes) for r in results)],
        ["conversion", *(f"{r.convert_seconds:.2f} s" if r.options else "-" for r in results)],
    ]
    for kind in results[0].rates:
        rates = (result.rates[kind] / 1e6 for result in results)
        rows.append([f"{kind}, MB/s", *(f"{r:,.0f}" if r >= 10 else f"{r:.2g}" for r in rates)])
    return "\n".join(
        [
            f"{printable(comparison.dataset)} {comparison.shape} {comparison.dtype}: the first "
            f"{comparison.sample_rows} rows, {show_size(comparison.sample_bytes)}.",
            "All formats gave the same values.\n",
            table(rows, range(1, len(results) + 1)) + "\n",
            *comparison.notes,
            f"Recommended: {advice['format']}: {advice['reason']}.",
            f"  {printable(advice['command'])}",
        ]
    )
