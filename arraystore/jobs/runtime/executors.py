"""Start tasks on threads, processes, any executor or a Dask cluster."""

import functools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, TypeVar

from arraystore.engines import decoded, threads
from arraystore.errors import UsageError, WorkerLostError, portable
from arraystore.jobs.runtime import h5py_lock
from arraystore.jobs.runtime.budget import Budget, is_dask_client
from arraystore.jobs.runtime.fence import Fence
from arraystore.jobs.runtime.tasks import Task, TaskResult
from arraystore.storage.location import sync_all

T = TypeVar("T")
SECONDS_WITHOUT_WORKERS = 120
SECONDS_AFTER_INTERRUPT = 3


def is_patient(error: BaseException | None) -> bool:
    """Whether to wait as long as running tasks take. Ctrl-C must work on one that never ends."""
    return error is None or isinstance(error, Exception)


def wait_for(running: "list[Future[Any]]", patient: bool) -> bool:
    """Say whether all have ended."""
    return not wait(running, None if patient else SECONDS_AFTER_INTERRUPT).not_done


def run_now(call: Callable[[], T]) -> "Future[T]":
    """Call on this thread, and give the outcome as another thread would have."""
    future: Future[T] = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


def _feasible(budget: Budget) -> Budget:
    """A daemonic process, such as a pool's worker, may have no children, so it uses threads."""
    if budget.executor == "processes" and multiprocessing.current_process().daemon:
        return replace(budget, executor="threads")
    return budget


def _run_here(task: Task) -> TaskResult:
    # The job has a task on every core already, and its budget has no room for a cache.
    with threads.helped_by(None), decoded.bypassed():
        return task.function(*task.arguments)


def _run_elsewhere(pickled: bytes, sync: bool, resumable: bool, fence: Fence) -> TaskResult:
    try:
        with fence.passed():
            done = _run_here(pickle.loads(pickled))
            if sync:  # only the host that wrote a file can flush it
                sync_all([*done.paths, *(done.scratch if resumable else ())])
        return done
    except Exception as error:
        raise portable(error) from error.__cause__


def _prepare_process(parent: int) -> None:
    """Leave Ctrl-C to the job's own process, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


class Pool:
    """One job's use of an executor. What it starts it also stops; a user's own is left running."""

    def __init__(self, budget: Budget, resumable: bool) -> None:
        self._budget, self._resumable, self._fence = _feasible(budget), resumable, Fence()
        self._threads = ThreadPoolExecutor(budget.workers + budget.spare_threads, "arraystore-job")
        self._last_seen: float | None = None
        self._remote: Any = None
        self._has_delegated = False
        self.check_alive()

    def _remote_executor(self) -> Any:
        executor = self._budget.executor
        if self._remote is None and executor == "processes":
            import loky

            single = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
            self._remote = loky.ProcessPoolExecutor(
                self._budget.workers,
                initializer=_prepare_process,
                initargs=(os.getpid(),),
                env={name: os.environ.get(name, value) for name, value in single.items()},
            )
        elif self._remote is None:
            self._remote = (
                executor.get_executor(pure=False) if is_dask_client(executor) else executor
            )
        return self._remote

    def submit(self, task: Task) -> "Future[TaskResult]":
        if not h5py_lock.may_delegate():
            return run_now(functools.partial(_run_here, task))
        self._has_delegated = True
        with h5py_lock.lent():  # since starting a thread or a process waits for it
            return self._delegate(task)

    def _delegate(self, task: Task) -> "Future[TaskResult]":
        executor = self._budget.executor
        if task.local or executor in (None, "threads"):
            return self._threads.submit(_run_here, task)
        if isinstance(executor, ThreadPoolExecutor):
            return executor.submit(_run_here, task)
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(task)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"cannot send the work to other processes ({error}); use executor='threads', or "
                "keep open files and locks out of the function"
            ) from error
        start = self._remote_executor().submit
        sync = executor != "processes"
        return self.guarded(
            functools.partial(start, _run_elsewhere, pickled, sync, self._resumable, self._fence)
        )

    @staticmethod
    def guarded(call: Callable[[], T]) -> T:
        """Report each executor's own way of saying that a worker died as one error."""
        try:
            return call()
        except Exception as error:
            if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
                raise WorkerLostError(
                    f"a worker process died, perhaps for lack of memory; nothing was published: {error}"
                ) from error
            raise

    def check_alive(self) -> None:
        """Dask waits for ever once all its workers are gone. A cluster yet to get any may."""
        client, now = self._budget.executor, time.monotonic()
        if not is_dask_client(client) or not h5py_lock.may_delegate():
            return
        if client.status != "running":
            raise WorkerLostError("the Dask client has lost its scheduler")
        with h5py_lock.lent():
            workers = client.nthreads()
        if workers:
            self._last_seen = now
        elif self._last_seen is not None and now - self._last_seen > SECONDS_WITHOUT_WORKERS:
            raise WorkerLostError(
                f"the Dask cluster has had no workers for {SECONDS_WITHOUT_WORKERS} s"
            )

    def close(self, unfinished: "list[Future[TaskResult]]", patient: bool) -> None:
        """Drop the tasks that have not begun and wait for the rest, so that none writes later."""
        if not self._has_delegated:
            return
        with h5py_lock.lent():
            if self._remote is not None and self._budget.executor == "processes":
                # Before any cancelling: loky fails on a cancelled future, and then kills no worker.
                self._remote.shutdown(wait=True, kill_workers=bool(unfinished))
            running = [future for future in unfinished if not future.cancel()]
            if unfinished and is_dask_client(self._budget.executor):
                limit = None if patient else SECONDS_AFTER_INTERRUPT
                self._fence.close(self._budget.executor, limit)
            self._threads.shutdown(wait_for(running, patient), cancel_futures=True)
