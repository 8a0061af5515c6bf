"""The job behind `convert` and `export`: its sink, its plan, and whether it has been done already."""

import os
from contextlib import suppress

from arraystore.errors import ExistsError, StorageError, UsageError, naming
from arraystore.formats.chunking import Chunks
from arraystore.formats.tables.finding import suffix_of
from arraystore.jobs.copy.transfer import run_copy
from arraystore.jobs.planning.plan import Plan
from arraystore.jobs.publish import destination
from arraystore.jobs.publish.job import Inputs, Job, digest
from arraystore.jobs.runtime.runner import Runner
from arraystore.jobs.sinks.base import Sink
from arraystore.jobs.sinks.npy import NpySink
from arraystore.jobs.sinks.store import StoreSink
from arraystore.model.nodes import ArrayNode
from arraystore.sources.source import Source
from arraystore.sources.tree import Tree
from arraystore.storage import staging
from arraystore.virtual.memory import MemoryGroup


def store_sink(dest: str, format: str | None, chunks: Chunks, compression: str | None) -> Sink:
    _refuse_table_name(dest)
    if dest.lower().endswith((".h5", ".hdf5")):
        raise UsageError(
            f"{dest} is named like an HDF5 file, and convert writes stores; use export"
        )
    return (NpySink if dest.lower().endswith(".npy") else StoreSink)(format, chunks, compression)


def hdf5_sink(dest: str, chunks: Chunks, compression: str | None) -> Sink:
    from arraystore.jobs.sinks.hdf5 import Hdf5Sink  # which loads h5py

    _refuse_table_name(dest)
    if dest.lower().endswith((".zarr", ".npy")):
        raise UsageError(f"export writes HDF5, and {dest} is not named like that; use convert")
    return Hdf5Sink(chunks, compression)


def _refuse_table_name(dest: str) -> None:
    if suffix_of(dest) is not None:
        raise UsageError(
            f"{dest} is named like a table, and arraystore writes only stores, .npy and HDF5 files"
        )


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
    """Copy the source to the job's destination, unless that is the very same conversion already."""
    dest = job.dest
    destination.check_place(dest)
    destination.check_apart(dest, source.paths)
    if sink.options is None or job.overwrite:
        destination.check_replaceable(dest, job.overwrite)
    elif os.path.lexists(dest) and _is_made(job, _mark(source, sink, _named_inputs(source))):
        _clear_leftovers(dest)
        return
    plan, inputs = prepare(source, sink, job)
    mark = _mark(source, sink, inputs)
    if not _is_needed(job, mark):
        _clear_leftovers(dest)
        return

    def build(runner: Runner, work: str) -> tuple[str, list[str]]:
        out = f"{work}/out"
        with naming(dest):
            return out, run_copy(plan, runner, out, f"{work}/scratch", mark, source.stream)

    fingerprint = digest(mark, plan.recipe()) if mark and sink.writes_in_workers else None
    with staging.claim(dest) as claimed:
        try:
            if _is_needed(job, mark):  # the job that we waited for may have made it
                job.carry_out(claimed, inputs, fingerprint, plan.needs().disk_certain, build)
        except ExistsError:
            if not _is_made(job, mark):  # else a job on another host has just made the same
                raise


def _named_inputs(source: Source) -> Inputs:
    """The files that the user named. Most conversions read no others, and are known by these."""
    only_files = source.paths and all(map(os.path.isfile, source.paths))
    return Inputs(sorted(set(source.paths)) if only_files else None)


def _mark(source: Source, sink: Sink, inputs: Inputs) -> str | None:
    """What a finished conversion is recognised by, if it can be."""
    return None if sink.options is None else inputs.fingerprint(source.recipe, sink.options)


def _is_made(job: Job, mark: str | None) -> bool:
    return not job.overwrite and mark is not None and mark == destination.made_from(job.dest)


def _is_needed(job: Job, mark: str | None) -> bool:
    """Whether there is anything to do. Raises if something else is in the way."""
    if job.overwrite or not os.path.lexists(job.dest):
        return True
    if _is_made(job, mark):
        return False
    outdated = mark is not None and destination.made_from(job.dest) is not None
    note = ", made from another source or with other options" if outdated else ""
    destination.check_replaceable(job.dest, False, note)
    return True


def _clear_leftovers(dest: str) -> None:
    """Remove what a job that was killed right after publishing left behind, if we may."""
    if os.path.isdir(staging.directory_for(dest)):
        with suppress(StorageError):
            staging.clear(dest)
