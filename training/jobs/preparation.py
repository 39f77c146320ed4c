"""Turns flags into a job, still without cards. Whatever can be wrong with them is found here."""

import dataclasses
import math
import os
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dnnlib.errors import InputError
from dnnlib.files import file_digest, user_path
from dnnlib.text import counted
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.jobs.job import CYCLE_STEPS, WARM_UP_STEPS, Job
from training.jobs.pretrained import find_snapshot
from training.jobs.task import Computing
from training.recipe import Recipe, RecipeFlags, make_recipe, upstream_difference
from training.records.run_folder import describe_run

DATASET_FLAGS = ("cond", "mirror", "subset", "resolution")

_REMEMBERED = (
    *DATASET_FLAGS,
    *("precision", "kernels", "nhwc", "nobench", "allow_tf32", "deterministic"),
    *("tick", "snap", "keep", "state_minutes", "metrics", "num_images"),
)
_TICK_KIMG = 4
_SNAPSHOT_TICKS = 50
_BENCHMARK_CYCLES = 3

_Settings = TypeVar("_Settings", Computing, RecipeFlags)


def prepare_job(
    flags: dict[str, Any], stated_cards: int | None = None, benchmark: str | None = None, recipe: Recipe | None = None
) -> Job:
    """It has no plan yet. With `recipe`, the flags are those that an earlier run has remembered."""
    if flags["rig_device"] and flags["rig"] is None:
        raise InputError("--rig-device needs --rig.")
    computing = _from_flags(Computing, flags)
    dataset = open_data(flags | {"seed": recipe.seed} if recipe else flags)
    notes = _remarks_on_data(dataset, is_sample=flags["data"] is None)

    transfer = flags.get("transfer")
    if recipe is None:
        snapshot = None if flags["resume"] in (None, "noresume") else find_snapshot(flags["resume"])
        recipe, recipe_notes = _new_recipe(flags, dataset, stated_cards, snapshot)
        transfer = {"path": str(snapshot), "sha256": file_digest(snapshot)} if snapshot else None
        notes += recipe_notes
    if benchmark:
        cycles = math.ceil(recipe.steps / CYCLE_STEPS) if flags["kimg"] else _BENCHMARK_CYCLES
        recipe = dataclasses.replace(recipe, kimg=(WARM_UP_STEPS + cycles * CYCLE_STEPS) * recipe.batch / 1000)
        notes.append(f"Benchmark: {WARM_UP_STEPS} steps to warm up, then {counted(cycles, 'cycle')} of {CYCLE_STEPS}.")
    if computing.precision in ("fp16", "bf16") and not recipe.num_fp16_res:
        raise InputError(f"--fp32 rules out --precision {computing.precision}. Drop one of them.")

    return Job(
        recipe=recipe,
        dataset=dataset,
        computing=computing,
        options=_remembered_options(flags, dataset) | {"transfer": transfer},
        outdir=flags["outdir"],
        description=describe_run(dataset, recipe, flags["rig"] is not None, flags["desc"]),
        tick_kimg=flags["tick"] or _TICK_KIMG,
        snapshot_ticks=flags["snap"] or (1 if recipe.cfg == "demo" else _SNAPSHOT_TICKS),
        state_minutes=flags["state_minutes"],
        keep=flags["keep"],
        transfer=Path(transfer["path"]) if transfer else None,
        hang_seconds=flags["hang_seconds"],
        notes=(_describe_data(dataset), _describe_recipe(recipe), *notes),
        benchmark=benchmark,
    )


def _new_recipe(
    flags: dict[str, Any], dataset: Dataset, stated_cards: int | None, snapshot: Path | None
) -> tuple[Recipe, list[str]]:
    cfg = flags["cfg"] or ("demo" if flags["data"] is None and flags["resolution"] is None else "auto")
    recipe_flags = _from_flags(RecipeFlags, flags | {"cfg": cfg})
    notes = []
    if snapshot:
        from training.learning.transfer import starting_networks, stored_architecture  # and torch, on the CPU only

        architecture = partial(stored_architecture, snapshot)
        recipe = make_recipe(recipe_flags, dataset.resolution, stated_cards, transfer=True, architecture=architecture)
        _, misfits = starting_networks(recipe, dataset, snapshot)
        sizes = f"--cbase {recipe.channel_base} --cmax {recipe.channel_max} --map-depth {recipe.mapping_layers}"
        notes = [f"Starting from the weights of {snapshot}, with {sizes}.", *misfits]
    else:
        recipe = make_recipe(recipe_flags, dataset.resolution, stated_cards, transfer=False)
    if difference := upstream_difference(recipe, recipe_flags, dataset.resolution, stated_cards):
        notes.insert(0, difference)
    return recipe, notes


def _from_flags(kind: type[_Settings], flags: dict[str, Any]) -> _Settings:
    """Its fields are named after flags."""
    return kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind)})


def _remembered_options(flags: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Paths are made absolute, since the run may be continued from another folder."""
    return {
        "data": None if flags["data"] is None else str(dataset.archive.path),
        **{name: flags[name] for name in _REMEMBERED},
        "weights": os.path.abspath(user_path(flags["weights"])) if flags["weights"] else flags["weights"],
    }


def _remarks_on_data(dataset: Dataset, is_sample: bool) -> list[str]:
    if is_sample:
        return ["No --data: using the built-in sample, 2,000 Fashion-MNIST images (Zalando Research, MIT)."]
    return ["This dataset has labels. --cond 1 would train on them."] if dataset.has_unused_labels else []


def open_data(flags: dict[str, Any]) -> Dataset:
    options = {name: flags[name] for name in (*DATASET_FLAGS, "seed")}
    if flags["data"] is None:
        return open_dataset(SAMPLE, rgb=flags["resolution"] is not None, **options)
    if not flags["data"]:  # an unset shell variable, which would otherwise mean the current folder
        raise InputError("--data is empty. Give a folder or a zip, or drop the flag to use the sample.")
    return open_dataset(user_path(flags["data"]), **options)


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
