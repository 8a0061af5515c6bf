"""The epoch of a dataset that is read by index, as the workers of PyTorch's `DataLoader` see it."""

import os
from typing import Any

from arraystore.training.sampling.plan import Draw


class SharedDraw:
    """A seed and an epoch. Once the epoch is set, processes that start later follow its changes.

    Persistent workers get their copy of a dataset once, and would otherwise cut the same patches in
    every epoch. A process that sets the epoch itself, such as a forked rank, stops following.
    """

    def __init__(self, draw: Draw | None = None, cell: Any = None) -> None:
        self._draw, self._cell = draw, cell
        self._owner: int | None = None

    def get(self) -> Draw | None:
        """None if no epoch has been chosen."""
        return self._draw if self._cell is None else Draw(epoch=self._cell.value)

    def set_epoch(self, epoch: int) -> None:
        if self._owner != os.getpid():
            from multiprocessing.sharedctypes import RawValue

            self._cell, self._owner = RawValue("Q"), os.getpid()
        self._cell.value = epoch

    def __reduce__(self) -> tuple[type["SharedDraw"], tuple[Draw | None, Any]]:
        from multiprocessing.context import get_spawning_popen

        # Shared memory can be pickled only for a process that is being started.
        return SharedDraw, (self.get(), self._cell if get_spawning_popen() else None)
