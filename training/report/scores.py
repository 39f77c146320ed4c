"""Reads the metric-NAME.jsonl files, and charts them."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from dnnlib.lenient_json import Journal, Json, as_dict, as_number, as_text
from training.report.charts import packed
from training.rundir.points import SNAPSHOT_NAME


class _Evaluation(NamedTuple):
    kimg: float
    snapshot: str
    results: dict[str, float]
    replaced: bool


def snapshot_kimg(name: str) -> float:
    match = SNAPSHOT_NAME.fullmatch(name)
    return float(match[1]) if match else math.nan


class Scores:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics: dict[str, tuple[tuple[int, ...], list[_Evaluation]]] = {}  # with the file's version

    def charts(self, files: Collection[str], best: Mapping[str, str]) -> list[Json]:
        charts = []
        for file in sorted(files):
            if (match := re.fullmatch(r"metric-(.+)\.jsonl", file)) and (evaluations := self._evaluations(file)):
                charts.append(_chart(match[1], evaluations, best.get(match[1]), files))
        return charts

    def _evaluations(self, file: str) -> list[_Evaluation]:
        """Returns the last evaluation at each kimg. Lines get marked in place, so a changed file is read whole."""
        try:
            status = (self._folder / file).stat()
        except OSError:
            return []
        version = status.st_ino, status.st_size
        if file not in self._metrics or self._metrics[file][0] != version:
            found = map(_evaluation, Journal(self._folder / file).new_lines())
            self._metrics[file] = version, sorted({each.kimg: each for each in found if each.kimg >= 0}.values())
        return self._metrics[file][1]


def _evaluation(line: Json) -> _Evaluation:
    snapshot = PurePath(as_text(line.get("snapshot_pkl"))).name
    kimg = as_number(line.get("kimg"))
    results = as_dict(line.get("results"))
    return _Evaluation(
        snapshot_kimg(snapshot) if math.isnan(kimg) else kimg,
        snapshot,
        {as_text(name): as_number(value) for name, value in results.items() if not name.endswith("_std")},
        bool(line.get("replaced")),
    )


def _chart(metric: str, evaluations: list[_Evaluation], best: str | None, files: Collection[str]) -> Json:
    names = dict.fromkeys(name for evaluation in evaluations for name in evaluation.results)
    chart: Json = {
        "title": as_text(metric),
        "x": packed((evaluation.kimg for evaluation in evaluations), 9),
        "series": [
            {
                "name": name.removeprefix(f"{metric}_"),
                "colour": colour,
                "y": packed((evaluation.results.get(name, math.nan) for evaluation in evaluations), 6),
            }
            for colour, name in enumerate(names)
        ],
        "log": True,
    }
    places = {each.snapshot: place for place, each in enumerate(evaluations) if not each.replaced}
    if best in places:
        chart["best"] = {"place": places[best], "snapshot": best, "kept": best in files}
    return chart
