"""Shuffled, prefetched, resumable batches."""

import hashlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from arraystore.errors import UsageError, optional
from arraystore.indexing import spans
from arraystore.indexing.spans import Spans
from arraystore.model.nodes import ArrayNode
from arraystore.storage import system
from arraystore.training import batches
from arraystore.training.dataset import Dataset
from arraystore.training.loading.buffers import Buffering
from arraystore.training.loading.order import Order, Sharing
from arraystore.training.loading.prefetch import BatchBuilder, Prefetcher, PrefetchLimits
from arraystore.units import KIB, MIB, parse_size, whole

_STATE_VERSION = 1
_TASK_BYTES = 4 * MIB  # handing a task to a thread costs more than gathering a small batch


@dataclass
class _Progress:
    """How far an epoch has come."""

    epoch: int
    remaining: Spans  # the positions that were left when this pass began
    pools: int
    steps: int = 0
    begun: bool = False
    waited: float = 0.0
    elapsed: float = 0.0


class Loader:
    """Batches of a `Dataset`, or of anything that `Dataset` takes. Each pass is the next epoch.

    `transform(batch)` or `transform(batch, rng)` runs on each batch, with a generator seeded by
    seed, epoch, rank and position. Ragged fields are padded with `pad`, unless that is None.
    `rank` and `world_size` default to those of `torch.distributed`. With `even`, which defaults to
    `shuffle`, every rank gets as many batches, if need be by repeating one sample; without it each
    sample comes exactly once. `workers` threads, or processes with `executor="processes"`, keep
    `prefetch` batches (1 or 2) each in hand. `buffer` bounds the memory for mixing chunks of many rows.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        pad: Any = 0,
        to: str = "numpy",
        rank: int | None = None,
        world_size: int | None = None,
        even: bool | None = None,
        executor: str = "threads",
        workers: int | None = None,
        prefetch: int | None = None,
        buffer: int | str = "512MiB",
    ) -> None:
        if to not in ("numpy", "torch"):
            raise UsageError(f"to must be 'numpy' or 'torch', not {to!r}")
        if executor not in ("threads", "processes"):
            raise UsageError(f"executor must be 'threads' or 'processes', not {executor!r}")
        if to == "torch":
            optional("torch", "torch", "to='torch'")
        self.dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        self._shuffle, self._seed = bool(shuffle), whole(seed, "seed", 0)
        self._transform, self._pad, self._to = transform, pad, to
        self._rank, world_size = _place(rank, world_size)
        even = self._shuffle if even is None else even
        self._sharing = Sharing(whole(batch_size, "batch_size"), world_size, even, drop_last)
        self._in_processes = executor == "processes"
        self._prefetch = None if prefetch is None else whole(prefetch, "prefetch")
        workers = min(system.usable_cpus(), 8) if workers is None else workers
        self._workers = whole(workers, "workers", int(self._in_processes))
        nodes, samples = self.dataset._nodes, self.dataset._samples
        self._buffering = Buffering(nodes, samples, parse_size(buffer, "buffer"), self._shuffle)
        self._pass = self._timed = self._fresh(0)

    def _fresh(self, epoch: int) -> _Progress:
        count = len(self.dataset)
        return _Progress(
            epoch,
            [[0, count]] if count else [],
            self._buffering.pools(count, self._sharing.world_size),
        )

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        share = self._sharing.share(self._fresh(0).remaining, self._rank, len(self.dataset))
        return -(-spans.count(share) // self._sharing.batch_size)

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the one that the next pass will be."""
        return self._pass.epoch

    @property
    def wait_fraction(self) -> float:
        """The share of the latest pass that the loop spent waiting for batches."""
        return self._timed.waited / self._timed.elapsed if self._timed.elapsed else 0.0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A place in it that was just restored is kept."""
        if whole(epoch, "epoch", 0) != self._pass.epoch or self._pass.begun:
            self._pass = self._fresh(int(epoch))

    def __iter__(self) -> Iterator[Any]:
        if self._pass.begun:
            self._pass = self._fresh(self._pass.epoch + 1)
        self._pass.begun, self._timed = True, self._pass
        return self._batches(self._pass)

    def _batches(self, this: _Progress) -> Iterator[Any]:
        count, size = len(self.dataset), self._sharing.batch_size
        began = asked = time.perf_counter()
        order = Order(
            count,
            (self._seed, this.epoch) if self._shuffle else None,
            self._buffering.blocks,
            this.pools,
        )
        segments = order.segments(self._sharing.share(this.remaining, self._rank, count))
        prefetcher = self._prefetcher(this.epoch)
        try:
            for batch in prefetcher.run(segments, size):
                now = time.perf_counter()
                this.steps += 1
                this.waited += now - asked
                this.elapsed = now - began
                yield batch
                asked = time.perf_counter()
        finally:
            try:
                prefetcher.close()
            finally:  # again, since Ctrl-C often lands in the clean-up when epochs are short
                prefetcher.close()
        this.elapsed = asked - began
        if self._pass is this:
            self._pass = self._fresh(this.epoch + 1)

    def _prefetcher(self, epoch: int) -> Prefetcher:
        builder = BatchBuilder(
            self.dataset, self._pad, self._transform, (self._seed, epoch, self._rank)
        )
        finish = batches.tensor_maker() if self._to == "torch" else None
        return Prefetcher(
            builder, self._buffering, finish, self._in_processes, self._prefetch_limits()
        )

    def _prefetch_limits(self) -> PrefetchLimits:
        dataset, workers = self.dataset, self._workers
        if self._transform or dataset.transform or self._in_processes:
            return PrefetchLimits(workers, workers * (self._prefetch or 2))
        rows = self._sharing.batch_size * (dataset._samples.window or 1)
        size = rows * sum(map(_row_bytes, dataset._nodes))
        if together := min(32, _TASK_BYTES // max(1, size)):
            return PrefetchLimits(workers, workers * (self._prefetch or 2), together)
        # Many large batches in hand only push each other out of the CPU's cache.
        return PrefetchLimits(workers, workers * (self._prefetch or 1))

    def _identity(self) -> dict[str, Any]:
        """What a state must agree on for its positions to mean the same samples."""
        samples, blocks = self.dataset._samples, self._buffering.blocks
        chosen = repr([samples.parts, samples.window, samples.stride, samples.splits]).encode()
        mixing = None if blocks is None or not self._shuffle else blocks.astype("<i8").tobytes()
        return {
            "version": _STATE_VERSION,
            "samples": len(self.dataset),
            "shuffle": self._shuffle,
            "selection": hashlib.sha256(chosen).hexdigest()[:16],
            "chunks": mixing and hashlib.sha256(mixing).hexdigest()[:16],
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain JSON. Ranks that are in step agree on it."""
        this = self._pass
        remaining = self._sharing.after(this.remaining, this.steps)
        return self._identity() | {
            "seed": self._seed,
            "epoch": this.epoch,
            "pools": this.pools,
            "remaining": remaining,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of a saved epoch. Batch size and world size may have changed."""
        try:
            differing = {
                key: (state[key], own) for key, own in self._identity().items() if state[key] != own
            }
            seed, epoch, pools = (
                whole(state[key], key, int(key == "pools")) for key in ("seed", "epoch", "pools")
            )
            remaining = spans.union([int(start), int(stop)] for start, stop in state["remaining"])
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"this is not a loader's state: {error!r}") from None
        if differing:
            shown = "; ".join(
                f"{key} was {then} and is {now}" for key, (then, now) in differing.items()
            )
            raise UsageError(
                f"the state is from a loader with another dataset, shuffle or buffer: {shown}"
            )
        if not all(0 <= start < stop <= len(self.dataset) for start, stop in remaining):
            raise UsageError("this is not a loader's state: its positions lie outside the dataset")
        self._seed, self._pass = seed, _Progress(epoch, remaining, pools)


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        if world_size != 1:
            rank = distributed.get_rank() if rank is None else rank
        world_size = distributed.get_world_size() if world_size is None else world_size
    world_size = whole(1 if world_size is None else world_size, "world_size")
    if (rank is None and world_size > 1) or whole(rank or 0, "rank", 0) >= world_size:
        raise UsageError(
            f"rank must be from 0 to {world_size - 1} for world_size={world_size}, not {rank}"
        )
    return int(rank or 0), world_size


def _row_bytes(node: ArrayNode) -> int:
    return 4 * KIB if node.dtype.hasobject else node.nbytes // max(1, node.shape[0])
