"""Run tasks within the budget, and record in the journal those whose output is on the disk."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from types import TracebackType

from arraystore.jobs.runtime import h5py_lock, progress
from arraystore.jobs.runtime.budget import Budget
from arraystore.jobs.runtime.executors import Pool, is_patient
from arraystore.jobs.runtime.journal import Journal
from arraystore.jobs.runtime.tasks import Task, TaskResult

Accept = Callable[[Task, TaskResult], object]


class Runner:
    """Holds a job's workers from one stage to the next.

    With `in_order`, results are accepted in the order of their tasks. One that waits for an earlier
    one still counts against the budget.
    """

    def __init__(
        self,
        budget: Budget,
        journal: Journal | None = None,
        show: bool = False,
        in_order: bool = False,
    ) -> None:
        self.budget, self.journal, self._show, self._in_order = budget, journal, show, in_order
        self._pool = Pool(budget, resumable=journal is not None and journal.resumable)
        self._running: dict[Future[TaskResult], Task] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._pool.close(list(self._running), is_patient(error))
        if error is not None and self.journal is not None:
            for future, task in self._running.items():
                if future.done() and not future.cancelled() and future.exception() is None:
                    self.journal.add(task, future.result())
            self.journal.abandon(is_patient(error))

    def run(
        self, title: str, tasks: Iterable[Task], total: int | None, accept: Accept | None = None
    ) -> None:
        """Run one stage. `accept` sees every result, even of a task that an earlier run finished."""
        with progress.bar(self._show, title, total) as advance:

            def finished(task: Task, done: TaskResult) -> None:
                if accept:
                    accept(task, done)
                advance(task.size)

            for task in tasks:
                if self.journal is not None and task.key in self.journal.finished:
                    finished(task, TaskResult(note=self.journal.finished[task.key]))
                    continue
                while self._running and not self._has_room(task):
                    self._collect(finished)
                # The arguments may be large, and the executor keeps them for as long as it must.
                future = self._pool.submit(task)
                self._running[future] = task._replace(arguments=())
                if future.done():  # as when it ran on this thread
                    self._collect(finished)
            while self._running:
                self._collect(finished)

    def _has_room(self, task: Task) -> bool:
        held = sum(other.cost for other in self._running.values())
        return (
            len(self._running) < 4 * self.budget.workers and held + task.cost <= self.budget.memory
        )

    def _ready(self) -> "set[Future[TaskResult]]":
        """The tasks that have ended, after a short wait if there are none."""
        watched = list(self._running)[: 1 if self._in_order else None]
        if ready := {future for future in watched if future.done()}:
            return ready
        with h5py_lock.lent():
            return wait(watched, 0.25, FIRST_COMPLETED).done

    def _collect(self, finished: Accept) -> None:
        checked = time.monotonic()
        while not (ready := self._ready()):
            if self.journal is not None:
                self.journal.checkpoint()
            if time.monotonic() - checked > 2:
                self._pool.check_alive()
                checked = time.monotonic()
        for future in [future for future in self._running if future in ready]:
            task, done = self._running.pop(future), self._pool.guarded(future.result)
            finished(task, done)
            if self.journal is not None:
                self.journal.add(task, done)
        if self.journal is not None:
            self.journal.checkpoint()
