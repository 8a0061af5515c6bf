"""Locks that a forked child never inherits in the hands of a thread that it lacks."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType


def fork_safe_lock(in_child: Callable[[], None] = lambda: None) -> AbstractContextManager[object]:
    """A re-entrant lock that every fork waits for. `in_child` runs before the child releases it."""
    lock, held = threading.RLock(), list[ExitStack]()

    def acquire() -> None:
        stack = ExitStack()
        # A fork waits for h5py's global lock too. That one must come first, as it does for a
        # thread that calls us from within `for name in file`, or the two would deadlock.
        if (h5py_lock := getattr(sys.modules.get("h5py._objects"), "phil", None)) is not None:
            stack.enter_context(h5py_lock)
        stack.enter_context(lock)
        held.append(stack)

    def release() -> None:
        held.pop().close()

    os.register_at_fork(after_in_child=in_child)
    os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)
    return lock


# A fork waits for an import under way, since the child would wait for it for ever.
_importing = fork_safe_lock()


@functools.cache
def imported(name: str) -> ModuleType:
    """Import a module on first use, so that arraystore starts quickly."""
    with _importing:
        return importlib.import_module(name)


@functools.cache
def imported_blosc() -> ModuleType:
    """numcodecs' Blosc, with a lock of threads in place of the one that it would make.

    On first use, numcodecs 0.16 makes a `multiprocessing.Lock`. That fixes the program's start
    method, and imports a module, which a child forked meanwhile would wait for. The lock guards
    only this process's Blosc context, which a forked child does not use. Call this before
    zarr-python decodes anything, too.
    """
    module = imported("numcodecs.blosc")
    if vars(module).get("_MUTEX_IS_INIT") is False:
        vars(module).update(_MUTEX=threading.Lock(), _MUTEX_IS_INIT=True)
    return module
