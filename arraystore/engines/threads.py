"""Spread one read or write over the cores. The pool is started on first need, anew after a fork."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from arraystore.engines import system

T = TypeVar("T")
MOST_THREADS = 16

_local = threading.local()
_shared: list[ThreadPoolExecutor] = []


def _reset() -> None:
    _shared.clear()
    helper_count.cache_clear()
    vars(_local).clear()


os.register_at_fork(after_in_child=_reset)


@functools.cache
def helper_count() -> int:
    return min(system.usable_cpus(), MOST_THREADS) - 1


@contextmanager
def helped_by(pool: ThreadPoolExecutor | None) -> Iterator[None]:
    """Make this thread's reads use `pool` for help, or none: for callers that are parallel already."""
    before = dict(vars(_local))
    _local.pool = pool
    try:
        yield
    finally:
        vars(_local).clear()
        vars(_local).update(before)


def _pool() -> ThreadPoolExecutor | None:
    if hasattr(_local, "pool"):
        return _local.pool
    if not _shared:
        _shared.append(ThreadPoolExecutor(MOST_THREADS, "arraystore"))
    return _shared[0]


def spread(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `work` on every item. The caller works too, so a busy pool never holds it up."""
    rest = iter(items)
    first = list(itertools.islice(rest, MOST_THREADS))
    queue = itertools.chain(first, rest)
    pool = _pool() if len(first) > 1 else None
    if pool is None:
        for item in queue:
            work(item)
        return
    lock, failed = threading.Lock(), list[BaseException]()

    def drain() -> None:
        try:
            while not failed:
                with lock:
                    taken = list(itertools.islice(queue, 1))
                if not taken:
                    return
                work(taken[0])
        except BaseException as error:
            failed.append(error)

    helpers = []
    with suppress(RuntimeError):  # a pool takes no work once it, or the interpreter, shuts down
        for _ in range(min(helper_count(), len(first) - 1)):
            helpers.append(pool.submit(drain))
    drain()
    wait([helper for helper in helpers if not helper.cancel()])
    if failed:
        raise failed[0]
