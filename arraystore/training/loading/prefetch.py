"""Make one epoch's batches ahead of the training loop, and hand them over in order."""

import functools
import inspect
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from arraystore.engines import threads
from arraystore.training import batches
from arraystore.training.dataset import Dataset
from arraystore.training.loading.background import Task, Threads
from arraystore.training.loading.buffers import (
    Buffering,
    DecodedRows,
    Decoder,
    PlannedBatch,
    plan_batches,
)

if TYPE_CHECKING:
    from arraystore.training.loading.processes import WorkerProcesses


def takes_generator(transform: Callable[..., Any]) -> str | None:
    """How a transform wants a generator: by the "name" `rng`, in second "place", or not at all."""
    try:
        parameters = list(inspect.signature(transform).parameters.values())
    except (TypeError, ValueError):
        return None
    if any(p.name == "rng" and p.kind != p.POSITIONAL_ONLY for p in parameters[1:]):
        return "name"
    needed = [
        p
        for p in parameters
        if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    return "place" if len(needed) == 2 else None


@dataclass
class BatchBuilder:
    """Turns sample numbers into a batch. This is what goes to worker processes."""

    dataset: Dataset
    pad: Any
    transform: Callable[..., Any] | None
    key: tuple[int, ...]

    def __post_init__(self) -> None:
        self._generator = self.transform and takes_generator(self.transform)
        ragged = self.dataset.transform or any(node.dtype.hasobject for node in self.dataset._nodes)
        self._ranks = self.dataset._ragged_ranks()
        self._pads = self.pad is not None and bool(ragged)

    def __call__(self, position: int, indices: np.ndarray, given: dict[int, np.ndarray]) -> Any:
        batch = self.dataset._batch(indices, given)
        if self._pads:
            batch = batches.padded(batch, self.pad, self._ranks)
        if self.transform is None:
            return batch
        if not self._generator:
            return self.transform(batch)
        rng = np.random.default_rng([*self.key, position])
        return (
            self.transform(batch, rng=rng)
            if self._generator == "name"
            else self.transform(batch, rng)
        )


class PrefetchLimits(NamedTuple):
    """How many threads build batches, and how far ahead of the loop."""

    workers: int
    ahead: int  # tasks in hand or done, and not yet delivered
    batches_in_a_task: int = 1


@dataclass
class Prefetcher:
    builder: BatchBuilder
    buffering: Buffering
    finish: Callable[[Any], Any] | None
    in_processes: bool
    limits: PrefetchLimits

    def __post_init__(self) -> None:
        self._decoder = Decoder(self.builder.dataset._nodes)
        self._threads = Threads(self.limits.workers, "loader")
        self._processes: WorkerProcesses | None = None
        self._owner = os.getpid()

    def run(self, segments: Iterator[tuple[int, np.ndarray]], batch_size: int) -> Iterator[Any]:
        """Yield the batches. Call `close` afterwards, whatever happens."""
        limits, samples = self.limits, self.builder.dataset._samples
        if self.in_processes:
            from arraystore.training.loading.processes import WorkerProcesses

            self._processes = WorkerProcesses(self.builder, limits.workers)
        held = self._decoder.start(self.buffering.held, None) if self.buffering.held else None
        plan = plan_batches(segments, batch_size, self.buffering, samples, self._decoder)
        if not limits.workers:
            yield from (self._build(planned, held) for planned in plan)
            return
        sizes = itertools.chain([1], itertools.repeat(limits.batches_in_a_task))
        groups = itertools.takewhile(bool, (list(itertools.islice(plan, size)) for size in sizes))
        tasks = (self._threads.start(functools.partial(self._build_group, g, held)) for g in groups)
        pending = deque(itertools.islice(tasks, limits.ahead))
        while pending:
            ready = deque(pending.popleft().result())
            pending.extend(itertools.islice(tasks, 1))
            while ready:
                yield ready.popleft()

    def close(self) -> None:
        """End every thread and process of this pass. A call that was interrupted can be repeated."""
        if os.getpid() != self._owner:
            return  # a forked child has a copy of this object, and none of its workers
        self._threads.stop()
        if self._processes is not None:
            self._processes.kill()
        self._decoder.thread.close()
        self._threads.close()
        if self._processes is not None:
            self._processes.close()

    def _build_group(self, group: list[PlannedBatch], held: Task[DecodedRows] | None) -> list[Any]:
        return [self._build(planned, held) for planned in group if not self._threads.stopped]

    def _build(self, planned: PlannedBatch, held: Task[DecodedRows] | None) -> Any:
        stretches, samples = planned.stretches, self.builder.dataset._samples
        indices = (
            stretches[0][0] if len(stretches) == 1 else np.concatenate([s for s, _ in stretches])
        )
        given = held.result().pick(samples.rows(indices).ravel()) if held else {}
        picked = [pool.result().pick(samples.rows(s).ravel()) for s, pool in stretches if pool]
        for number in picked[0] if picked else ():
            found = [each[number] for each in picked]
            given[number] = found[0] if len(found) == 1 else np.concatenate(found)
        # To reach a worker process is to wait for whichever thread is talking to it.
        make = self.builder if not self._processes or threads.holds_h5py_lock() else self._processes
        batch = make(planned.position, indices, given)
        return self.finish(batch) if self.finish else batch
