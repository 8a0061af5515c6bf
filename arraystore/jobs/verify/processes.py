"""Share tasks between the calling thread and, if they take long enough, other processes.

libhdf5 decodes under one lock and zarr-python under the GIL, so threads would not help. The caller
works from the start and gives tasks only to processes that are ready, so it never waits for one
to start. It works alone where it may not have children or must not wait for another thread.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

from arraystore.engines.threads import holds_h5py_lock
from arraystore.jobs.runtime.budget import Budget
from arraystore.jobs.runtime.executors import Pool
from arraystore.jobs.runtime.tasks import Task, TaskResult
from arraystore.units import MIB

PROCESS_MEMORY = 96 * MIB  # An interpreter that has loaded NumPy, h5py and zarr-python.
SECONDS_ALONE = 0.05  # The caller times this much work before it estimates the rest.
SECONDS_WORTH_SHARING = 1.5
_QUEUED = 3  # Enough tasks to keep a process busy while the caller does one itself.


class Shareable(NamedTuple):
    """A task as the caller runs it, and a way to make one that another process can run."""

    task: Task
    portable: Callable[[], Task] | None


def affordable(budget: Budget) -> Budget:
    """The workers, the caller among them, that can be had, and the memory left for their blocks."""
    # While the caller holds h5py's lock, the threads that serve a pool could block on it.
    alone = multiprocessing.current_process().daemon or holds_h5py_lock()
    others = 0 if alone else min(budget.workers - 1, budget.memory // (2 * PROCESS_MEMORY))
    return replace(budget, workers=others + 1, memory=budget.memory - others * PROCESS_MEMORY)


def share(
    tasks: Iterable[Shareable],
    count: int,
    budget: Budget,
    accept: Callable[[Task, TaskResult], None],
) -> None:
    """Run `count` tasks within an `affordable` budget. No process outlives the call."""
    others: _Processes | None = None
    start = time.monotonic()
    try:
        for finished, (task, portable) in enumerate(tasks, 1):
            if others and portable and others.has_room():
                others.submit(portable())
                continue
            accept(task, task.function(*task.arguments))
            spent = time.monotonic() - start
            slow = spent * (count - finished) / finished >= SECONDS_WORTH_SHARING
            if not others and portable and budget.workers > 1 and slow and spent >= SECONDS_ALONE:
                others = _Processes(replace(budget, workers=budget.workers - 1), accept)
        if others:
            others.finish()
    finally:
        if others:
            others.close()


def _load_libraries() -> TaskResult:
    import zarr  # noqa: F401

    return TaskResult()


class _Processes:
    def __init__(self, budget: Budget, accept: Callable[[Task, TaskResult], None]) -> None:
        self._pool = Pool(replace(budget, executor="processes"), resumable=False)
        self._accept, self._most = accept, _QUEUED * budget.workers
        self._running: dict[Future[TaskResult], Task] = {}
        self._started = self._pool.submit(Task("", _load_libraries, (), 0, 0))

    def has_room(self) -> bool:
        self._collect()
        ready = self._started.done() and self._started.exception() is None
        return ready and len(self._running) < self._most

    def submit(self, task: Task) -> None:
        self._running[self._pool.submit(task)] = task._replace(arguments=())

    def _collect(self) -> None:
        for future in [future for future in self._running if future.done()]:
            self._accept(self._running.pop(future), self._pool.guarded(future.result))

    def finish(self) -> None:
        wait(self._running)
        self._collect()

    def close(self) -> None:
        # The processes only read, so listing a task as unfinished, which kills them, loses nothing
        # and saves waiting for their interpreters to shut down.
        self._pool.close([self._started, *self._running], patient=False)
