"""Join groups whose members mean something only together, such as those of a sparse matrix."""

from collections.abc import Sequence

from arraystore.model.nodes import Node
from arraystore.sources.tree import TreeObject


def join_encoded(
    names: Sequence[str], path: str, found: Sequence[TreeObject], problems: list[str]
) -> Node | None:
    """Join what each part has at `path` along its rows, with all that lies beneath it.

    Returns None if no rule of AnnData applies. What cannot be joined is added to `problems`.
    """
    for name, item in zip(names, found, strict=True):
        if {"data", "indices", "indptr"} <= item.members.keys():
            problems.append(f"{path} in {name} is a sparse matrix, whose offsets would restart")
    return None
