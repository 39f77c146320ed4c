"""What has to be the same, for cached figures to hold or for machines to train together."""

import dataclasses
import functools
import hashlib
from importlib import metadata
from typing import Any

from training import SOURCE_ROOT
from training.data.dataset import Dataset
from training.jobs.job import Job
from training.recipe import Recipe

_NO_EFFECT_ON_COST = (
    *("cfg", "batch", "kimg", "seed", "g_rate", "d_rate", "ema_kimg", "ema_ramp"),
    *("augment_p", "ada_target", "ada_kimg"),
)


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for package in ("gpu_planner", "metrics", "torch_utils", "training"):
        for path in sorted((SOURCE_ROOT / package).rglob("*")):
            if path.suffix in (".py", ".h", ".cu", ".cpp"):
                digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


def cost_key(recipe: Recipe, dataset: Dataset) -> tuple[Any, ...]:
    """All that the memory and the time of a micro-batch depend on, apart from the card and how it computes."""
    shape = {name: value for name, value in dataclasses.asdict(recipe).items() if name not in _NO_EFFECT_ON_COST}
    shape["gamma"] = bool(recipe.gamma)  # only whether R1 runs
    return shape, dataset.channels, dataset.resolution, dataset.labels.width, source_digest(), _torch_version()


def shared_settings(job: Job) -> dict[str, object]:
    """On which all the machines of a run must agree, under the names that a user would know."""
    return {
        "the source code": source_digest(),
        "the number of images": len(job.dataset),
        "the images' size": (job.dataset.channels, job.dataset.resolution, job.dataset.resolution),
        "the dataset's contents": job.contents and job.contents.digest,
        **{f"the recipe's {name}": value for name, value in dataclasses.asdict(job.recipe).items()},
        "--precision fp64": job.computing.precision == "fp64",
        "--kernels": job.computing.kernels,
        "--deterministic": job.computing.deterministic,
        "--tick": job.tick_kimg,
        "--metrics": [metric.name for metric in job.scoring.weights],
        "--snap": job.snapshot_ticks,
        "--benchmark": bool(job.benchmark),
    }


def _torch_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""
