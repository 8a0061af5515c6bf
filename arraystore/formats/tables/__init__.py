"""Parquet, CSV and plain text, read as batches with one array for each column."""

from collections.abc import Sequence


def are_tables(paths: Sequence[str]) -> bool:
    return False
