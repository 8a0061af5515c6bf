"""The `info` command. It reads metadata only, and shows what it cannot read instead of stopping."""

import json
from collections.abc import Hashable, Iterator
from typing import Any

from arraystore.cli.table import table
from arraystore.errors import ArrayStoreError, UnsupportedError
from arraystore.formats import detect
from arraystore.formats.zarr.array import ZarrArray
from arraystore.model import dtypes
from arraystore.model.nodes import (
    DEEPEST_NESTING,
    ArrayNode,
    Entry,
    ExternalLink,
    GroupNode,
    SoftLink,
    TypeNode,
    join_path,
)
from arraystore.units import show_size


def _describe(entry: Entry | None, path: str, seen: dict[Hashable, str]) -> dict[str, Any]:
    if isinstance(entry, SoftLink):
        return {"kind": "soft link", "target": entry.path}
    if isinstance(entry, ExternalLink):
        return {"kind": "dangling link", "target": f"{entry.file}:{entry.path}"}
    if entry is None or path.count("/") > DEEPEST_NESTING:
        raise UnsupportedError("it is gone" if entry is None else "it is nested too deeply")
    if seen.setdefault(entry.identity, path) != path:
        return {"kind": "hard link", "target": seen[entry.identity]}
    if problem := entry.problem():
        raise UnsupportedError(problem)
    found: dict[str, Any] = {"attributes": list(entry.attributes())}
    if isinstance(entry, TypeNode):
        return {"kind": "type", "dtype": dtypes.show(entry.dtype)} | found
    if isinstance(entry, ArrayNode):
        return {
            "kind": "array",
            "shape": None if entry.null else list(entry.shape),
            "dtype": dtypes.show(entry.dtype),
            "chunks": list(entry.chunks) if entry.chunks else None,
            "nbytes": None if entry.dtype.hasobject else entry.nbytes,
            "stored_bytes": entry.stored_bytes(),
            "read_path": entry.route,
            "npy_file": entry.npy_file() if isinstance(entry, ZarrArray) else None,
        } | found
    assert isinstance(entry, GroupNode)
    members = {}
    for name in entry.names():
        try:
            members[name] = _describe(entry.entry(name), join_path(path, name), seen)
        except ArrayStoreError as error:
            members[name] = {"kind": "unreadable", "problem": str(error)}
    return {"kind": "group"} | found | {"members": members}


def _rows(label: str, found: dict[str, Any], indent: str) -> Iterator[list[str]]:
    def shape(lengths: list[int] | None, absent: str) -> str:
        return absent if lengths is None else str(tuple(lengths))

    if found["kind"] == "array":
        sizes = (
            "-" if size is None else show_size(size)
            for size in (found["nbytes"], found["stored_bytes"])
        )
        yield [
            *(label, shape(found["shape"], "null"), found["dtype"], shape(found["chunks"], "-")),
            *(*sizes, found["read_path"], found["npy_file"] or ""),
        ]
    elif found["kind"] != "group":
        detail = found.get("target") or found.get("problem") or found["dtype"]
        yield [label, f"{found['kind']}: {detail}"]
    else:
        yield [label.rstrip("/") + "/", ""]
        for number, (name, member) in enumerate(found["members"].items(), 1):
            branch, below = ("└─ ", "   ") if number == len(found["members"]) else ("├─ ", "│  ")
            yield from _rows(indent + branch + name, member, indent + below)


def report(path: str, as_json: bool, follow_external: bool) -> str:
    found = _describe(detect.open_given(path, follow_external=follow_external), "/", {})
    if as_json:
        return json.dumps(found, indent=2)
    rows = list(_rows(path, found, ""))
    files = ".npy file" if any(len(row) > 2 and row[-1] for row in rows) else ""
    return table(
        [["name", "shape", "type", "chunks", "size", "on disk", "read path", files], *rows], (4, 5)
    )
