"""Everything that is settled before the ranks start."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_planner.cards import Card
from gpu_planner.plan import Plan
from training.data.dataset import Dataset
from training.recipe import Recipe

WARM_UP_STEPS = 4  # of a benchmark; the first runs every phase
CYCLE_STEPS = 16  # any so many steps in a row do the same work


@dataclass(frozen=True)
class Computing:
    """The flags that say how cards compute. They change the result by rounding only."""

    precision: str = "auto"
    kernels: str = "auto"
    nhwc: bool | None = None  # None suits the card
    nobench: bool = False
    allow_tf32: bool = False
    workers: int = 3


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    dataset: Dataset
    plan: Plan
    cards: tuple[Card, ...]  # the real ones: one for each rank, one that stand-ins share, or none for the CPU
    computing: Computing
    outdir: Path
    description: str
    tick_kimg: float
    snapshot_ticks: int
    resume: Path | None  # a snapshot to take the first weights from
    summary: str  # the settings and the plan, as the user was shown them
    benchmark: str | None = None  # "table" or "json": time the recipe's steps, and write no run folder

    def cuda_ordinal(self, rank: int) -> int | None:
        """The rank's place in `cards`, which is CUDA_VISIBLE_DEVICES in every rank."""
        if not self.cards:
            return None
        return 0 if self.plan.simulated else rank

    def name_rank(self, rank: int) -> str:
        return f"Rank {rank} on {'simulated ' if self.plan.simulated else ''}{self.plan.ranks[rank].place}"

    @property
    def training_set_kwargs(self) -> dict[str, Any]:
        """As NVIDIA's tools expect them in a snapshot: `class_name` is their dataset class."""
        return {
            "class_name": "training.dataset.ImageFolderDataset",
            "path": str(self.dataset.archive.path),
            "use_labels": self.dataset.labels.width > 0,
            "max_size": len(self.dataset.names),
            "xflip": self.dataset.mirror,
            "resolution": self.dataset.resolution,
            "random_seed": self.recipe.seed,
        }

    @property
    def training_options(self) -> dict[str, Any]:
        return {
            "recipe": dataclasses.asdict(self.recipe),
            "training_set_kwargs": self.training_set_kwargs,
            "computing": dataclasses.asdict(self.computing),
            "num_gpus": len(self.plan.cards),
            "simulated": self.plan.simulated,
            "tick_kimg": self.tick_kimg,
            "snapshot_ticks": self.snapshot_ticks,
            "resume": self.resume and str(self.resume),
        }
