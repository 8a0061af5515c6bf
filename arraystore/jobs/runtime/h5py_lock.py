"""Let a job use other threads although its caller holds h5py's global lock.

The body of `for name, d in file.items()` runs with that lock held, and so does a job whose source
is a generator that is suspended in such a loop. Any other thread may need the lock: to read, in
the user's function, or because the garbage collector frees an h5py object there. So a job lends
the lock for as long as it waits, as `threading.Condition.wait` does. Where that could do harm,
the job gives no work to other threads in the first place.
"""

import ctypes
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from arraystore.engines.threads import holds_h5py_lock

_lenders: set[threading.Thread] = set()


def may_delegate() -> bool:
    """Whether this thread may start work elsewhere, and wait for it within `lent`."""
    if not holds_h5py_lock():
        return True
    # In a `visititems` callback, the lock guards a traversal that libhdf5 has under way.
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if any(str(name).startswith("h5py.") for name in modules):
        return False
    # A callback of h5py's low-level interface shows no such frame. Other threads' calls then nest
    # within it as its own would, provided that they are not paused half way by a second lender,
    # and that libhdf5 has no mutex of its own for them to wait for.
    return not any(thread.is_alive() for thread in tuple(_lenders)) and not _has_own_mutex()


@functools.cache
def _has_own_mutex() -> bool:
    answer = ctypes.c_bool(True)
    library = ctypes.PyDLL(sys.modules["h5py.h5p"].__file__)
    library.H5is_library_threadsafe(ctypes.byref(answer))
    return answer.value


@contextmanager
def lent() -> Iterator[None]:
    """Give up the lock, if this thread holds it, and take it back as often afterwards."""
    if not holds_h5py_lock():
        yield
        return
    lock, depth = sys.modules["h5py._objects"].phil, 0
    _lenders.add(threading.current_thread())
    try:
        while holds_h5py_lock():
            depth += 1
            lock.release()
        yield
    finally:
        for _ in range(depth):
            lock.acquire()
        _lenders.discard(threading.current_thread())
