"""What has been found for a run before any card is chosen. training/runs/preparation.py makes it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dnnlib.files import user_path
from dnnlib.settings import settings_of
from metrics.catalogue import DEFAULT, Metric, parse_metrics
from training.config.derivation import settings_for
from training.config.recipe import Recipe
from training.config.resume_command import users_visible_devices
from training.config.run_config import ComputeSettings, RunConfig, names_that_are
from training.data.contents import Contents
from training.data.dataset import Dataset
from training.rundir.checkpoint import Checkpoint
from training.scoring.settings import Scoring

WARM_UP_STEPS = 4  # of a benchmark; the first of them runs every phase
CYCLE_STEPS = 16  # Any run of this many consecutive steps does the same work.

_TICK_KIMG = 4
_SNAPSHOT_TICKS = 50


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The dataset, recipe, first weights and metrics of a run, all found and checked."""

    config: RunConfig  # with whatever a continued run has remembered
    recipe: Recipe
    dataset: Dataset
    contents: Contents | None  # identifies the dataset; only a run that writes a folder reads it
    # The "path" and "sha256" of the snapshot that the first weights come from. A branch also has its "augment_p".
    transfer: dict[str, Any] | None
    checkpoint: Checkpoint | None  # to continue from
    scoring: Scoring  # the metrics, with their weights
    notes: tuple[str, ...]  # on the settings, for the user
    changes: tuple[str, ...] = ()  # in words, from the run that is continued or branched from
    source: str | None = None  # the --resume that the run began with
    parent: dict[str, Any] | None = None  # the manifest's entry, when a branch begins
    # The launcher's CUDA_VISIBLE_DEVICES, for the command that continues the run. A rank has another.
    visible_devices: str | None = field(default_factory=users_visible_devices)

    @property
    def compute(self) -> ComputeSettings:
        return ComputeSettings.of(self.config, mixed_precision=self.recipe.num_fp16_res > 0)

    @property
    def tick_kimg(self) -> float:
        return self.config.tick or _TICK_KIMG

    @property
    def snapshot_ticks(self) -> int:
        return self.config.snap or (1 if self.recipe.cfg == "demo" else _SNAPSHOT_TICKS)

    @property
    def transfer_snapshot(self) -> Path | None:
        return Path(self.transfer["path"]) if self.transfer else None

    @property
    def options(self) -> dict[str, Any]:
        """The settings that a checkpoint keeps beside the recipe. Paths are absolute, to hold in any folder."""
        config = self.config
        settings = settings_of(RunConfig)
        in_recipe = settings_for(self.recipe)
        names = [name for name in names_that_are("fixed", "retunable", "remembered") if name not in in_recipe]
        values = {name: getattr(config, name) for name in names}
        return {
            **{name: settings[name].default if value is None else value for name, value in values.items()},
            "data": config.data and str(self.dataset.archive.path),
            "weights": config.weights and os.path.abspath(user_path(config.weights)),
            "transfer": self.transfer,
            "source": self.source,
            "desc": config.desc,
        }

    @property
    def training_set_kwargs(self) -> dict[str, Any]:
        """The dataset as NVIDIA's tools expect it in a snapshot. `class_name` is their dataset class."""
        return {
            "class_name": "training.dataset.ImageFolderDataset",
            "path": str(self.dataset.archive.path),
            "use_labels": self.dataset.labels.width > 0,
            "max_size": len(self.dataset.names),
            "xflip": self.dataset.mirror,
            "resolution": self.dataset.shape.size,
            "random_seed": self.recipe.seed,
            **({"yflip": True} if self.dataset.mirror_y else {}),
            **({"alpha": True} if self.dataset.shape.channels == 4 else {}),
        }


def asked_metrics(config: RunConfig) -> tuple[Metric, ...] | None:
    """Returns the metrics that the settings ask for, or None if they leave the choice to the default."""
    if config.metrics is None and config.num_images is None:
        return None
    return parse_metrics(config.metrics or DEFAULT, config.num_images)
