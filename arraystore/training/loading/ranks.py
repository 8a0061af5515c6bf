"""Which rank this is, how ranks divide an epoch, and what Accelerate needs to know of that."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

from arraystore.errors import UsageError, warn
from arraystore.indexing import spans
from arraystore.indexing.spans import Spans
from arraystore.units import checked_int


def _distributed() -> ModuleType | None:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _accelerate() -> ModuleType | None:
    """Accelerate's module of shared state, once the program has made an `Accelerator`."""
    module = sys.modules.get("accelerate.state")
    return module if module and module.is_initialized() else None


def is_under_accelerate(world_size: int) -> bool:
    """Whether these are the ranks across which Accelerate gathers."""
    distributed = _distributed()
    return bool(_accelerate()) and world_size == (
        distributed.get_world_size() if distributed else 1
    )


class Rank:
    """A loader's place among the ranks. One that `follows` looks until there are ranks."""

    def __init__(self, rank: int | None, world_size: int | None, *, follows: bool) -> None:
        self._given, self._follows = rank, follows
        self._place = _place(rank, world_size)
        self._settled = world_size is not None or bool(_distributed())

    def place(self) -> tuple[int, int]:
        """The rank and the world size."""
        if not self._settled and (distributed := _distributed()):
            self._settled = True
            if self._follows:
                self._place = _place(self._given, None)
            elif (world_size := distributed.get_world_size()) > 1:
                warn(
                    f"this unshuffled Loader was made before the {world_size} ranks existed, so "
                    "every rank gets all of its rows. To share them out, make it later, as in "
                    "Lightning's val_dataloader() or after Accelerator(); or pass world_size=1"
                )
        return self._place


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if distributed := _distributed():
        if world_size != 1:
            rank = distributed.get_rank() if rank is None else rank
        world_size = distributed.get_world_size() if world_size is None else world_size
    world_size = checked_int(1 if world_size is None else world_size, "world_size")
    if (rank is None and world_size > 1) or checked_int(rank or 0, "rank", 0) >= world_size:
        raise UsageError(
            f"rank must be from 0 to {world_size - 1} for world_size={world_size}, not {rank}"
        )
    return int(rank or 0), world_size


@dataclass(frozen=True)
class Sharing:
    """How ranks divide positions into batches. Each takes one stretch of those that remain.

    With `gathered`, the ranks' last batches have one size, and when they are laid end to end every
    repeated sample comes after all the others. Accelerate drops the repeats by cutting there.
    """

    batch_size: int
    world_size: int
    even: bool
    drop_last: bool
    gathered: bool = False

    def last_step(self, left: int) -> int:
        """How many samples all ranks' last batches have together, not counting repeats."""
        return left and (left - 1) % (self.world_size * self.batch_size) + 1

    def edge(self, left: int, rank: int) -> int:
        """How many of the positions that are left go to the ranks before this one."""
        if not self.gathered:
            return rank * left // self.world_size
        last = self.last_step(left)
        return rank * (left - last) // self.world_size + min(
            last, rank * -(-last // self.world_size)
        )

    def _stretch(self, remaining: Spans, rank: int) -> Spans:
        left = spans.count(remaining)
        return spans.cut(remaining, self.edge(left, rank), self.edge(left, rank + 1))

    def share(self, remaining: Spans, rank: int, total: int) -> Spans:
        """The positions that a rank delivers, in order."""
        own, left = self._stretch(remaining, rank), spans.count(remaining)
        if self.drop_last:
            usable = left // self.world_size if self.even else spans.count(own)
            return spans.cut(own, 0, usable // self.batch_size * self.batch_size)
        if self.even and (missing := -(-left // self.world_size) - spans.count(own)):
            repeated = (total - 1 - rank) % total
            return [*own, *[[repeated, repeated + 1]] * missing]
        return own

    def after(self, remaining: Spans, steps: int) -> Spans:
        """What remains once every rank has delivered `steps` batches."""
        stretches = (self._stretch(remaining, rank) for rank in range(self.world_size))
        return spans.union(*(spans.cut(own, steps * self.batch_size, 1 << 62) for own in stretches))


@dataclass(eq=False)
class _LastBatch:
    """The two attributes that Accelerate reads from the loader that is running."""

    remainder: int
    end_of_dataloader: bool = True


@contextmanager
def announcing_last_batch(remainder: int) -> Iterator[None]:
    """Tell Accelerate that the epoch ends here, and how many gathered samples count (0 for all).

    `gather_for_metrics` then drops the repeats, and `accumulate` steps the optimiser. Accelerate has
    no public way to say this for anything but PyTorch's `DataLoader`.
    """
    accelerate, last = _accelerate(), _LastBatch(remainder)
    assert accelerate is not None
    state = accelerate.GradientState()
    state._add_dataloader(last)
    try:
        yield
    finally:
        if state.initialized:
            state._remove_dataloader(last)
