"""Turns health figures into the findings and charts that report.html and the page of diagnose.py both show."""

import math
from collections.abc import Sequence

from dnnlib.text import printable, printable_lines
from training.report.charts import packed
from training.rundir.codec import Json
from training.rundir.health import Cure, Figures, Finding, HealthLine


def findings_of(figures: Figures, cures: Sequence[Cure]) -> list[Json]:
    """Returns each finding with its cures, in the form that assets/findings.js shows."""

    def describe(cure: Cure) -> Json:
        return {"advice": printable_lines(cure.advice), "command": printable(cure.command)}

    return [
        {"name": finding, "cures": [describe(cure) for cure in cures if cure.finding == finding]}
        for finding in dict.fromkeys(figures.findings)
    ]


def health_charts(history: Sequence[HealthLine]) -> list[Json]:
    """Charts each figure of the fakes beside that of the reals, and the scores of --holdout if there are any."""
    lines = [line for line in history if line.kimg is not None and line.kimg >= 0]

    def column(figure: str, factor: float = 1) -> list[float]:
        values = (getattr(line, figure) for line in lines)
        return [math.nan if value is None else factor * value for value in values]

    def chart(title: str, hint: str, columns: dict[str, list[float]], **options: object) -> list[Json]:
        # The reals' level means nothing by itself, so there is no chart unless the first column has a value.
        if all(map(math.isnan, next(iter(columns.values())))):
            return []
        # The second column is the yardstick, and gets the colour that the reals have in the other charts.
        series = [{"name": name, "colour": 1 - n, "y": packed(y)} for n, (name, y) in enumerate(columns.items())]
        return [{"title": title, "hint": hint, "x": packed(column("kimg"), 9), "series": series, **options}]

    def alarms(finding: Finding) -> list[int]:
        return [place for place, line in enumerate(lines) if finding in line.findings]

    def shares(title: str, hint: str, finding: Finding) -> list[Json]:
        columns = {"Generated": column(finding, 100), "Real": column(f"{finding}_among_reals", 100)}
        # The axis reaches at least 10%, so that one odd image does not look like a peak.
        return chart(title, hint, columns, unit="%", span=[0, 10], alarms=alarms(finding))

    variety = {"Generated": column("variety"), "Real": [1.0] * len(lines)}
    scores = {"Trained on": column("score_trained"), "Held out": column("score_held_out")}
    return [
        *chart("Variety", "How far apart the images are", variety, span=[0], alarms=alarms("collapse")),
        *shares("Copies", "% that copy a training image", "copies"),
        *shares("Leak", "% that look augmented", "leak"),
        *chart(
            "Held-out images",
            "The discriminator's mean logit on reals. A growing gap means that it is memorising those it trains on",
            scores,
        ),
    ]


def findings_by_grid(history: Sequence[HealthLine]) -> dict[float, list[Finding]]:
    """Returns the findings by the kimg in a sample grid's name. A grid is of the latest snapshot within that kimg."""
    return {int(line.kimg): line.findings for line in history if line.kimg is not None}
