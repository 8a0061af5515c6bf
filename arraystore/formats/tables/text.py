"""Plain text, a line a row."""

import itertools
from collections.abc import Iterator, Sequence

from arraystore.formats.tables.opening import open_text
from arraystore.formats.tables.options import Options
from arraystore.formats.tables.table import Attributes, Batch, Table
from arraystore.model import dtypes, elements
from arraystore.storage.location import Location
from arraystore.units import MIB


class TextTable(Table):
    def __init__(
        self, paths: Sequence[Location], names: Sequence[str] | None, options: Options
    ) -> None:
        super().__init__(paths, names)
        self.columns, self.files, self._options = ["/text"], list(paths), options

    def _lines(self, path: Location) -> Iterator[list[str]]:
        with open_text(path, self._options.encoding, self._options.skip or 0) as text:
            while lines := text.readlines(MIB // 4):
                yield lines

    def _batches(self) -> Iterator[Batch]:
        for lines in itertools.chain([list[str]()], *map(self._lines, self.files)):
            rows = [line.removesuffix("\n") for line in lines]
            yield {"/text": elements.listed(rows, dtypes.TEXT)}

    def _read(self, columns: Sequence[str]) -> tuple[Iterator[Batch], Attributes]:
        return self._batches(), {"/text": {}}

    def _lengths(self) -> list[int]:
        return [sum(map(len, self._lines(path))) for path in self.files]
