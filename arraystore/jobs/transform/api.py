"""Apply a function to an array that is larger than memory, block by block."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from arraystore.array import Array
from arraystore.errors import UsageError, WrongTypeError
from arraystore.formats import detect
from arraystore.formats.chunking import Chunks
from arraystore.group import Group, wrap
from arraystore.jobs.copy.api import Path
from arraystore.jobs.copy.conversion import survey
from arraystore.jobs.publish import destination
from arraystore.jobs.publish.job import Job
from arraystore.jobs.runtime.budget import Budget, default_memory
from arraystore.jobs.transform.output import Output, path_of
from arraystore.jobs.transform.splitting import Grid, as_ratio
from arraystore.jobs.transform.stages import Transform
from arraystore.sources.source import Source, fields_of
from arraystore.sources.tree import Tree
from arraystore.units import checked_int


def transform(
    func: Callable[[Any], Any],
    source: Any,
    dest: Path | Array | Group,
    *,
    split_axis: int = 0,
    overlap: int = 0,
    ratio: float | Fraction | tuple[int, int] | None = None,
    block: int | None = None,
    key: str | None = None,
    format: str | None = None,
    chunks: Chunks = None,
    compression: str | None = None,
    overwrite: bool = False,
    executor: Any = "threads",
    workers: int | None = None,
    memory: int | str | None = None,
    progress: bool = False,
) -> Any:
    """Call `func` on blocks cut along `split_axis`, join the results along it, and return `dest` opened.

    `source` is an array, or a dict or group of aligned arrays, which `func` then gets as a dict. It
    may return either, with any type, other axes and length. Each block comes with `overlap` more on
    both sides, which is trimmed from the result. `ratio` is the output's length over the input's,
    such as 1/400. `dest` is a store, a `.npy` or HDF5 file, or with `overwrite` the source itself.
    A killed job resumes only if it is given the same `key`, which stands for the function.
    """
    if not callable(func):
        raise WrongTypeError(
            f"transform(func, source, dest) needs a function first, not {func!r:.60}"
        )
    path = path_of(dest)
    job = Job(path, overwrite, Budget.of(executor, workers, memory), progress)
    output = Output(path, format, chunks, compression)
    path.check_place()
    destination.check_replaceable(path, overwrite)
    given = Source(source)
    tree, inputs = survey(given)
    if given.stream is not None:
        raise WrongTypeError("transform needs arrays that it can slice; convert this source first")
    arrays = [item.array for item in tree.arrays]
    output.take_source(tree, inputs)
    overlap = checked_int(overlap, "overlap", 0)
    factor = as_ratio(1 if ratio is None else ratio) if overlap or ratio is not None else None
    block_memory = default_memory() if memory is None else job.budget.memory
    grid = Grid.plan(arrays, _checked_axis(tree, split_axis), overlap, factor, block, block_memory)
    run = Transform(func, fields_of(tree), grid, job.budget, output)
    options = given.recipe, key, grid, format, chunks, compression, job.budget.largest_block
    with path.claim() as claimed:
        destination.check_replaceable(path, overwrite)
        fingerprint = None if key is None else inputs.fingerprint(*options)
        job.carry_out(
            claimed, inputs, fingerprint, sum(t.nbytes for t in run.tiles.values()), run.build
        )
    return wrap(detect.open_path(path))


def _checked_axis(tree: Tree, axis: int) -> int:
    shapes = {item.path[1:] or "the source": item.array.shape for item in tree.arrays}
    rank = min(map(len, shapes.values()), default=0)
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise UsageError(f"cannot split along axis {axis!r}: the shapes are {shapes}")
    if axis < 0 and rank != max(map(len, shapes.values())):
        raise UsageError(f"split_axis={axis} is a different axis in each of {shapes}; count from 0")
    if len({shape[axis] for shape in shapes.values()}) > 1:
        raise UsageError(
            f"the arrays must be equally long along axis {axis}, and are not: {shapes}"
        )
    return int(axis) % rank
