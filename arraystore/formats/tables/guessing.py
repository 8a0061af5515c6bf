"""Settle the type of each CSV column from all of its cells. A doubt is never settled silently."""

import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from arraystore.errors import UsageError, listing, warn
from arraystore.formats.tables.options import Options, spelled
from arraystore.formats.tables.spellings import Numbers, Spelling, matching, spellings

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"])
# What a person would take for a number or a date, perhaps with a currency or a unit.
_NUMERIC = r"[-+\x{2212}(\p{Sc} ]*\pN[\pN\pZ.,:/'T+-]*(\)|%|\pZ?\p{Sc}|\pZ\pL{1,3})?"
_NOTHING = pa.scalar(None, pa.string())


def _values(cells: Any) -> Any:
    cells = pc.utf8_trim_whitespace(cells)
    missing = pc.is_in(cells, _MISSING)
    return pc.if_else(missing, _NOTHING, cells) if missing.true_count else cells


def _reads(spelling: Spelling, cells: Any) -> bool:
    try:
        return spelling.note(cells)
    except ValueError:
        return False


class Guess:
    """What one column may still be."""

    def __init__(self, name: str, options: Options, as_text: bool) -> None:
        self.name, self._options = name, options
        self.left = [] if as_text else spellings(options.decimal, options.date_format)
        self.is_blank = True  # whether no cell has anything in it
        self.doubt = ""  # a cell that the two spellings left read differently
        self._has_empty = self._has_missing = self._has_values = False
        self._obstacle, self._is_numeric = "", False

    def note(self, cells: Any, path: str, above: int) -> None:
        """Learn from some cells, which have `above` rows of their file before them."""
        empty = pc.equal(cells, "").true_count
        self._has_empty |= empty > 0
        self.is_blank &= empty == len(cells)
        if not self.left:
            return
        values = _values(cells)
        self._has_missing |= values.null_count > 0
        if values.null_count == len(values):
            return

        def where(row: int) -> str:
            return f"{cells[row].as_py()[:60]!r} in row {above + row + 1} of {path}"

        before, self.left = self.left, [s for s in self.left if _reads(s, values)]
        if not self.left:
            numeric = matching(values, _NUMERIC)
            self._is_numeric = self._has_values or numeric.true_count >= numeric.false_count
            if self._is_numeric:
                self._obstacle = where(self._first_unread(values, before))
        elif len(self.left) == 2 and self.left[0].choice and not self.doubt:
            if isinstance(self.left[0], Numbers):
                differing = pc.match_substring_regex(values, "[.,]")
            else:
                differing = pc.not_equal(*(spelling.parse(values) for spelling in self.left))
            if differing.true_count:
                self.doubt = where(pc.index(differing, True).as_py())
        self._has_values = True

    def _first_unread(self, values: Any, tried: list[Spelling]) -> int:
        """The first row that the most lasting of the spellings `tried` cannot read."""
        fresh = spellings(self._options.decimal, self._options.date_format)
        kinds = {(type(spelling), spelling.choice) for spelling in tried}
        wanted = [n for n, s in enumerate(fresh) if (type(s), s.choice) in kinds]
        low, high = 0, len(values) - 1
        while low < high:
            middle = (low + high) // 2
            fresh = spellings(self._options.decimal, self._options.date_format)
            if any(_reads(fresh[n], values[: middle + 1]) for n in wanted):
                low = middle + 1
            else:
                high = middle
        return low

    @property
    def spelling(self) -> Spelling | None:
        return self.left[0] if self.left and self._has_values else None

    @property
    def type(self) -> Any:
        return self.spelling.type if self.spelling else pa.string()

    @property
    def has_nulls(self) -> bool:
        return self._has_missing if self.spelling else self._has_empty

    def parse(self, cells: Any) -> Any:
        if self.spelling:
            return self.spelling.parse(_values(cells))
        return pc.if_else(pc.equal(cells, ""), _NOTHING, cells) if self._has_empty else cells

    def explain(self) -> None:
        if self._is_numeric:
            warn(
                f"column {self.name!r} is kept as text, since {self._obstacle} is not exactly a "
                "number or date like the others; mend that cell, or see the csv options skip, "
                f"decimal and date_format; {spelled('text', self.name)} says that text is right"
            )


def settle(guesses: Sequence[Guess], separators: set[str]) -> None:
    """Choose between rival spellings by what other columns show, or list those in doubt."""
    shown = {
        guess.left[0].choice
        for guess in guesses
        if len(guess.left) == 1 and guess.left[0].choice is not None
    }
    problems = []
    for guess in guesses:
        if len(guess.left) != 2 or not guess.doubt:
            continue
        known = [spelling for spelling in guess.left if spelling.choice in shown]
        numbers = isinstance(guess.left[0], Numbers)
        # A point in a file of commas is a decimal point, unless other columns say otherwise.
        if len(known) == 1:
            guess.left = known
        elif numbers and (separators != {","} or known or "." not in guess.doubt.split()[0]):
            problems.append(
                f"{guess.name}: {guess.doubt} may have decimals or thousands; pass "
                f"{spelled('decimal', '.')} or {spelled('decimal', ',')}"
            )
        elif not numbers:
            mark = re.findall("[-/.]", guess.doubt)[0]
            day, month = (mark.join(order) for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y")))
            problems.append(
                f"{guess.name}: {guess.doubt} may have the day or the month first; pass "
                f"{spelled('date_format', day)} or {spelled('date_format', month)}"
            )
    if problems:
        advice = "The csv option text keeps a column as it is written."
        raise UsageError(listing("these columns can be read in two ways", problems, advice))
    for guess in guesses:
        guess.explain()
