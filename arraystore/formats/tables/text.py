"""Plain text, a line a row, and the opening of any text file."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from arraystore.errors import DamagedError, UsageError, optional, storage_error
from arraystore.formats.tables.options import Options, spelled
from arraystore.formats.tables.table import Attributes, Batch, Table
from arraystore.model import dtypes, items
from arraystore.units import MIB


def _open_bytes(path: str) -> Any:
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".zst":
        arrow = optional("pyarrow", "tables", "reading zstd text")
        return arrow.CompressedInputStream(arrow.OSFile(path), "zstd")
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")


@contextmanager
def open_text(path: str, encoding: str, skip: int, newline: str | None) -> Iterator[TextIO]:
    """A file's text after `skip` lines. Errors in reading it come out as ours."""
    try:
        with io.TextIOWrapper(_open_bytes(path), encoding, newline=newline) as text:
            for _ in itertools.islice(text, skip):
                pass
            yield text
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {encoding.removesuffix('-sig')} text ({error}); name its encoding, "
            f"as in {spelled('encoding', 'cp1252')}, or 'utf-16'"
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise storage_error(error, path) from error
        raise DamagedError(f"cannot decompress {path}: {error}") from None


class TextTable(Table):
    def __init__(self, paths: Sequence[str], names: Sequence[str] | None, options: Options) -> None:
        super().__init__(paths, names)
        self.columns, self.files, self._options = ["/text"], list(paths), options

    def _lines(self, path: str) -> Iterator[list[str]]:
        with open_text(path, self._options.encoding, self._options.skip or 0, None) as text:
            while lines := text.readlines(MIB // 4):
                yield lines

    def _batches(self) -> Iterator[Batch]:
        for lines in itertools.chain([list[str]()], *map(self._lines, self.files)):
            rows = [line.removesuffix("\n") for line in lines]
            yield {"/text": items.objects(rows, (len(rows),), dtypes.TEXT)}

    def _read(self, columns: Sequence[str]) -> tuple[Iterator[Batch], Attributes]:
        return self._batches(), {"/text": {}}

    def _lengths(self) -> list[int]:
        return [sum(map(len, self._lines(path))) for path in self.files]
