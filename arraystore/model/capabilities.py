"""What some arrays can do besides being read: be written, change length, and be mapped.

A node has a capability if its class has the methods. Callers ask through the functions here,
which word the refusal.
"""

from contextlib import AbstractContextManager
from typing import Protocol, cast, runtime_checkable

import numpy as np

from arraystore.errors import UnsupportedError
from arraystore.indexing.selection import Selection
from arraystore.model.nodes import ArrayNode


@runtime_checkable
class Writable(Protocol):
    def write(self, selection: Selection, block: np.ndarray) -> None: ...

    def locked(self) -> AbstractContextManager[None]:
        """Exclude everyone else who asks for this lock. It is re-entrant."""


@runtime_checkable
class Resizable(Protocol):
    def append(self, rows: np.ndarray) -> None: ...

    def resize(self, length: int) -> None: ...


@runtime_checkable
class Mappable(Protocol):
    def memmap(self) -> np.ndarray | None:
        """The elements on the file itself, or None if they do not lie plainly in one file."""


def writable(node: ArrayNode) -> Writable:
    # Python caches the answer for a class, where `isinstance` would look at each method each time.
    if not (node.writable and issubclass(type(node), Writable)):
        raise node.read_only()
    return cast(Writable, node)


def resizable(node: ArrayNode) -> Resizable:
    if not isinstance(node, Resizable):
        raise UnsupportedError(f"only a whole array in a store can change length, not {node.label}")
    return node


def memmap(node: ArrayNode) -> np.ndarray:
    if isinstance(node, Mappable) and (mapped := node.memmap()) is not None:
        return mapped
    if node.dtype.hasobject:
        raise UnsupportedError(
            f"{node.label} cannot be mapped, since its elements vary in length; slice it instead"
        )
    raise UnsupportedError(
        f"{node.label} cannot be mapped, since its elements do not lie plainly in one file; "
        "slice it instead, or convert it with format='memmap'"
    )
