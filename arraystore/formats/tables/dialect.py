"""Find how a CSV file is laid out: its separator, the lines above its header, and its header.

DuckDB's sniffer judges a copy of the first lines, so it never sees a user's path. It would skip
any rows that do not fit the rest, so its verdict stands only if those lines look like a title.
"""

import csv
import functools
import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from arraystore.errors import UsageError, optional, warn
from arraystore.formats.tables.finding import suffix_of
from arraystore.formats.tables.options import Options, spelled
from arraystore.formats.tables.text import open_text

# Where several fit, the first wins: a comma may also be a decimal mark.
_SEPARATORS = "\t;,|"
_SAMPLE_LINES, _SAMPLE_SIZE = 200, 1 << 18
_VALUE = re.compile(r"[-+]?[.,]?\d[\d.,:/ T-]*([eE][-+]?\d+)?")
_SNIFF = """SELECT SkipRows, HasHeader, len(Columns) FROM sniff_csv(
    ?, delim = ?, quote = '"', escape = '"', comment = '')"""


class Dialect(NamedTuple):
    separator: str
    names: list[str]  # "" where a column has none
    start: int  # the number of lines above the first row
    spaced: bool  # whether a space follows each separator, as the first row shows


class _Verdict(NamedTuple):
    skip: int
    has_header: bool
    width: int


Sniff = Callable[[list[str], str], _Verdict | None]


@contextmanager
def sniffer() -> Iterator[Sniff]:
    """A function that judges some lines, given a separator."""
    duckdb = optional("duckdb", "tables", "reading CSV")
    config = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "threads": 1,
    }
    with tempfile.TemporaryDirectory() as directory, duckdb.connect(config=config) as database:
        path = os.path.join(directory, "sample.csv")

        def sniff(lines: list[str], separator: str) -> _Verdict | None:
            with open(path, "w", encoding="utf-8") as sample:
                sample.writelines(line + "\n" for line in lines)
            try:
                return _Verdict(
                    *database.execute(_SNIFF, [glob.escape(path), separator]).fetchone()
                )
            except duckdb.Error:
                return None

        yield sniff


def dialect_of(path: str, options: Options, sniff: Sniff) -> Dialect:
    numbers, lines = _sample(path, options)
    separator = options.separator
    if lines and (hint := re.fullmatch(r'"?sep=([\t -~])"?[,;\t]*', lines[0])):  # as Excel reads it
        numbers, lines, separator = numbers[1:], lines[1:], separator or hint[1]
    if not lines:
        raise UsageError(f"{path} is empty: it has no header and no rows")
    if not separator and suffix_of(path) == "tsv" and any("\t" in line for line in lines):
        separator = "\t"
    judge = functools.cache(lambda mark, skip: sniff(lines[skip:], mark))
    marks = separator or [mark for mark in _SEPARATORS if any(mark in line for line in lines)]
    if options.skip is None:
        fits = {mark: _title_length(lines, mark, judge(mark, 0)) for mark in marks}
        usable = {mark: length for mark, length in fits.items() if length is not None}
    else:
        usable = {mark: 0 for mark in marks if (v := judge(mark, 0)) and v.width > 1 and not v.skip}
    # With no fit there is one column, or a broken row that the reader will point out.
    separator = separator or min(usable, key=usable.__getitem__, default=_likeliest(lines))
    skip = usable.get(separator, 0)
    if skip:
        warn(
            f"{path}: the lines above line {numbers[skip] + 1} are taken for a title "
            f"({lines[0][:60]!r}) and left out; {spelled('skip', numbers[skip])} says so, and "
            "skip=0 keeps them"
        )
    reader = csv.reader((line + "\n" for line in lines[skip:]), delimiter=separator)
    try:
        cells = next(reader)
    except csv.Error as error:
        raise UsageError(f"cannot read the first row of {path}: {error}") from None
    first, header = [cell.strip() for cell in cells], options.header
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    if header is None:
        header = _is_header(path, first, lambda: judge(separator, skip))
    if header:
        return Dialect(separator, first, numbers[skip + reader.line_num - 1] + 1, spaced)
    return Dialect(separator, [""] * len(first), numbers[skip], spaced)


def _sample(path: str, options: Options) -> tuple[list[int], list[str]]:
    """The first lines that are not blank, and the number of lines above each."""
    numbers, lines, size = [], list[str](), 0
    with open_text(path, options.encoding, options.skip or 0, None) as text:
        for number, line in enumerate(text, options.skip or 0):
            if line.strip():
                numbers.append(number)
                lines.append(line.removesuffix("\n"))
                size += len(line)
            if len(lines) == _SAMPLE_LINES or size > _SAMPLE_SIZE:
                break
    return numbers, lines


def _title_length(lines: list[str], separator: str, verdict: _Verdict | None) -> int | None:
    """How many lines lie above the table, or None if the separator does not make one."""
    if verdict is None or verdict.width < 2:
        return None

    def is_title(line: str) -> bool:
        rest = re.sub(r'^"[^"]*"', "", line).partition(separator)[2]
        return line.startswith("#") or not rest.strip(separator + ' "')

    skip = verdict.skip
    if (skip and skip + 1 >= len(lines)) or not all(map(is_title, lines[:skip])):
        return None
    # A spreadsheet pads a title with separators, so that it passes for a row.
    end = skip
    while end < len(lines) and is_title(lines[end].lstrip("#")):
        end += 1
    cells = [cell.strip(' "') for cell in lines[end].split(separator)] if end < len(lines) else []
    if cells and not any(map(_VALUE.fullmatch, cells)) and (skip or end + 1 < len(lines)):
        return end
    return None if skip else 0


def _likeliest(lines: list[str]) -> str:
    if any(mark in lines[0] for mark in _SEPARATORS):
        return max(",;\t|", key=lines[0].count)
    common = (m for m in "\t;" if 2 * sum(m in line for line in lines) > len(lines))
    return next(common, ",")


def _is_header(path: str, cells: list[str], judge: Callable[[], _Verdict | None]) -> bool:
    filled = [cell for cell in cells if cell]
    values = [cell for cell in filled if _VALUE.fullmatch(cell)]
    if not values:
        return True
    counting = len(filled) > 1 and filled == [str(n) for n in range(len(filled))]
    if values == filled and not counting and cells[0]:
        return False
    if values != filled and (verdict := judge()) and verdict.has_header:
        return True
    raise UsageError(
        f"the first row of {path} has {values[0]!r}, so it may be a header or data; "
        f"pass {spelled('header', True)} or {spelled('header', False)}"
    )
