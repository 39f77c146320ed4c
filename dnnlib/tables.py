"""Plain-text tables, the same on a terminal and in a log."""

import io
from collections.abc import Collection, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dnnlib.text import printable

_UNDERLINED_HEADER = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def text_table(
    title: str, rows: Sequence[Mapping[str, object]], notes: Sequence[str] = (), *, words: Collection[str] = ()
) -> str:
    """The columns in `words` are set to the left. The others are numbers."""
    screen = io.StringIO()
    if rows:
        table = Table(box=_UNDERLINED_HEADER, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading in rows[0]:
            table.add_column(heading, justify="left" if heading in words else "right")
        for row in rows:
            table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row.values()))
        Console(file=screen, width=240, color_system=None, force_jupyter=False).print(table)
    lines = [title, *(line.rstrip() for line in screen.getvalue().splitlines()), *map(printable, notes)]
    return "\n".join(lines)
