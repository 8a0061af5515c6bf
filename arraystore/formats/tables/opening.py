"""Open the file of a table. The libraries that read it get a file object, and never a path."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO

from arraystore.errors import DamagedError, UsageError, optional, storage_error
from arraystore.formats.tables.options import spelled
from arraystore.storage.location import Location

_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: optional("pyarrow", "tables", "reading zstd text").input_stream(
        file, "zstd"
    ),
}


@contextmanager
def open_file(path: Location) -> Iterator[BinaryIO]:
    try:
        with path.stream() as file:
            yield file
    except OSError as error:
        if error.errno is None:  # A library has found fault with the contents.
            raise
        raise storage_error(error, path) from error


@contextmanager
def open_text(
    path: Location, encoding: str, skip: int, newline: str | None = None
) -> Iterator[TextIO]:
    """A file's text after `skip` lines. Errors in reading it come out as ours."""
    decompress = _DECOMPRESSORS.get(os.path.splitext(path)[1].lower(), lambda file: file)
    with open_file(path) as file:
        try:
            with io.TextIOWrapper(decompress(file), encoding, newline=newline) as text:
                next(itertools.islice(text, skip, skip), None)
                yield text
        except UnicodeError as error:
            raise UsageError(
                f"{path} is not {encoding.removesuffix('-sig')} text ({error}); name its "
                f"encoding, as in {spelled('encoding', 'cp1252')}, or 'utf-16'"
            ) from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise DamagedError(f"cannot decompress {path}: {error}") from None
