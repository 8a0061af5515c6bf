"""Keep a job's tasks from running on a Dask cluster once the job has ended.

Dask forgets a cancelled task but lets it run to its end, and it could then make the job's work
directory anew. So every worker process notes which job each of its threads is working for.
"""

import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

_closed: set[bytes] = set()
_working_for: dict[int, bytes] = {}  # by thread


@dataclass(frozen=True)
class Fence:
    token: bytes = field(default_factory=lambda: os.urandom(16))

    @contextmanager
    def passed(self) -> Iterator[None]:
        """Run a task, unless the job has ended."""
        # It is noted before it looks, so `close` either stops it or counts it.
        _working_for[threading.get_ident()] = self.token
        try:
            if self.token in _closed:
                raise CancelledError("the job that this task belongs to has ended")
            yield
        finally:
            _working_for.pop(threading.get_ident(), None)

    def close(self, client: Any, seconds: float | None) -> None:
        """Let no more tasks begin on the cluster, and wait for those that have."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        with suppress(OSError):  # a cluster that cannot be reached cannot be waited for
            while client.status == "running" and time.monotonic() < deadline:
                if not any(client.run(_close_here, self.token, on_error="ignore").values()):
                    return
                time.sleep(0.05)


def _close_here(token: bytes) -> bool:
    """Say whether any of the job's tasks is still running in this process."""
    _closed.add(token)
    return token in tuple(_working_for.values())
