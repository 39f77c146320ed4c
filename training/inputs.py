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
from training.rundir.codec import decode, encode
from training.rundir.record import Options, Parent, Transfer
from training.scoring.settings import Scoring

# A benchmark takes this many steps before it starts timing. The first of them runs every phase.
WARM_UP_STEPS = 4
# The lazy regularisers repeat with this period, so any stretch of this many steps does the same work.
CYCLE_STEPS = 16

_DEFAULT_TICK_KIMG = 4
_DEFAULT_SNAPSHOT_TICKS = 50


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The dataset, recipe, first weights and metrics of a run, all found and checked."""

    # For a continued run, the config is filled in with the settings that the run remembers.
    config: RunConfig
    recipe: Recipe
    dataset: Dataset
    # The dataset's checksums. They are slow to compute, so a dry run and a benchmark go without.
    contents: Contents | None
    # The snapshot that the first weights come from, and the checkpoint to continue from.
    transfer: Transfer | None
    checkpoint: Checkpoint | None
    scoring: Scoring
    # Sentences for the user: on the settings, and on what differs from the run that is continued or branched from.
    notes: tuple[str, ...]
    changes: tuple[str, ...] = ()
    # The --resume that the run began with, as it was typed.
    source: str | None = None
    # This is set only by the command that begins a branch. From then on, the manifest has it.
    parent: Parent | None = None
    # The launcher's CUDA_VISIBLE_DEVICES, for the command that continues the run. Each rank's own is different.
    visible_devices: str | None = field(default_factory=users_visible_devices)

    @property
    def compute(self) -> ComputeSettings:
        return ComputeSettings.of(self.config, mixed_precision=self.recipe.num_fp16_res > 0)

    @property
    def tick_kimg(self) -> float:
        return self.config.tick or _DEFAULT_TICK_KIMG

    @property
    def snapshot_ticks(self) -> int:
        return self.config.snap or (1 if self.recipe.cfg == "demo" else _DEFAULT_SNAPSHOT_TICKS)

    @property
    def checkpoint_seconds(self) -> float:
        return 60 * self.options["state_minutes"]

    @property
    def kept_checkpoints(self) -> int:
        return self.options["keep_checkpoints"]

    @property
    def transfer_snapshot(self) -> Path | None:
        return Path(self.transfer.path) if self.transfer else None

    @property
    def options(self) -> dict[str, Any]:
        """The settings that a run remembers besides its recipe, by RunConfig's names. Paths are made absolute."""
        config = self.config
        settings = settings_of(RunConfig)
        in_recipe = settings_for(self.recipe)
        names = [name for name in names_that_are("fixed", "retunable", "remembered") if name not in in_recipe]
        values = {name: getattr(config, name) for name in names}
        return {
            **{name: settings[name].default if value is None else value for name, value in values.items()},
            "data": config.data and str(self.dataset.archive.path),
            "weights": config.weights and os.path.abspath(user_path(config.weights)),
            "desc": config.desc,
        }

    @property
    def stored_options(self) -> Options:
        transfer = encode(self.transfer) if self.transfer else None
        return decode(self.options | {"transfer": transfer, "source": self.source}, Options)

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
