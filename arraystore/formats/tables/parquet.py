"""Parquet files and directories, read a few MiB at a time whatever the size of a row group."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arraystore.errors import ArrayStoreError, DamagedError, UnsupportedError, listing
from arraystore.formats.tables import arrow, finding
from arraystore.formats.tables.opening import open_file
from arraystore.formats.tables.table import Attributes, Batch, Table, array_names, check_alike
from arraystore.model import dtypes
from arraystore.storage.location import Location
from arraystore.units import MIB

_BATCH_BYTES, _MOST_ROWS = 4 * MIB, 16384


@contextmanager
def _reading(path: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError | ArrayStoreError) or getattr(error, "errno", None):
            raise
        kind = UnsupportedError if isinstance(error, NotImplementedError) else DamagedError
        raise kind(f"cannot read {path} as Parquet: {error}") from None


@contextmanager
def _opened(path: Location, int96: str = "us") -> Iterator[pq.ParquetFile]:
    with open_file(path) as source, _reading(path):
        yield pq.ParquetFile(
            source,
            buffer_size=MIB // 8,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96,
            page_checksum_verification=True,
        )


def _width(kind: pa.DataType) -> int:
    """The number of Parquet's own, flat columns that hold an Arrow type."""
    kind = arrow.stored_type(kind)
    return sum(_width(kind.field(i).type) for i in range(kind.num_fields)) or 1


class _File:
    """One file. Its top-level columns are known by their paths."""

    def __init__(self, path: Location, partition: dict[str, pa.Scalar]) -> None:
        self.path = path
        with _opened(path) as file:
            schema, self.length = file.schema_arrow, file.metadata.num_rows
            old = [column.physical_type == "INT96" for column in file.schema]
        keys = [key for key in partition if key not in schema.names]
        paths = [f"/{name}" for name in array_names([*schema.names, *keys])]
        self._constants = {
            at: partition[key] for at, key in zip(paths[len(schema) :], keys, strict=True)
        }
        self.leaves: dict[str, arrow.Leaf] = {}
        self._types, self._flat, start = {}, {}, 0
        for at, field in zip(paths, schema, strict=False):
            self._types[at], self._flat[at] = field.type, range(start, start + _width(field.type))
            self.leaves |= arrow.leaves(at, field.name, field.type)
            start = self._flat[at].stop
        for key, (at, value) in zip(keys, self._constants.items(), strict=True):
            self.leaves[at] = arrow.Leaf(key, value.type, 0)
        self.int96 = [at for at, flat in self._flat.items() if any(old[i] for i in flat)]

    def batches(
        self, columns: Sequence[str], nanoseconds: bool = False
    ) -> Iterator[dict[str, pa.Array]]:
        """Arrow arrays of some columns, in that order. The first batch is empty."""
        stored = [path for path in self._flat if path in columns]
        flat = [index for path in stored for index in self._flat[path]]

        def completed(arrays: Sequence[pa.Array], count: int) -> dict[str, pa.Array]:
            found = dict(zip(stored, arrays, strict=True))
            return {
                path: found[path] if path in found else pa.repeat(self._constants[path], count)
                for path in columns
            }

        with _opened(self.path, "ns" if nanoseconds else "us") as file:
            types = dict(zip(self._flat, file.schema_arrow.types, strict=True))
            yield completed([pa.nulls(0, types[path]) for path in stored], 0)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                chunks = map(group.column, flat)
                size = sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks)
                rows = max(1, min(_MOST_ROWS, _BATCH_BYTES * group.num_rows // max(1, size)))
                # Columns go by number, since names may repeat or hold dots.
                for batch in file.reader.iter_batches(rows, [number], flat, use_threads=False):
                    yield completed(batch.columns, batch.num_rows)

    def survey(self, columns: Sequence[str], layout: arrow.Layout) -> None:
        """Tell the layout about nulls and lists. Only what statistics leave open is read.

        Wrong statistics cannot hide a null, since `Layout.convert` refuses one that has no mask.
        """
        unknown = []
        with _opened(self.path) as file:
            groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
            for path in columns:
                if path in self._constants:
                    count = self.length * (not self._constants[path].is_valid)
                elif arrow.stored_type(self._types[path]).num_fields:
                    count = None
                else:
                    each = [group.column(self._flat[path][0]).statistics for group in groups]
                    known = all(s is not None and s.has_null_count for s in each)
                    count = sum(s.null_count for s in each) if known else None
                if count is None:
                    unknown.append(path)
                elif count:
                    layout.note_nulls((path, 0))
        for batch in self.batches(unknown) if unknown else ():
            layout.note(batch)

    def instants(self, columns: Sequence[str]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """INT96 times as microseconds, which may round, and as nanoseconds, which may overflow."""
        if not (old := [path for path in columns if path in self.int96]):
            return
        for coarse, fine in zip(self.batches(old), self.batches(old, True), strict=True):
            for path in old:
                pairs = zip(
                    arrow.walk(path, coarse[path]), arrow.walk(path, fine[path]), strict=True
                )
                for (place, us, _), (_, ns, _) in pairs:
                    if pa.types.is_timestamp(us.type) and us.type != ns.type:
                        yield place[0], _ticks(us), _ticks(ns)


def _top(path: str) -> str:
    return "/" + path.split("/")[1]


def _ticks(times: pa.Array) -> np.ndarray:
    return times.drop_null().view(pa.int64()).to_numpy()


def _typed(partitions: list[dict[str, str | None]]) -> list[dict[str, pa.Scalar]]:
    """Partition values as integers or dates where that keeps every spelling, or else as text."""
    types = {}
    for key in {key for partition in partitions for key in partition}:
        values = pa.array([partition.get(key) for partition in partitions], pa.string())
        types[key] = pa.string()
        for kind in (pa.int64(), pa.date32()):
            with suppress(pa.ArrowInvalid):
                if values.cast(kind).cast(pa.string()) == values:
                    types[key] = kind
                    break
    return [
        {key: pa.scalar(value, pa.string()).cast(types[key]) for key, value in partition.items()}
        for partition in partitions
    ]


class ParquetTable(Table):
    def __init__(self, paths: Sequence[Location], names: Sequence[str] | None) -> None:
        super().__init__(paths, names)
        found = [finding.parquet_files(path) for path in paths]
        self._counts = [len(files) for files in found]
        self.files = [file for files in found for file, _ in files]
        if names is not None or self.files != list(paths):  # One file, named alone, is just a file.
            finding.refuse_managed(self.files)
        partitions = _typed([partition for files in found for _, partition in files])
        self._files = list(map(_File, self.files, partitions))
        self.columns = list(dict.fromkeys(path for file in self._files for path in file.leaves))

    def _lengths(self) -> list[int]:
        lengths = (file.length for file in self._files)
        return [sum(itertools.islice(lengths, count)) for count in self._counts]

    def _read(self, columns: Sequence[str]) -> tuple[Iterator[Batch], Attributes]:
        check_alike(
            columns,
            [(f.path, {path: leaf.show() for path, leaf in f.leaves.items()}) for f in self._files],
        )
        chosen = {path: self._files[0].leaves[path] for path in columns}
        self._refuse(
            {
                path: f"no array can hold {leaf.show()}"
                for path, leaf in chosen.items()
                if arrow.dtype_of(leaf.type) is None or leaf.depth >= dtypes.DEEPEST_TYPE
            }
        )
        tops = list(dict.fromkeys(_top(path) for path in columns))
        fine = self._needing_nanoseconds(tops, columns)
        for path in fine:
            chosen[path] = chosen[path]._replace(type=pa.timestamp("ns", chosen[path].type.tz))
        layout = arrow.Layout(chosen, self.columns)
        for file in self._files:
            file.survey(tops, layout)
        return self._batches(tops, layout, fine), layout.attributes()

    def _batches(self, tops: list[str], layout: arrow.Layout, fine: set[str]) -> Iterator[Batch]:
        for file in self._files:
            batches = map(layout.convert, file.batches(tops))
            if fine:  # the unit of INT96 is chosen for a whole file, so it is read in both
                exact = map(layout.convert, file.batches(tops, nanoseconds=True))
                batches = map(lambda us, ns: us | {p: ns[p] for p in fine}, batches, exact)
            with _reading(file.path):
                yield from batches

    def _needing_nanoseconds(self, tops: list[str], columns: Sequence[str]) -> set[str]:
        """The INT96 columns that microseconds would round. No one unit spans that type."""
        fine, far = set(), set()
        for file in self._files:
            for path, us, ns in file.instants(tops):
                if path in columns and (us * 1000 != ns).any():  # both sides wrap around alike
                    fine.add(path)
                if (np.abs(us) >= 2**63 // 1000).any():
                    far.add(path)
        rough = {path for path in fine for f in self._files if _top(path) not in f.int96}
        problem = "its times need nanoseconds, but some are in microseconds or outside 1678 to 2261"
        self._refuse(dict.fromkeys(sorted(fine & (far | rough)), problem))
        return fine

    def _refuse(self, problems: dict[str, str]) -> None:
        if problems:
            lines = [f"{path[1:]}: {problem}" for path, problem in problems.items()]
            names = [path[1:] for path in problems]
            advice = f"To go on without them, pass exclude={names!r} (--exclude for each)."
            raise UnsupportedError(listing(f"cannot carry all of {self._paths[0]}", lines, advice))
