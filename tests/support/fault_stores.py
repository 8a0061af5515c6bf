"""Small stores to damage, and reading them under a cap on memory."""

import json
import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import arraystore as ars
from fault_injection import in_child

DATA = np.arange(1, 8193, dtype="i4").reshape(-1, 64)


def make(path, layout):
    ars.convert({"x": DATA}, path, format=layout)
    return path / "x"


@contextmanager
def edited(directory):
    document = json.loads((directory / "zarr.json").read_text())
    yield document
    (directory / "zarr.json").write_text(json.dumps(document))


def capped(function):
    """Call a function in a child that may map only 1 GiB more than it starts with."""

    def limited():
        if sys.platform == "linux":  # macOS does not enforce the limit
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            limit = pages * resource.getpagesize() + (1 << 30)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return function()

    return in_child(limited)
