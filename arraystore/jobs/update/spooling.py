"""Read arrays into scratch space, for those that cannot be read twice or while a file is written."""

from arraystore.jobs.copy.transfer import run_copy
from arraystore.jobs.planning.plan import Plan
from arraystore.jobs.runtime.runner import Runner
from arraystore.jobs.sinks import scratch
from arraystore.jobs.sinks.store import StoreSink
from arraystore.sources.streams import Stream
from arraystore.sources.tree import Tree, TreeObject
from arraystore.storage.location import Location
from arraystore.virtual.memory import MemoryGroup


def spool(
    tree: Tree,
    arrays: list[TreeObject],
    runner: Runner,
    directory: Location,
    stream: Stream | None = None,
) -> None:
    """Put a copy under `directory` in the place of each item's array."""
    if not arrays:
        return
    copies = {str(n): TreeObject(item.node, f"/{n}", {}, {}) for n, item in enumerate(arrays)}
    root = TreeObject(MemoryGroup(), "/", {}, {}, dict(copies))
    sink = StoreSink("memmap", None, None)
    sink.activity = "reading"
    plan = Plan(tree.part(root, [root, *copies.values()]), sink, runner.budget)
    run_copy(plan, runner, directory / "arrays", directory, None, stream)
    for name, item in zip(copies, arrays, strict=True):
        item.dimensions = item.dimension_names() or [None] * len(item.array.shape)
        item.node = scratch.open_array(directory / "arrays" / name)
