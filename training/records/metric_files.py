"""A run folder's metric-NAME.jsonl files, and the snapshots that they rank."""

import math
from contextlib import suppress
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import append
from metrics.catalogue import Metric, parse_metrics
from training.records.rewind import records


def record_metric(folder: Path, metric: Metric, line: str) -> None:
    append(_path(folder, metric), f"{line}\n".encode())


def scored_kimgs(folder: Path, metric: Metric) -> list[float]:
    """At which the run itself has computed it."""
    path = _path(folder, metric)
    return [record["kimg"] for _, record in records(path.read_bytes()) if "kimg" in record] if path.exists() else []


def best_snapshots(folder: Path) -> dict[str, str]:
    """The file's name, by the metric's."""
    best = {}
    for path in folder.glob("metric-*.jsonl"):
        with suppress(InputError, ValueError):  # some other program's metric, or no score yet
            (metric,) = parse_metrics(path.stem.removeprefix("metric-"))
            lines = [record for _, record in records(path.read_bytes())]
            scores = {
                Path(str(record.get("snapshot_pkl"))).name: score
                # The run's own lines have `kimg`. Those of calc_metrics.py may be for other data.
                for record in [record for record in lines if "kimg" in record] or lines
                if isinstance(score := record.get("results", {}).get(metric.ranking_key), int | float)
                and math.isfinite(score)
            }
            best[metric.name] = (min if metric.lower_is_better else max)(scores, key=scores.__getitem__)
    return best


def prune_snapshots(folder: Path, latest: str, keep: int) -> None:
    """Keeps the best, and so many up to `latest`. Any later ones are from before a restart, and will be replaced."""
    names = sorted(path.name for path in folder.glob("network-snapshot-" + "[0-9]" * 6 + ".pkl") if path.name <= latest)
    for name in set(names[:-keep]) - set(best_snapshots(folder).values()):
        (folder / name).unlink(missing_ok=True)


def _path(folder: Path, metric: Metric) -> Path:
    return folder / f"metric-{metric.name}.jsonl"
