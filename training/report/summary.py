"""The head and the foot of the page: how far the run is, and its settings."""

import time
from pathlib import Path, PurePath

from dnnlib.lenient_json import Json, as_dict, as_list, as_number, as_text
from dnnlib.text import counted, duration, rough_duration
from training.report.ticks import Ticks, recent
from training.rundir.folder import SILENCE_SECONDS, run_state


def progress(ticks: Ticks, recipe: Json) -> Json:
    kimg = ticks.latest("Progress/kimg")
    goal = as_number(recipe.get("kimg"))
    seconds = ticks.latest("Timing/total_sec")
    pace = recent(ticks.timing("Timing/sec_per_kimg"))
    numbers = {
        "kimg": kimg,
        "goal": goal,
        "pace": pace,
        "p": ticks.latest("Progress/augment"),
        "timestamp": ticks.timestamp,
    }
    left = (goal - kimg) * pace
    return {
        **{name: value for name, value in numbers.items() if value >= 0},
        "ticks": counted(len(ticks), "tick"),
        "elapsed": duration(seconds) if seconds >= 0 else None,
        "left": rough_duration(left) if left > 0 and len(ticks) > 1 else None,
    }


def state(folder: Path) -> Json:
    """Returns what the run is doing at this time. The page judges by its clock whether that can still be so."""
    name, reason = run_state(folder)
    return {"name": name, "reason": reason, "written": time.time(), "silence": SILENCE_SECONDS}


def warning(ticks: Ticks) -> str | None:
    if not ticks.non_finite:
        return None
    count = counted(len(ticks.non_finite), "tick")
    first = ticks.non_finite[0]
    return f"A loss was NaN or infinite in {count}, first at {first:,.9g} kimg. The charts leave those values out."


def subtitle(options: Json) -> list[str]:
    data = as_dict(options.get("training_set_kwargs"))
    recipe = as_dict(options.get("recipe"))
    images = as_number(data.get("max_size"))
    facts = (
        options.get("desc"),
        PurePath(as_text(data.get("path"))).name,
        images > 0 and counted(int(images), "image"),
        data.get("resolution") and f"{data['resolution']} px",
        data.get("use_labels") and "conditional",
        data.get("xflip") and "mirrored",
        recipe.get("cfg") and f"{recipe['cfg']} recipe",
        recipe.get("batch") and f"batch {recipe['batch']}",
    )
    return [as_text(fact) for fact in facts if fact]


def settings(options: Json, prefix: str = "") -> list[tuple[str, str]]:
    """Flattens training_options.json into rows of a name and a value."""
    rows = []
    for name, value in options.items():
        if isinstance(value, dict):
            rows += settings(value, f"{prefix}{name}.")
        else:
            rows.append((as_text(prefix + name), ", ".join(map(as_text, as_list(value) or [value]))))
    return rows
