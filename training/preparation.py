"""Turns flags into a job, still without cards. Whatever can be wrong with them is found here."""

import dataclasses
import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.text import counted
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.job import CYCLE_STEPS, WARM_UP_STEPS, Job
from training.pretrained import find_snapshot
from training.recipe import Recipe, RecipeFlags, make_recipe, upstream_difference
from training.run_folder import describe_run
from training.task import Computing

DATASET_FLAGS = ("cond", "mirror", "subset", "resolution")

_REMEMBERED = (
    *DATASET_FLAGS,
    *("precision", "kernels", "nhwc", "nobench", "allow_tf32", "deterministic"),
    *("tick", "snap", "keep", "state_minutes", "metrics"),
)
_BENCHMARK_CYCLES = 3
_METRICS = (
    *("fid50k_full", "kid50k_full", "pr50k3_full", "ppl2_wend", "is50k", "fid50k", "kid50k", "pr50k3"),
    *("ppl_zfull", "ppl_wfull", "ppl_zend", "ppl_wend", "fd_dinov2"),
)


def prepare_job(
    flags: dict[str, Any], stated_cards: int | None = None, benchmark: str | None = None, recipe: Recipe | None = None
) -> Job:
    """It has no plan yet. With `recipe`, the flags are those that an earlier run has remembered."""
    if flags["rig_device"] and flags["rig"] is None:
        raise InputError("--rig-device needs --rig.")
    outdir, computing = Path(os.path.expanduser(flags["outdir"])), _pick(Computing, flags)
    notes = _metric_notes(flags["metrics"])
    dataset = _dataset(flags | ({"seed": recipe.seed} if recipe else {}))
    if flags["data"] is None:
        notes.insert(0, "No --data: using the built-in sample, 2,000 Fashion-MNIST images (Zalando Research, MIT).")

    transfer = flags.get("transfer")
    if recipe is None:
        snapshot = find_snapshot(flags["resume"]) if flags["resume"] not in (None, "noresume") else None
        recipe, more = _new_recipe(flags, dataset, stated_cards, snapshot)
        transfer, notes = snapshot and {"path": str(snapshot), "sha256": file_digest(snapshot)}, [*notes, *more]
    if benchmark:
        cycles = -(-recipe.steps // CYCLE_STEPS) if flags["kimg"] else _BENCHMARK_CYCLES
        recipe = dataclasses.replace(recipe, kimg=(WARM_UP_STEPS + cycles * CYCLE_STEPS) * recipe.batch / 1000)
        notes.append(f"Benchmark: {WARM_UP_STEPS} steps to warm up, then {counted(cycles, 'cycle')} of {CYCLE_STEPS}.")
    if computing.precision in ("fp16", "bf16") and not recipe.num_fp16_res:
        raise InputError(f"--fp32 rules out --precision {computing.precision}. Drop one of them.")

    data = None if flags["data"] is None else str(dataset.archive.path)
    return Job(
        recipe=recipe,
        dataset=dataset,
        computing=computing,
        options={"data": data, **{name: flags[name] for name in _REMEMBERED}, "transfer": transfer},
        outdir=outdir,
        description=describe_run(dataset, recipe, flags["rig"] is not None, flags["desc"]),
        tick_kimg=flags["tick"] or 4,
        snapshot_ticks=flags["snap"] or (1 if recipe.cfg == "demo" else 50),
        state_minutes=flags["state_minutes"],
        keep=flags["keep"],
        transfer=Path(transfer["path"]) if transfer else None,
        hang_seconds=flags["hang_seconds"],
        notes=(_describe_data(dataset), _describe_recipe(recipe), *notes),
        benchmark=benchmark,
    )


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _new_recipe(
    flags: dict[str, Any], dataset: Dataset, stated_cards: int | None, snapshot: Path | None
) -> tuple[Recipe, list[str]]:
    cfg = flags["cfg"] or ("demo" if flags["data"] is None and flags["resolution"] is None else "auto")
    recipe_flags, notes = _pick(RecipeFlags, flags | {"cfg": cfg}), []
    if snapshot:
        from training.transfer import starting_networks, stored_architecture  # and torch, on the CPU only

        recipe = make_recipe(
            recipe_flags, dataset.resolution, stated_cards, True, partial(stored_architecture, snapshot)
        )
        sizes = f"--cbase {recipe.channel_base} --cmax {recipe.channel_max} --map-depth {recipe.mapping_layers}"
        notes = [f"Starting from the weights of {snapshot}, with {sizes}."]
        notes += starting_networks(recipe, dataset, snapshot)[1]
    else:
        recipe = make_recipe(recipe_flags, dataset.resolution, stated_cards, False)
    difference = upstream_difference(recipe, recipe_flags, dataset.resolution, stated_cards)
    return recipe, [difference, *notes] if difference else notes


def _pick(kind: Any, flags: dict[str, Any]) -> Any:
    return kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind)})


def _dataset(flags: dict[str, Any]) -> Dataset:
    options = {name: flags[name] for name in (*DATASET_FLAGS, "seed")}
    if flags["data"] is None:
        return open_dataset(SAMPLE, rgb=flags["resolution"] is not None, **options)
    if not flags["data"]:  # an unset shell variable, which would otherwise mean the current folder
        raise InputError("--data is empty. Give a folder or a zip, or drop the flag to use the sample.")
    return open_dataset(Path(os.path.expanduser(flags["data"])), **options)


def _metric_notes(text: str | None) -> list[str]:
    names = [name for name in map(str.strip, (text or "").split(",")) if name.lower() not in ("", "none")]
    if unknown := [name for name in names if name not in _METRICS]:
        raise InputError(f"--metrics {text}: '{unknown[0]}' is not none or one of {', '.join(_METRICS)}.")
    return [f"Warning: this release computes no metrics, so {', '.join(names)} will be skipped."] if names else []


def _describe_data(dataset: Dataset) -> str:
    facts = [
        counted(len(dataset.names), "image") + (", mirrored" if dataset.mirror else ""),
        f"{dataset.resolution}x{dataset.resolution} {'grey' if dataset.channels == 1 else 'RGB'}",
        f"labels of width {dataset.labels.width}" if dataset.labels.width else "no labels",
    ]
    return f"Data:   {dataset.archive.path.name}: {', '.join(facts)}"


def _describe_recipe(recipe: Recipe) -> str:
    if not recipe.transforms:
        augmentation = "no augmentation"
    elif recipe.ada_target is None:
        augmentation = f"augmentation at p = {recipe.augment_p:g}"
    else:
        augmentation = f"ADA with target {recipe.ada_target:g}"
    facts = f"batch {recipe.batch}, {recipe.kimg:g} kimg, gamma {recipe.gamma:g}, {augmentation}, seed {recipe.seed}"
    return f"Recipe: {recipe.cfg}: {facts}"
