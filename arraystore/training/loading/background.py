"""Threads that work ahead of the training loop.

`ThreadPoolExecutor` does not serve here for two reasons. Its futures can only be waited for, and a
caller that holds h5py's lock must do the work itself. And Ctrl-C can leave a future's condition
locked, after which its thread never ends. Only locks and queues written in C are used here.
"""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from arraystore.engines import threads

T = TypeVar("T")


class Task(Generic[T]):
    """A call whose result is kept. If no thread was given it, the first to ask makes the call."""

    _value: T

    def __init__(self, call: Callable[[], T]) -> None:
        self._call: Callable[[], T] | None = call
        self._error: BaseException | None = None
        self.busy = threading.Lock()  # held from when a thread is given the task until it is done

    def run(self) -> None:
        if call := self._call:
            try:
                self._value = call()
            except BaseException as error:
                self._error = error
            self._call = None

    def result(self) -> T:
        if threads.holds_h5py_lock():
            # The thread that has this task may be waiting for that lock, so do not wait for it.
            self.run()
        else:
            with self.busy:
                self.run()
        if self._error is not None:
            raise self._error
        return self._value


class Threads:
    """Up to `count` threads that take tasks in order. With `helped`, each read uses all cores."""

    def __init__(self, count: int, name: str, *, helped: bool = False) -> None:
        self._count, self._name, self._helped = count, f"arraystore-{name}", helped
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._owner = os.getpid()
        self.stopped = False  # which long tasks look at, so as to end early
        _running.add(self)

    def start(self, call: Callable[[], T]) -> Task[T]:
        task = Task(call)
        if self._count and not threads.holds_h5py_lock():
            if len(self._threads) < self._count:
                self._threads.append(threading.Thread(None, self._serve, self._name, daemon=True))
                self._threads[-1].start()
            task.busy.acquire()
            self._tasks.put(task)
        return task

    def _serve(self) -> None:
        helpers = threads.Helpers()
        with threads.helped_by(helpers if self._helped else None):
            while task := self._tasks.get():
                task.run()
                task.busy.release()
                del task  # which may hold a large array
        self._tasks.put(None)  # for the next thread
        helpers.close()

    def stop(self) -> None:
        """Tell the threads to end. This never blocks, and may be repeated."""
        self.stopped = True
        self._tasks.put(None)

    def close(self) -> None:
        """Stop the threads, and wait for them unless they could be waiting for the caller."""
        self.stop()
        # The garbage collector may end an abandoned pass on any thread, one of ours included.
        is_ours = threading.current_thread().name.startswith("arraystore")
        if os.getpid() == self._owner and not is_ours and not threads.holds_h5py_lock():
            for thread in self._threads:
                if thread.is_alive():
                    thread.join()


_running: "weakref.WeakSet[Threads]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is still inside PyTorch or libhdf5 can crash the interpreter's exit."""
    for each in list(_running):
        each.close()
