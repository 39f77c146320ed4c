"""Writes a table for a paper as text, Markdown, LaTeX, CSV or JSON. In each of them, the users' names stay text."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from dnnlib.terminal import text_table
from dnnlib.text import printable
from training.report.groups import Sample
from training.report.overview import cells_of
from training.report.summary import Column, Result, Row, Summary

_LEGEND = "Mean \N{PLUS-MINUS SIGN} sample standard deviation over n seeds. Best is of each run's best snapshot."

# An underscore within a word is no emphasis, and is left as it is for those who read the source.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$@]|:(?! )|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
_LATEX_SPECIAL = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # At the start of a row, these would be read as arguments of the \\ before them.
        **{character: f"{{{character}}}" for character in "[*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "\N{PLUS-MINUS SIGN}": r"$\pm$",
    }
)
# A spreadsheet takes a cell that begins like this for a formula, and one that is all like this for a number or a date.
_NOT_TEXT_IN_A_SPREADSHEET = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[0-9][0-9.,:/eE+%-]*$")


class _Cells(NamedTuple):
    """A column as people read it. Words are aligned left, and figures right."""

    heading: str
    cells: list[str]
    are_words: bool = False


def formatted(summary: Summary, format_name: str) -> str:
    writers = {"text": _text, "md": _markdown, "latex": _latex, "csv": _csv, "json": _json}
    return writers[format_name](summary)


def _text(summary: Summary) -> str:
    columns = _readable(summary)
    rows = [{column.heading: column.cells[place] for column in columns} for place in range(len(summary.rows))]
    words = {column.heading for column in columns if column.are_words}
    return text_table("", rows, [_LEGEND], words=words).removeprefix("\n")


def _markdown(summary: Summary) -> str:
    columns = _readable(summary)
    head, *body = _aligned(columns, lambda text: _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text))
    rule = [
        "-" * cell_len(cell) if column.are_words else f"{'-' * (cell_len(cell) - 1)}:"
        for cell, column in zip(head, columns, strict=True)
    ]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in (head, rule, *body)), "", _LEGEND])


def _latex(summary: Summary) -> str:
    columns = _readable(summary)

    def escaped(text: str) -> str:
        # Two hyphens would become a dash.
        return re.sub("-(?=-)", "-{}", text.translate(_LATEX_SPECIAL))

    head, *body = (rf"{' & '.join(row)} \\" for row in _aligned(columns, escaped))
    alignment = "".join("l" if column.are_words else "r" for column in columns)
    begin = [r"% This needs \usepackage{booktabs}.", f"% {_LEGEND}", rf"\begin{{tabular}}{{{alignment}}}"]
    return "\n".join([*begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _csv(summary: Summary) -> str:
    """Gives each figure a column of its own, unrounded."""

    def figures(name: str, sample: Sample) -> dict[str, Any]:
        return {f"{name} {part}": value for part, value in sample._asdict().items()}

    def record(row: Row) -> dict[str, Any]:
        cells: dict[str, Any] = {"name": row.name, **row.settings, "changes": " ".join(row.history)}
        cells["n"] = len(row.group.runs)
        for column in summary.columns:
            kimg, at_kimg, best = row.results.get(column.name, (None, Sample.of([]), Sample.of([])))
            cells[f"{column.name} kimg"] = kimg
            cells |= figures(column.name, at_kimg) | figures(f"best {column.name}", best)
        cells |= {"sec_per_kimg mean": row.sec_per_kimg.mean, "sec_per_kimg std": row.sec_per_kimg.std}
        cells |= {"peak_gpu_gib": row.peak_gpu_gib, "peak_host_gib": row.peak_host_gib}
        return cells | {"cards": "; ".join(row.cards)}

    records = list(map(record, summary.rows))
    output = io.StringIO()
    # All text is quoted, so that a spreadsheet that also splits at semicolons finds no second cell in a name.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_spreadsheet_cell, cells) for cells in (records[0], *(each.values() for each in records)))
    return output.getvalue().removesuffix("\n")


def _spreadsheet_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if _NOT_TEXT_IN_A_SPREADSHEET.match(text) else text


def _json(summary: Summary) -> str:
    def scores(column: Column, result: Result) -> dict[str, Any]:
        return {
            "lower_is_better": column.lower_is_better,
            "kimg": result.kimg,
            **result.at_kimg._asdict(),
            "best": result.best._asdict(),
        }

    rows = [
        {
            "name": row.name,
            "n": len(row.group.runs),
            "runs": [
                {"name": run.name, "folder": os.path.abspath(run.folder), "seed": run.settings["seed"]}
                for run in row.group.runs
            ],
            "differences": row.settings,
            "changes": row.history,
            "metrics": {
                column.name: scores(column, row.results[column.name])
                for column in summary.columns
                if column.name in row.results
            },
            "sec_per_kimg": row.sec_per_kimg._asdict(),
            "peak_gpu_gib": row.peak_gpu_gib,
            "peak_host_gib": row.peak_host_gib,
            "cards": row.cards,
        }
        for row in summary.rows
    ]
    return json.dumps({"rows": rows, "warnings": summary.warnings}, indent=2)


def _readable(summary: Summary) -> list[_Cells]:
    rows = summary.rows
    columns = [_Cells("Runs", [row.name for row in rows], are_words=True)]
    for name in rows[0].settings:
        values = [row.settings[name] for row in rows]
        columns.append(_Cells(name, cells_of(name, values), are_words=any(isinstance(each, str) for each in values)))
    if any(row.history for row in rows):
        columns.append(_Cells("Changes", [" ".join(row.history) or "-" for row in rows], are_words=True))
    columns.append(_Cells("n", [str(len(row.group.runs)) for row in rows]))
    for column in summary.columns:
        columns += _score_columns(column, rows)
    speeds = [row.sec_per_kimg.mean for row in rows]
    return [
        *columns,
        _Cells("s/kimg", ["-" if speed is None else f"{speed:.2f}" for speed in speeds]),
        _Cells("Peak GiB", list(map(_peak, rows))),
        _Cells("Cards", ["; ".join(row.cards) or "-" for row in rows], are_words=True),
    ]


def _score_columns(column: Column, rows: Sequence[Row]) -> list[_Cells]:
    results = [row.results.get(column.name) for row in rows]
    spec = _format_for([sample for result in results if result for sample in (result.at_kimg, result.best)])

    def cell(row: Row, sample: Sample | None, kimg: float | None = None) -> str:
        if sample is None or sample.mean is None:
            return "-"
        deviation = "" if sample.std is None else f" \N{PLUS-MINUS SIGN} {sample.std:{spec}}"
        where = "" if kimg is None else f" at {kimg:g} kimg"
        return f"{sample.mean:{spec}}{deviation}{where}{f' (n={sample.n})' if sample.n < len(row.group.runs) else ''}"

    pairs = list(zip(rows, results, strict=True))
    if column.kimg is None:
        at_kimg = _Cells(column.name, [cell(row, r.at_kimg, r.kimg) if r else "-" for row, r in pairs])
    else:
        at_kimg = _Cells(f"{column.name} at {column.kimg:g} kimg", [cell(row, r and r.at_kimg) for row, r in pairs])
    return [at_kimg, _Cells(f"Best {column.name}", [cell(row, r and r.best) for row, r in pairs])]


def _format_for(samples: Sequence[Sample]) -> str:
    """Returns one format for a column, which shows three digits of its smallest mean and one of each deviation.

    It adds no more than two digits for a deviation, and gives up on fixed decimals for very small or large figures.
    """

    def decimals(value: float, digits: int) -> int:
        return max(digits - 1 - math.floor(math.log10(abs(value))), 0)

    means = [sample.mean for sample in samples if sample.mean]
    for_means = max((decimals(mean, 3) for mean in means), default=0)
    for_deviations = max((decimals(sample.std, 1) for sample in samples if sample.std), default=0)
    if for_means > 7 or any(abs(mean) >= 1e9 for mean in means):
        return ".3g"
    return f".{min(max(for_means, for_deviations), for_means + 2)}f"


def _peak(row: Row) -> str:
    if row.peak_gpu_gib:
        return f"{row.peak_gpu_gib:.2f}"
    return f"{row.peak_host_gib:.2f} (host)" if row.peak_host_gib else "-"


def _aligned(columns: Sequence[_Cells], escaped: Callable[[str], str]) -> list[tuple[str, ...]]:
    """Returns the row of headings and then the others, with each cell escaped and padded to its column's width."""
    padded = []
    for column in columns:
        cells = [escaped(printable(cell)) for cell in (column.heading, *column.cells)]
        width = max(3, *map(cell_len, cells))
        padded.append(
            [
                set_cell_size(cell, width) if column.are_words else " " * (width - cell_len(cell)) + cell
                for cell in cells
            ]
        )
    return list(zip(*padded, strict=True))
