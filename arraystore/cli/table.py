"""Plain-text tables, which read the same on a terminal and in a pipe."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Text from a file, with the control characters that could drive a terminal spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Align columns, those in `right` to the right. The last cell of a short row may run on."""
    cells = [[printable(cell) for cell in row] for row in rows]
    count = len(cells[0])
    sized = [row if len(row) == count else row[:-1] for row in cells]
    widths = [max(len(row[i]) for row in sized if i < len(row)) for i in range(count)]
    return "\n".join(
        "  ".join(
            (c.rjust if i in right else c.ljust)(widths[i]) for i, c in enumerate(row)
        ).rstrip()
        for row in cells
    )
