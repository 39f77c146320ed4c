"""Lists the settings that cached memory counts and trials depend on, and those that all machines must share."""

import dataclasses
from importlib import metadata
from typing import Any

from dnnlib.version import source_digest
from training.config.recipe import Recipe
from training.data.dataset import Dataset
from training.inputs import Inputs

# These fields of the recipe change neither the memory nor the time of a micro-batch. Every other field is part of the
# cache key, so a new field is safe by default.
_NO_EFFECT_ON_COST = (
    *("cfg", "batch", "kimg", "seed", "g_lr", "d_lr", "ema_kimg", "ema_ramp"),
    *("augment_p", "ada_target", "ada_kimg", "max_p", "image_offset"),
    *("batch_start", "doublings", "gamma_follows", "ema_follows"),
)


def cost_key(recipe: Recipe, dataset: Dataset) -> tuple[Any, ...]:
    """Returns all that a micro-batch's memory and time depend on, apart from the card and how it computes."""
    fields = {name: value for name, value in dataclasses.asdict(recipe).items() if name not in _NO_EFFECT_ON_COST}
    # For these two settings it only matters whether the work (R1, and the blur) is done at all.
    fields["gamma"] = bool(recipe.gamma)
    fields["blur_kimg"] = bool(recipe.blur_kimg)
    fields["extension"] = recipe.extension and (recipe.extension.sha256, recipe.extension.memory)
    return fields, dataset.shape, dataset.labels.width, source_digest(), _torch_version()


def shared_settings(inputs: Inputs) -> dict[str, object]:
    """Returns the settings on which all the machines of a run must agree, under names that a user would know."""
    return {
        "the source code": source_digest(),
        "the number of images": len(inputs.dataset),
        "the images' size": tuple(inputs.dataset.shape),
        "the dataset's contents": inputs.contents and inputs.contents.digest,
        **{f"the recipe's {name}": value for name, value in dataclasses.asdict(inputs.recipe).items()},
        "--precision fp64": inputs.compute.precision == "fp64",
        "--kernels": inputs.compute.kernels,
        "--deterministic": inputs.compute.deterministic,
        "--invariant": inputs.compute.invariant,
        "--mirror and --mirror-y": (inputs.dataset.mirror, inputs.dataset.mirror_y),
        "--tick": inputs.tick_kimg,
        "--metrics": [metric.name for metric in inputs.scoring.weights],
        "--max-time": inputs.config.max_time,
        "--snap": inputs.snapshot_ticks,
        "--benchmark": bool(inputs.config.benchmark),
    }


def _torch_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""
