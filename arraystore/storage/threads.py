"""Threads that share a piece of work: decoding on the cores, or waiting for a server.

This is not a `ThreadPoolExecutor`, whose futures cost several times what waking a thread does.
"""

import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def holds_h5py_lock() -> bool:
    """Whether this thread holds the one lock that h5py takes around every call.

    User code runs with it held in the body of `for name, d in file.items()`, in a `visititems`
    callback, and while a generator is suspended in such a loop. Another thread that touches h5py
    then stops until the loop ends, and so does one on which the garbage collector frees an h5py
    object. A thread that holds the lock must therefore never wait for another thread.
    """
    # h5py has no public name for the lock. A process that never imported h5py cannot hold it.
    lock = getattr(sys.modules.get("h5py._objects"), "phil", None)
    return lock is not None and bool(lock._is_owned())


class Helpers:
    """Threads that lend a hand when they are free. Nobody ever waits for one to become free."""

    def __init__(self, least: int = 0) -> None:
        """`least` threads start at once, for calls that overlap or are made within one another."""
        self._least = least
        self._calls: queue.SimpleQueue[tuple[Any, Callable[[], None]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def _serve(self) -> None:
        while call := self._calls.get():
            claim, work = call
            if claim.acquire(False):
                work()
                claim.release()
            del call, work  # which may hold a large array

    def _join_in(self, work: Callable[[], None], count: int) -> None:
        """Call `work` here, and at the same time on up to `count` helpers. It must not raise."""
        with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            while len(self._threads) < max(count, self._least):
                thread = threading.Thread(target=self._serve, name="arraystore", daemon=True)
                thread.start()
                self._threads.append(thread)
        claims = [threading.Lock() for _ in range(count)]
        for claim in claims:
            self._calls.put((claim, work))
        work()
        for claim in claims:  # waits for a helper that has begun, and stops any other beginning
            claim.acquire()

    def share(self, work: Callable[[T], object], waiting: Iterator[T], count: int) -> None:
        """Call `work` on every item, here and on up to `count` helpers. The first error stops all."""
        lock, failed = threading.Lock(), list[BaseException]()

        def drain() -> None:
            try:
                while not failed:
                    with lock:
                        item = next(waiting, _END)
                    if item is _END:
                        return
                    work(item)
            except BaseException as error:
                failed.append(error)

        self._join_in(drain, count)
        if failed:
            raise failed[0]

    def close(self) -> None:
        for _ in self._threads:
            self._calls.put(None)
        if not sys.is_finalizing():  # by then they may be frozen, and would never end
            for thread in self._threads:
                thread.join()
