"""Spread one read or write over the cores. The threads start on first need, anew after a fork.

This is not a `ThreadPoolExecutor`, whose futures cost several times what waking a thread does.
"""

import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from arraystore.storage import system

T = TypeVar("T")
_MOST_THREADS = 16
_END: Any = object()


@functools.cache
def helper_count() -> int:
    return min(system.usable_cpus(), _MOST_THREADS) - 1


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

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Any, Callable[[], None]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def _serve(self) -> None:
        while call := self._calls.get():
            claim, work = call
            if claim.acquire(False):
                work()
                claim.release()
            del call, work  # which may hold a large array

    def join_in(self, work: Callable[[], None], count: int) -> None:
        """Call `work` here, and at the same time on up to `count` helpers. It must not raise."""
        with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            while len(self._threads) < count:
                thread = threading.Thread(target=self._serve, name="arraystore", daemon=True)
                thread.start()
                self._threads.append(thread)
        claims = [threading.Lock() for _ in range(count)]
        for claim in claims:
            self._calls.put((claim, work))
        work()
        for claim in claims:  # waits for a helper that has begun, and stops any other beginning
            claim.acquire()

    def close(self) -> None:
        for _ in self._threads:
            self._calls.put(None)
        if not sys.is_finalizing():  # by then they may be frozen, and would never end
            for thread in self._threads:
                thread.join()


_local = threading.local()
_shared = Helpers()


def _reset() -> None:
    global _shared
    _shared = Helpers()
    helper_count.cache_clear()
    vars(_local).clear()


os.register_at_fork(after_in_child=_reset)


@contextmanager
def helped_by(helpers: Helpers | None) -> Iterator[None]:
    """Make this thread's reads use these helpers, or none: for callers that are parallel already."""
    before = dict(vars(_local))
    _local.helpers = helpers
    try:
        yield
    finally:
        vars(_local).clear()
        vars(_local).update(before)


def spread(work: Callable[[T], object], items: Iterable[T], count: int | None = None) -> None:
    """Call `work` on every item. Only one thread at a time draws from `items`.

    Give their `count` if drawing is slow, so that work begins as soon as the first is drawn.
    """
    helpers, waiting = getattr(_local, "helpers", _shared), iter(items)
    most = 1 if helpers is None else helper_count() + 1
    if count is None:
        first = list(itertools.islice(waiting, most))
        count, waiting = len(first), itertools.chain(first, waiting)
    if helpers is None or min(count, most) < 2 or holds_h5py_lock():
        for item in waiting:
            work(item)
        return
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

    helpers.join_in(drain, min(count, most) - 1)
    if failed:
        raise failed[0]
