"""Tell which kind of table a path holds, and list the files of a Parquet directory."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from arraystore.errors import UnsupportedError, naming
from arraystore.formats import detect

_SUFFIX = re.compile(r"\.(csv|tsv|txt)(\.(gz|bz2|xz|zst))?$|\.parquet$", re.IGNORECASE)
_KINDS = {"csv": "CSV", "tsv": "CSV", "txt": "plain text", "": "Parquet"}
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def suffix_of(path: str) -> str | None:
    """One of "csv", "tsv" and "txt" whatever the compression, "" for Parquet, or None."""
    found = _SUFFIX.search(path)
    return (found[1] or "").lower() if found else None


def kind_of(path: str) -> str | None:
    """One of "Parquet", "CSV" and "plain text", or None. Content wins over the name."""
    if content := detect.kind_of(path):
        return "Parquet" if content == "parquet" else None
    if os.path.isdir(path):
        return "Parquet" if any(_walk(path, ())) else None
    suffix = suffix_of(path)
    return None if suffix is None else _KINDS[suffix]


def parquet_files(path: str) -> list[tuple[str, dict[str, str | None]]]:
    """Each data file at `path`, with the partition values that its directories spell."""
    if not os.path.isdir(path):
        return [(path, {})]
    for log, system in _TABLE_LOGS.items():
        if os.path.isdir(os.path.join(path, log)):
            raise UnsupportedError(
                f"{path} is a {system} table, whose files may hold deleted rows; "
                "write it out as plain Parquet first"
            )
    return [(file, _partition(os.path.relpath(file, path))) for file in _walk(path, ())]


def _walk(directory: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(directory)
    with naming(directory):
        names = [] if real in above else os.listdir(directory)
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(24), name)):
        path = os.path.join(directory, name)
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue  # markers, checksums and unfinished attempts
        if not os.path.isdir(path):
            if suffix_of(path) == "" or (
                os.path.isfile(path) and detect.kind_of(path) == "parquet"
            ):
                yield path
        elif detect.kind_of(path) is None:
            yield from _walk(path, (*above, real))


def _partition(relative: str) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in relative.split(os.sep)[:-1] if "=" in name)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }
