"""Split a CSV file into cells, a piece at a time.

Pieces end at line ends and go to Arrow's parser with a marker row after them. A marker that does
not come back as a row shows that the piece ended within quotes, and must be made longer.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from arraystore.errors import UsageError, listing, warn
from arraystore.formats.tables.dialect import Dialect
from arraystore.formats.tables.options import spelled
from arraystore.formats.tables.text import open_text
from arraystore.units import MIB

PIECE, _LONGEST_ROW = 2 * MIB, 64 * MIB
_MARKER = "\x03arraystore\x03"


def cells(
    path: str, dialect: Dialect, encoding: str, columns: Sequence[int], report: bool
) -> Iterator[list]:
    """Batches of the text in some columns. Rows with nothing in any column are left out.

    With `report`, warn of those that lie above a row with values, as they may be rows of nulls.
    """
    line, dropped, among_values = dialect.start + 1, 0, 0
    with open_text(path, encoding, dialect.start, "") as text:
        while piece := _more(text, PIECE, 0):
            while (parsed := _parsed(piece, dialect)) is None:
                more = _more(text, len(piece), 1) if len(piece) < _LONGEST_ROW else ""
                if not more:
                    opened = piece[: piece.replace('""', "  ").rfind('"')]
                    raise UsageError(
                        f"a quote at or above line {line + _count_lines(opened)} of {path} is "
                        f"not closed within {_LONGEST_ROW // MIB} MiB or the file; mend that line"
                    )
                piece += more
            table, misfits = parsed
            if misfits:
                raise _misfit(path, dialect, piece, line, misfits)
            line += _count_lines(piece)
            empty = _empty_rows(table)
            if not empty.all():
                among_values = dropped + int(empty[: np.flatnonzero(~empty)[-1]].sum())
            dropped += int(empty.sum())
            table = table.filter(pa.array(~empty)) if empty.any() else table
            found = [table.column(number).combine_chunks() for number in columns]
            yield (
                [pc.replace_substring_regex(c, "^ ", "") for c in found]
                if dialect.spaced
                else found
            )
    if report and among_values:
        warn(
            f"{among_values} row(s) of {path} hold only separators, and are left out, so later rows "
            "move up. To keep a row of missing values, write NA in it"
        )


def _count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _more(text: TextIO, size: int, quotes: int) -> str:
    """About `size` characters, up to a line end that is likely to be outside quotes."""
    found = [text.read(size) + text.readline()]
    quotes += found[0].count('"')
    while quotes % 2 and len(found) < 4096 and (line := text.readline()):
        found.append(line)
        quotes += line.count('"')
    return "".join(found)


def _parsed(piece: str, dialect: Dialect) -> tuple[Any, list[Any]] | None:
    """The rows of a piece and those of another width, or None if it ends within quotes."""
    names, misfits = [str(n) for n in range(len(dialect.names))], []
    data = f"{piece}\n{dialect.separator * (len(names) - 1)}{_MARKER}\n".encode()

    def set_aside(row: Any) -> str:
        if row.text.replace(dialect.separator, "").strip():
            misfits.append(row)
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(
            delimiter=dialect.separator, newlines_in_values=True, invalid_row_handler=set_aside
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    if not len(table) or table.column(len(names) - 1)[-1].as_py() != _MARKER:
        return None
    return table.slice(0, len(table) - 1), misfits


def _misfit(path: str, dialect: Dialect, piece: str, line: int, rows: list[Any]) -> UsageError:
    lines, found = piece.replace("\r\n", "\n").replace("\r", "\n").split("\n"), []
    for row in rows[:3]:
        first = row.text.replace("\r", "\n").partition("\n")[0]
        where = f"line {line + lines.index(first)}" if first in lines else "a line"
        found.append(f"{where} has {row.actual_columns}: {first[:80]!r}")
    return UsageError(
        listing(
            f"split at {dialect.separator!r}, the first row of {path} has {len(dialect.names)} "
            "field(s), but",
            found,
            f"Mend these lines, name the separator, as in {spelled('separator', ';')}, or count "
            f"the lines above the header, as in {spelled('skip', 1)}.",
        )
    )


def _empty_rows(table: Any) -> np.ndarray:
    empty = np.full(len(table), table.num_columns > 1)  # in one column, "" is a missing value
    for column in table.itercolumns():
        if empty.any():
            empty &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy()
    return empty
