"""Send many requests at once, on threads that start on first need and anew after a fork."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from arraystore.storage.threads import Helpers, holds_h5py_lock

T = TypeVar("T")
R = TypeVar("R")
MOST_REQUESTS = 64  # in one wave
_helpers: dict[int, Helpers] = {}


@contextmanager
def waiting() -> Iterator[None]:
    """Make it safe to wait for other threads, which libhdf5's reads do with h5py's lock held.

    A thread on which the garbage collector freed an h5py object would stop for that lock.
    """
    paused = holds_h5py_lock() and gc.isenabled()
    if paused:
        gc.disable()
    try:
        yield
    finally:
        if paused:
            gc.enable()


def each(work: Callable[[T], R], items: Sequence[T], most: int = MOST_REQUESTS) -> list[R]:
    """The results of `work` on every item, with up to `most` calls under way at a time."""
    if len(items) < 2:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)

    def call(number: int) -> None:
        results[number] = work(items[number])

    helpers = _helpers.get(os.getpid()) or _helpers.setdefault(os.getpid(), Helpers(MOST_REQUESTS))
    with waiting():
        helpers.share(call, iter(range(len(items))), min(most, len(items)) - 1)
    return results
