"""`--keep`: removes old snapshots, but never the best by any metric."""

import math
from pathlib import Path

from training.rewind import records

_HIGHER_IS_BETTER = ("is", "pr")  # how those metrics' names begin


def snapshot_name(images: int) -> str:
    return f"network-snapshot-{images // 1000:06}.pkl"


def best_snapshots(folder: Path) -> dict[str, str]:
    """The file name, for each figure that a metric gives."""
    scores: dict[str, dict[str, float]] = {}
    for path in sorted(folder.glob("metric-*.jsonl")):
        for _, record in records(path.read_bytes()):
            for name, value in record.get("results", {}).items():
                if isinstance(value, int | float) and math.isfinite(value) and not name.endswith("_std"):
                    scores.setdefault(name, {})[Path(record.get("snapshot_pkl") or "").name] = value
    return {
        name: (max if name.startswith(_HIGHER_IS_BETTER) else min)(values, key=values.__getitem__)
        for name, values in scores.items()
    }


def prune_snapshots(folder: Path, latest: str, keep: int) -> None:
    """Keeps so many, up to `latest`. Any later ones are from before a restart, and will be replaced."""
    best = set(best_snapshots(folder).values())
    names = sorted(path.name for path in folder.glob("network-snapshot-" + "[0-9]" * 6 + ".pkl") if path.name <= latest)
    for name in set(names[:-keep]) - best:
        (folder / name).unlink(missing_ok=True)
