"""CSV files, read twice: once to settle each column's type from all its cells, and once to copy."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from arraystore.errors import NoSuchMemberError, StaleError
from arraystore.formats.tables import arrow, records
from arraystore.formats.tables.dialect import dialect_of, sniffer
from arraystore.formats.tables.guessing import Guess, settle
from arraystore.formats.tables.options import Options
from arraystore.formats.tables.table import Attributes, Batch, Table, array_names, check_alike


class CsvTable(Table):
    def __init__(self, paths: Sequence[str], names: Sequence[str] | None, options: Options) -> None:
        super().__init__(paths, names)
        self.files, self._options = list(paths), options
        with sniffer() as sniff:
            self._dialects = [dialect_of(path, options, sniff) for path in paths]
        self._places = [
            {f"/{name}": number for number, name in enumerate(array_names(dialect.names))}
            for dialect in self._dialects
        ]
        self._headings = {
            path: dialect.names[number]
            for dialect, places in zip(self._dialects, self._places, strict=True)
            for path, number in places.items()
        }
        self.columns = list(self._headings)
        self._counts = [0] * len(paths)

    def _lengths(self) -> list[int]:
        return self._counts

    def _text_columns(self) -> set[str]:
        """The columns that the option `text` names. A string may list several, between commas."""
        known = {name: path for path, name in reversed(self._headings.items())}
        known |= {path[1:]: path for path in self.columns}
        found = set()
        for given in self._options.text:
            for name in [given] if given in known else map(str.strip, given.split(",")):
                if name not in known and name != "*":
                    raise NoSuchMemberError(
                        f"the csv option text names {name!r}, but the columns of {self.files[0]} "
                        f"are {', '.join(path[1:] for path in self.columns[:50])}"
                    )
                found.update([known[name]] if name in known else self.columns)
        return found

    def _cells(
        self, file: int, columns: Sequence[str], report: bool = False
    ) -> Iterator[list[Any]]:
        places = [self._places[file][path] for path in columns]
        return records.cells(
            self.files[file], self._dialects[file], self._options.encoding, places, report
        )

    def _read(self, columns: Sequence[str]) -> tuple[Iterator[Batch], Attributes]:
        present = (dict.fromkeys(places, "present") for places in self._places)
        check_alike(columns, list(zip(self.files, present, strict=True)))
        as_text = self._text_columns()
        guesses = {path: Guess(path[1:], self._options, path in as_text) for path in columns}
        for file, name in enumerate(self.files):
            self._counts[file] = 0
            for batch in self._cells(file, columns, report=True):
                for guess, cells in zip(guesses.values(), batch, strict=True):
                    guess.note(cells, name, self._counts[file])
                self._counts[file] += len(batch[0])
        settle(list(guesses.values()), {dialect.separator for dialect in self._dialects})
        for path in reversed(self.columns):  # a separator that ends every line makes no column
            if self._headings[path] or len(guesses) == 1 or path not in guesses:
                break
            if not guesses[path].is_blank:
                break
            del guesses[path]
        named = any(self._headings.values())
        leaves = {
            path: arrow.Leaf(self._headings[path] if named else path[1:], guess.type, 0)
            for path, guess in guesses.items()
        }
        layout = arrow.Layout(leaves, self.columns)
        for path, guess in guesses.items():
            if guess.has_nulls:
                layout.note_nulls((path, 0))
        return self._batches(guesses, layout), layout.attributes()

    def _batches(self, guesses: dict[str, Guess], layout: arrow.Layout) -> Iterator[Batch]:
        yield layout.convert({path: pa.nulls(0, guess.type) for path, guess in guesses.items()})
        for file, name in enumerate(self.files):
            for batch in self._cells(file, list(guesses)):
                try:
                    pairs = zip(guesses.items(), batch, strict=True)
                    converted = layout.convert(
                        {p: guess.parse(cells) for (p, guess), cells in pairs}
                    )
                except ValueError as error:
                    raise StaleError(
                        f"{name} changed while it was being read, or needs the csv option text: "
                        f"{error}"
                    ) from None
                yield converted
