"""Compute a partial result for each block on the workers, and hand them over in block order."""

from collections.abc import Callable, Iterable
from typing import Any

from arraystore.jobs.runtime.budget import Budget
from arraystore.jobs.runtime.runner import Runner
from arraystore.jobs.runtime.tasks import Task


def in_order(
    tasks: Iterable[Task],
    count: int,
    nbytes: int,
    accept: Callable[[Any], object],
    budget: Budget,
    progress: bool,
) -> None:
    """Call `accept` on this thread with each task's payload. Timing never changes the order."""
    if count == 1 and budget.executor in (None, "threads") and budget.spare_threads:
        # No thread need start, and the engines can spread the one read over all cores.
        for task in tasks:
            accept(task.function(*task.arguments).payload)
        return
    with Runner(budget, show=progress, in_order=True) as runner:
        runner.run("reducing", tasks, nbytes, lambda _, done: accept(done.payload))
