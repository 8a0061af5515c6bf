"""Copy any source into a store, a `.npy` file or an HDF5 file."""

import os
from collections.abc import Mapping
from typing import Any

from arraystore.errors import ExistsError, UsageError, naming
from arraystore.formats import detect
from arraystore.formats.chunking import Chunks
from arraystore.formats.memory import MemoryGroup
from arraystore.formats.nodes import ArrayNode
from arraystore.group import wrap
from arraystore.jobs import destination, staging
from arraystore.jobs.budget import Budget
from arraystore.jobs.copying import run_copy
from arraystore.jobs.job import Inputs, Job, digest
from arraystore.jobs.plan import Plan
from arraystore.jobs.run import Runner
from arraystore.jobs.sinks.base import Sink
from arraystore.jobs.sinks.npy import NpySink
from arraystore.jobs.sinks.store import StoreSink
from arraystore.jobs.sources import Source
from arraystore.jobs.tree import Choice, Patterns, Tree

Path = str | os.PathLike[str]


def convert(
    source: Any,
    dest: Path,
    *,
    format: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    join: str | None = None,
    chunks: Chunks = None,
    compression: str | None = None,
    csv: Mapping[str, Any] | None = None,
    follow_external: bool = False,
    overwrite: bool = False,
    executor: Any = None,
    workers: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> Any:
    """Copy `source` into a store, or a plain file if `dest` ends in `.npy`, and return it opened.

    `source` is a path, a list or pattern of paths to join, a `Group` or `Array`, an h5py object,
    any sliceable array, a dict of these, or an iterator of batches. `format` is "memmap", or
    "zarr" if `chunks` or `compression` is given.

    The destination appears whole or not at all. If it is a finished conversion of the same
    unchanged files with the same options, it is returned as it is.
    """
    path = detect.path_of(dest)
    sink = store_sink(path, format, chunks, compression)
    given = Source(source, Choice(include, exclude), join, follow_external, csv)
    copy(given, sink, Job(path, overwrite, Budget.of(executor, workers, memory), progress))
    return wrap(detect.open_path(path))


def export(
    source: Any,
    dest: Path,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    join: str | None = None,
    chunks: Chunks = None,
    compression: str | None = None,
    csv: Mapping[str, Any] | None = None,
    follow_external: bool = False,
    overwrite: bool = False,
    executor: Any = None,
    workers: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> Any:
    """Copy `source`, which is anything that `convert` takes, into an HDF5 file, and return it opened.

    Datasets get back their original types, chunks and filters, unless `chunks` or `compression`
    says otherwise. A filter that could change values is dropped, with a warning.
    """
    from arraystore.jobs.sinks.hdf5 import Hdf5Sink

    path, sink = detect.path_of(dest), Hdf5Sink(chunks, compression)
    given = Source(source, Choice(include, exclude), join, follow_external, csv)
    copy(given, sink, Job(path, overwrite, Budget.of(executor, workers, memory), progress))
    return wrap(detect.open_path(path))


def store_sink(dest: str, format: str | None, chunks: Chunks, compression: str | None) -> Sink:
    if dest.lower().endswith((".h5", ".hdf5")):
        raise UsageError(
            f"{dest} is named like an HDF5 file, and convert writes stores; use export"
        )
    return (NpySink if dest.lower().endswith(".npy") else StoreSink)(format, chunks, compression)


def in_group(tree: Tree) -> Tree:
    """An HDF5 file's root is a group, so a lone array goes in one, under its name or as "data"."""
    node = tree.root.node
    if not isinstance(node, ArrayNode):
        return tree
    return Tree(
        MemoryGroup.of({node.name.rpartition("/")[2] or tree.root.origin.get("name", "data"): node})
    )


def prepare(source: Source, sink: Sink, job: Job) -> tuple[Plan, Inputs]:
    """Survey the source and plan the copy, refusing whatever is sure to fail."""
    tree = source.survey()
    inputs = Inputs(source.files(tree))
    destination.check_apart(
        job.dest, [*(inputs.paths or ()), *(item.node.location for item in tree.items)]
    )
    if not sink.writes_in_workers:
        tree = in_group(tree)
    elif isinstance(tree.root.node, ArrayNode) and (name := tree.root.node.name.rpartition("/")[2]):
        tree.root.origin["name"] = name
    return Plan(tree, sink, job.budget), inputs


def copy(source: Source, sink: Sink, job: Job) -> None:
    dest = job.dest
    destination.check_place(dest)
    destination.check_apart(dest, source.paths)

    def is_done(inputs: Inputs) -> bool:
        mark = inputs.fingerprint(source.recipe, sink.options)
        return (
            not job.overwrite
            and sink.options is not None
            and mark is not None
            and mark == destination.made_from(dest)
        )

    # A conversion that needed no files but those named is recognised without opening them.
    named = (
        sorted(set(source.paths))
        if source.paths and all(map(os.path.isfile, source.paths))
        else None
    )
    if os.path.lexists(dest) and is_done(Inputs(named)):
        _clear_leftovers(dest)
        return
    if sink.options is None or job.overwrite:
        destination.check_replaceable(dest, job.overwrite)
    plan, inputs = prepare(source, sink, job)
    mark = inputs.fingerprint(source.recipe, sink.options)

    def build(runner: Runner, work: str) -> tuple[str, list[str]]:
        with naming(dest):
            return f"{work}/out", run_copy(
                plan, runner, f"{work}/out", f"{work}/scratch", mark, source.stream
            )

    def is_needed() -> bool:
        if not os.path.lexists(dest) or job.overwrite:
            return True
        if is_done(inputs):
            return False
        stale = destination.made_from(dest) and sink.options is not None
        destination.check_replaceable(
            dest, False, ", made from another source or with other options" if stale else ""
        )
        return True

    if not is_needed():
        _clear_leftovers(dest)
        return
    with staging.claim(dest) as claimed:
        if is_needed():
            resumable = mark is not None and sink.writes_in_workers
            try:
                job.carry_out(
                    claimed,
                    inputs,
                    digest(mark, plan.recipe()) if resumable else None,
                    plan.needs().disk_certain,
                    build,
                )
            except ExistsError:
                if not is_done(inputs):  # else a job on another host has just made the same
                    raise


def _clear_leftovers(dest: str) -> None:
    """Remove what a job that was killed right after publishing left behind, if we may."""
    if os.path.isdir(staging.directory_for(dest)) and os.access(os.path.dirname(dest), os.W_OK):
        with staging.claim(dest):
            pass
