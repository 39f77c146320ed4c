"""Plain-text tables, the same on a terminal and in a log."""

from collections.abc import Collection, Mapping, Sequence

from rich.cells import cell_len

from dnnlib.text import printable


def text_table(
    title: str, rows: Sequence[Mapping[str, object]], notes: Sequence[str] = (), *, words: Collection[str] = ()
) -> str:
    """The columns in `words` are set to the left. rich's own tables take most of a second for a thousand rows."""
    columns = []
    for heading in rows[0] if rows else ():
        cells = [heading, *("-" if row[heading] is None else printable(str(row[heading])) for row in rows)]
        width = max(map(cell_len, cells))
        gaps = (" " * (width - cell_len(cell)) for cell in cells)
        columns.append([cell + gap if heading in words else gap + cell for cell, gap in zip(cells, gaps, strict=True)])
    lines = ["  ".join(cells) for cells in zip(*columns, strict=True)]
    rule = ["-" * cell_len(line) for line in lines[:1]]
    return "\n".join([title, *map(str.rstrip, [*lines[:1], *rule, *lines[1:]]), *map(printable, notes)])
