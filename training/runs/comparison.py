"""Compares a run with its reproduction: their digests, their settings and their weights."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.text import counted
from gpu_planner.plans.shares import Split
from training.config.recipe import Recipe
from training.engine.phases import split_of
from training.rundir.record import plans_from_the_beginning, read_manifest


def compare_runs(original: Path, again: Path) -> tuple[bool, str]:
    """Returns whether the weights are the same at every snapshot that both runs have, and a report."""
    manifests = read_manifest(original), read_manifest(again)
    then, now = ({entry["step"]: entry for entry in manifest["snapshots"]} for manifest in manifests)
    steps = sorted(then.keys() & now.keys())
    unequal = [step for step in steps if then[step].get("digest") != now[step]["digest"]]
    if not unequal:
        where = f"{counted(len(steps), 'snapshot')}, up to {now[steps[-1]]['kimg']:g} kimg"
        return True, f"Reproduced: the digests of the weights match at {where}."

    first = now[unequal[0]]["kimg"]
    lines = [f"Not reproduced: the digests differ at {len(unequal)} of {len(steps)} snapshots, from {first:g} kimg."]
    differences = _differences_in_setting(manifests, steps[-1])
    lines += ["What differs in the setting:" if differences else "Nothing that is recorded differs in the setting."]
    lines += [f"  {name}: {before} before, {after} now" for name, (before, after) in differences.items()]
    if not all(entry["computing"]["deterministic"] for entry in manifests[0]["plans"]):
        lines.append("The run was made without --deterministic, so cards need not round alike twice.")

    files_then, files_now = _files_by_step(then), _files_by_step(now)
    distances = (
        _distance(original / files_then[step], again / files_now[step], now[step]["kimg"])
        for step in reversed(unequal)
        if step in files_then and step in files_now
    )
    lines.append(next(filter(None, distances), "The run no longer has those snapshots, to measure the distance by."))
    return False, "\n".join(lines)


def _files_by_step(snapshots: dict[int, dict[str, Any]]) -> dict[int, str]:
    """Returns the file that holds each step's weights. Of several entries with one name, that is so for the last."""
    steps = {entry.get("file"): step for step, entry in sorted(snapshots.items())}
    return {step: name for name, step in steps.items() if name}


def _differences_in_setting(manifests: Sequence[dict[str, Any]], last_step: int) -> dict[str, tuple[Any, Any]]:
    """Returns the two runs' values of each thing that differs, under the first plan in which it does."""
    plans = [plan for manifest in manifests for plan in plans_from_the_beginning(manifest)]
    starts = {plan["step"] for plan in plans if plan["step"] < last_step}
    differences: dict[str, tuple[Any, Any]] = {}
    for start in sorted(starts):
        before, after = (_setting(manifest, start) for manifest in manifests)
        for name in before | after:
            if before.get(name) != after.get(name):
                differences.setdefault(name, (before.get(name), after.get(name)))
    return differences


def _setting(manifest: dict[str, Any], step: int) -> dict[str, Any]:
    entry = [entry for entry in plans_from_the_beginning(manifest) if entry["step"] <= step][-1]
    ranks = entry["plan"]["ranks"]
    columns = {"the cards": "name", "the shares": "batch", "the micro-batches": "micro_batch"}
    return {
        **{name: ", ".join(str(rank[key]) for rank in ranks) for name, key in columns.items()},
        "the fakes' shares": _fakes(entry),
        "simulated": entry["plan"]["simulated"],
        "the numerics": ", ".join(entry["numerics"]),
        **{f"--{name.replace('_', '-')}": value for name, value in entry["computing"].items() if name != "workers"},
        **{f"the {name}": entry[name] for name in ("kernels", "threads", "cpu", "transport")},
        "the cpu's instructions": entry.get("cpu_instructions", "unknown"),
        **entry["versions"],
        "the source code": entry["source"]["digest"],
        "the dataset": entry["data"]["digest"],
    }


def _fakes(entry: dict[str, Any]) -> str:
    split = recorded_split(Recipe.from_document(entry["recipe"]), entry["plan"]["ranks"])
    return " + ".join("/".join(map(str, shares)) for shares in split.fakes.values() if any(shares))


def recorded_split(recipe: Recipe, ranks: list[dict[str, Any]]) -> Split:
    """Returns the shares of a manifest's plan. Where it records no fakes, they were in proportion to the reals."""
    fakes = {name: [rank["fakes"][name] for rank in ranks] for name in ranks[0].get("fakes", ())}
    return split_of(recipe, [rank["batch"] for rank in ranks], fakes)


def _distance(first: Path, second: Path, kimg: float) -> str | None:
    from torch_utils.snapshots.reader import read_snapshot  # and torch, on the CPU only

    try:
        with first.open("rb") as one, second.open("rb") as other:
            snapshots = read_snapshot(one, str(first)), read_snapshot(other, str(second))
    except (OSError, InputError):
        return None
    parts = []
    for name in ("G", "D", "G_ema"):
        pairs = list(zip(*(snapshot[name].parameters() for snapshot in snapshots), strict=True))
        if any(a.shape != b.shape for a, b in pairs):
            return "The networks differ in shape."
        gaps = [a.double() - b.double() for a, b in pairs]
        squares = sum(float(gap.square().sum()) for gap in gaps)
        size = sum(gap.numel() for gap in gaps)
        parts.append(f"{name} {max(float(gap.abs().max()) for gap in gaps):.1e} ({math.sqrt(squares / size):.1e})")
    return f"At {kimg:g} kimg the weights are apart by at most (and root mean square): {', '.join(parts)}."
