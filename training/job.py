"""Everything that is settled before the ranks start."""

import dataclasses
import enum
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dnnlib.text import printable
from gpu_planner.cards import Card
from gpu_planner.plan import Plan
from gpu_planner.tables import plan_table
from training.data.dataset import Dataset
from training.nodes import Address
from training.recipe import Recipe

if TYPE_CHECKING:
    from training.workload import Trial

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
    workers: int | None = None  # None suits the machine


class Transport(enum.Enum):
    """For the gradients, in the order in which they are tried."""

    NCCL = "NCCL"
    NCCL_WITHOUT_PEERS = "NCCL without peer-to-peer copies"
    GLOO = "Gloo"


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    dataset: Dataset
    computing: Computing
    outdir: Path
    description: str
    tick_kimg: float
    snapshot_ticks: int
    resume: Path | None  # a snapshot to take the first weights from
    notes: tuple[str, ...]  # on the settings, for the user
    benchmark: str | None = None  # "table" or "json": time the recipe's steps, and write no run folder

    # From the planner.
    plan: Plan = Plan(())  # noqa: RUF009 (it is frozen)
    node: int | None = None  # this machine, among several
    cards: tuple[Card, ...] = ()  # its real ones: one for each of its ranks, one that stand-ins share, or none
    precisions: tuple[str, ...] = ()  # each rank's --precision, which a trial may have settled
    paces: tuple[float, ...] = ()  # each rank's; under 1 for a stand-in that is slowed down
    threads: int = 1  # of each rank
    small_shm: bool = False
    trial: "Trial | None" = None  # what is known of the one rank's card: try it, and do not train

    # From the launcher.
    transport: Transport = Transport.GLOO
    address: Address | None = None  # where the ranks of several machines meet

    @property
    def local_ranks(self) -> list[int]:
        """This machine's. The first has its loader."""
        return [number for number, rank in enumerate(self.plan.ranks) if rank.node == self.node]

    @property
    def summary(self) -> str:
        return "\n".join([*map(printable, self.notes), "", plan_table(self.plan), ""])

    def cuda_ordinal(self, rank: int) -> int | None:
        """The rank's place in `cards`, which is CUDA_VISIBLE_DEVICES in every rank of this machine."""
        if not self.cards:
            return None
        return 0 if self.plan.simulated else self.local_ranks.index(rank)

    def name_rank(self, rank: int) -> str:
        who = "The trial" if self.trial else f"Rank {rank}"
        return f"{who} on {'simulated ' if self.plan.simulated else ''}{self.plan.ranks[rank].place}"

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
            "precisions": self.precisions,
            "num_gpus": len(self.plan.cards),
            "simulated": self.plan.simulated,
            "tick_kimg": self.tick_kimg,
            "snapshot_ticks": self.snapshot_ticks,
            "resume": self.resume and str(self.resume),
        }
