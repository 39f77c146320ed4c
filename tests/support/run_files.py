"""Writes a run folder's files without training."""

import dataclasses
import json

from PIL import Image

from training.config.recipe import PRESETS


def card(index, name="Tesla P100", batch=8):
    identity = {"index": index, "uuid": f"GPU-{index}", "name": name, "memory_mib": 16384}
    return {**identity, "batch": batch, "micro_batch": 4}


def plan(*cards, simulated=False):
    ranks = [{"rank": number, **each} for number, each in enumerate(cards)]
    return {"simulated": simulated, "ranks": ranks, "skipped": [], "notes": []}


def settings(recipe=PRESETS["demo"], options=None):
    """The keys that a manifest and a checkpoint's document begin with."""
    dataset = {"digest": "0", "images": 9, "resolution": 8, "channels": 1, "labels": "0", "from_run_folder": None}
    return {"recipe": recipe.to_document(), "options": options or {}, "dataset": dataset}


def plan_entry(kimg, cards=None, recipe=None):
    return {
        "step": kimg * 1000 // 32,
        "kimg": kimg,
        "started": "2026-01-01T00:00:00+00:00",
        "reason": "why",
        "recipe": recipe or PRESETS["demo"].to_document(),
        "data": {"path": None, "mirror": False, "digest": "0", "images": 9},
        "computing": {"deterministic": False, "workers": 1},
        "plan": cards or plan(card(0)),
        "rig_device": None,
        "transport": "Gloo",
        "numerics": ["fp32 NCHW"],
        "kernels": True,
        "threads": 1,
        "cpu": "x86_64",
        "versions": {},
        "source": {"revision": None, "digest": "0"},
    }


def write_json(path, document):
    path.write_text(json.dumps(document))


def write_options(folder, resolution=32, dataset="/data/faces.zip"):
    data = {"path": dataset, "resolution": resolution, "max_size": 2000}
    recipe = {"cfg": "auto", "batch": 16, "kimg": 100, "ada_target": 0.6}
    write_json(folder / "training_options.json", {"recipe": recipe, "training_set_kwargs": data})


def tick_line(kimg, figures):
    means = {"Progress/kimg": kimg, **figures}
    return json.dumps({name: {"num": 1, "mean": mean, "std": 0} for name, mean in means.items()}) + "\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def add_tick(folder, kimg, figures):
    append(folder / "stats.jsonl", tick_line(kimg, figures))


def snapshot_name(kimg):
    return f"network-snapshot-{kimg:06}.pkl"


def add_score(folder, metric, kimg, results):
    line = {"results": results, "metric": metric, "snapshot_pkl": snapshot_name(int(kimg)), "kimg": kimg}
    append(folder / f"metric-{metric}.jsonl", json.dumps(line) + "\n")


def add_health(folder, kimg, *findings, **figures):
    append(folder / "health.jsonl", json.dumps({"kimg": kimg, "findings": findings, **figures}) + "\n")


def write_grid(folder, name, grey):
    Image.new("L", (768, 512), grey).save(folder / name)


def write_run(folder, options=None, **recipe):
    """Three ticks of 4 kimg, each with a grid, whose losses are multiples of gamma."""
    folder.mkdir()
    write_options(folder)
    recipe = dataclasses.replace(PRESETS["demo"], **recipe)
    plans = [plan_entry(0, recipe=recipe.to_document())]
    write_json(folder / "manifest.json", {"format": 1, **settings(recipe, options), "plans": plans, "snapshots": []})
    for tick in (1, 2, 3):
        add_tick(
            folder, 4 * tick, {"Progress/tick": tick, "Loss/G/loss": tick * recipe.gamma, "Timing/sec_per_kimg": 50}
        )
        write_grid(folder, f"fakes{4 * tick:06}.png", int(tick * recipe.gamma))
    return folder


def add_change(folder, kimg, /, **recipe):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["plans"].append(plan_entry(kimg, recipe=manifest["recipe"] | recipe))
    write_json(folder / "manifest.json", manifest)
