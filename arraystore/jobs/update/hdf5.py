"""Update an HDF5 file.

The file is first compared with the source, and is not touched if they agree. The changes then go
into a clone that is renamed over it, so a kill leaves the old file or the new. In place they go
into the file itself, and HDF5 has no journal: a kill can leave any part of it unreadable.
"""

import errno
from contextlib import suppress

import numpy as np

from arraystore.errors import StaleError, StorageError, naming, warn
from arraystore.formats import detect
from arraystore.formats.chunking import Chunks
from arraystore.formats.hdf5 import filters
from arraystore.formats.hdf5.datasets.dataset import Hdf5Dataset
from arraystore.jobs.copy.transfer import run_copy
from arraystore.jobs.publish import clone
from arraystore.jobs.publish.job import Inputs, Job
from arraystore.jobs.runtime.runner import Runner
from arraystore.jobs.update.comparison import Comparison
from arraystore.jobs.update.hdf5_sink import UpdateSink
from arraystore.jobs.update.matching import Match
from arraystore.jobs.update.spooling import spool
from arraystore.jobs.update.surveying import survey
from arraystore.model import dtypes
from arraystore.model.nodes import GroupNode
from arraystore.model.origin import only
from arraystore.sources.source import Source
from arraystore.sources.tree import TreeObject
from arraystore.storage import signatures
from arraystore.storage.location import Location, sync_all
from arraystore.virtual.memory import MemoryArray

_LARGEST_OLD_ATTRIBUTE = 60_000  # bytes; the oldest format has 64 KiB for one and its description
_SUIT_ANY_TYPE = (
    filters.DEFLATE,
    filters.SHUFFLE,
    filters.FLETCHER32,
    filters.ZSTD,
    filters.BLOSC,
    filters.LZF,
)


class _UnchangedError(Exception):
    """Leaves `clone.replacing` without a file to put in place."""


class FileUpdate:
    """`named` is the file's path as the user gave it, beside which its external links are sought."""

    def __init__(
        self,
        source: Source,
        job: Job,
        named: Location,
        chunks: Chunks,
        compression: str | None,
    ) -> None:
        self._source, self._job, self._storage = source, job, (chunks, compression)
        self._named = named

    def through_clone(self) -> None:
        dest, job = self._job.dest, self._job
        with (
            suppress(_UnchangedError),
            clone.replacing(dest) as path,
            Runner(job.budget, show=job.progress) as runner,
            naming(dest),
        ):
            scratch = path.parent / "scratch"
            sink, found = UpdateSink(*self._storage, in_place=False), self._compare(runner, scratch)
            if found is None:
                raise _UnchangedError
            plan = sink.plan(found.match, found.cells, found.attributes, job.budget)
            _clone(dest, path)
            run_copy(plan, runner, path, scratch, None, found.stream)
            self._inputs.check_unchanged()

    def in_place(self) -> None:
        dest, job = self._job.dest, self._job
        with (
            dest.claim() as claimed,
            Runner(job.budget, show=job.progress) as runner,
            naming(dest),
        ):
            claimed.adopt(None)
            scratch, taken = claimed.work / "scratch", signatures.take([dest])[0]
            clone.check_changeable(dest, taken)
            sink, found = UpdateSink(*self._storage, in_place=True), self._compare(runner, scratch)
            if found is None:
                return
            written = [item for item in found.tree.arrays if item not in found.match.kept]
            entangled = [item for item in (*written, *found.cells) if _may_read(item, dest)]
            spool(found.tree, entangled, runner, scratch / "entangled", found.stream)
            plan = sink.plan(found.match, found.cells, found.attributes, job.budget)
            self._inputs.check_unchanged()
            others = Inputs([path for path in self._inputs.paths or () if path != dest])
            clone.check_changeable(dest, taken)
            try:
                sync_all(run_copy(plan, runner, dest, scratch, None))
            except BaseException as error:
                error.add_note(f"{dest} was being updated in place, and may be partly changed")
                raise
            try:
                others.check_unchanged()
            except StaleError:
                raise StaleError(
                    f"the source changed while it was being read, so {dest} may hold a mixture of "
                    "its old and new values; run the update again"
                ) from None

    def _compare(self, runner: Runner, scratch: Location) -> Comparison | None:
        """What is to be changed, or None if nothing is."""
        follow_external = self._source.follow_external
        root = detect.open_path(self._job.dest, self._named, follow_external=follow_external)
        assert isinstance(root, GroupNode)
        tree, self._inputs = survey(self._source, root, in_hdf5=True)
        found = Comparison(tree, self._source.stream, root, True, runner, scratch)
        for item in list(found.cells):
            old = found.match.kept[item]
            assert isinstance(old, Hdf5Dataset)
            if old.metadata.linked and not found.match.is_foreign(old):
                warn(
                    f"{item.path} becomes an ordinary dataset: it was virtual or had external "
                    "storage, and an update does not write into the files that hold its values"
                )
                found.supersede(item)
        if not found.settle():
            self._inputs.check_unchanged()
            return None
        _follow_the_file(found.match)
        return found


def _clone(dest: Location, path: Location) -> None:
    try:
        with naming(dest):
            dest.clone(path)
    except StorageError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.add_note("update='in-place' (--update=in-place) needs no room for a copy")
        raise


def _may_read(item: TreeObject, dest: Location) -> bool:
    """Whether reading an array may touch the file. Following its references always does."""
    node = item.array
    if dtypes.has_references(node.dtype):
        return True
    if isinstance(node, MemoryArray) and isinstance(node.data, np.ndarray):
        owner: object = node.data
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        return not isinstance(owner, np.ndarray)  # it may be a mapping of the file
    return dest in (node.files() or [dest])


def _follow_the_file(match: Match) -> None:
    """Let new objects track creation order as their group does, and keep their predecessor's filters."""
    for placement in match.placements:
        origin, waiting = placement.group.origin(), [] if placement.is_link else [placement.member]
        for item in waiting:
            assert isinstance(item, TreeObject)
            orders = ["ordered_attributes", *["ordered"] * isinstance(item.node, GroupNode)]
            item.origin = only(origin, *orders) | item.origin
            sizes = (getattr(a.typed().values, "nbytes", 0) for a in item.attributes.values())
            if max(sizes, default=0) > _LARGEST_OLD_ATTRIBUTE // 2:
                item.origin["ordered_attributes"] = True  # which brings a header that has no limit
            waiting += [member for name, member in item.members.items() if item.owns(name)]
    for item, old in match.succeeded.items():
        if not item.is_from_hdf5 and not item.array.dtype.hasobject and not old.problem():
            steps = old.origin().get("filters", ())
            item.origin["filters"] = [step for step in steps if step[0] in _SUIT_ANY_TYPE]
