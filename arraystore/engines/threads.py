"""Spread one read or write over the cores. The threads start on first need, anew after a fork."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from arraystore.storage import system
from arraystore.storage.threads import Helpers as Helpers
from arraystore.storage.threads import holds_h5py_lock as holds_h5py_lock

T = TypeVar("T")
_MOST_THREADS = 16


@functools.cache
def helper_count() -> int:
    return min(system.usable_cpus(), _MOST_THREADS) - 1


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


def available() -> int:
    """How many threads this thread's work may use."""
    return 1 if getattr(_local, "helpers", _shared) is None else helper_count() + 1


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
    helpers.share(work, waiting, min(count, most) - 1)
