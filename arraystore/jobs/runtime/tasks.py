"""The unit of work. A task may be run twice, or be killed half way, without harm."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from arraystore.storage.location import Location


class TaskResult(NamedTuple):
    """What a task hands back."""

    paths: Sequence[Location] = ()  # output files that it wrote and did not sync
    scratch: Sequence[Location] = ()  # likewise, but needed only if the job is to be resumable
    note: Any = None  # JSON that the job needs later; kept in the journal
    payload: Any = None  # data for the one process that writes an HDF5 file


class Task(NamedTuple):
    key: str  # the same in every run of the same job
    function: Callable[..., TaskResult]
    arguments: tuple[Any, ...]
    size: int  # the bytes of the source that it covers, for showing progress
    cost: int  # the most memory that it holds
    local: bool = False  # whether it has to run in the job's own process
