"""What passes between the launcher and its ranks.

The launcher is given a `Task`, which says what the ranks do, a `Placement`, which says where, and an `Attempt`. Each
rank gets these in a `RankContext`. The messages at the end of this file are those with which a run changes its shares
or cards, as training/runs/elastic_controller.py describes.
"""

import dataclasses
import enum
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dnnlib.signals import STOP_SIGNALS, stop_signals
from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link
from gpu_planner.plans.plan import Plan
from training.config.run_config import ComputeSettings
from training.events import Event, ProgressUpdate
from training.launch.health import Heartbeat
from training.launch.nodes import Address
from training.rundir.checkpoint import Checkpoint

# This much of a card's memory is allowed for each rank's CUDA context.
CONTEXT_MIB = 600
# A run that --max-time has stopped exits with this status, as a command under timeout(1) does.
OUT_OF_TIME = 124


class StopFlag:
    """Says whether a rank is to stop, either because it was asked to or because its deadline has come.

    `status` is the exit status that the first reason calls for, and `deadline` is by time.monotonic.
    """

    def __init__(self) -> None:
        self.status = 0
        self.deadline = math.inf

    def set(self, status: int = 128 + signal.SIGTERM) -> None:
        self.status = self.status or status

    def is_set(self) -> bool:
        if time.monotonic() >= self.deadline:
            self.set(OUT_OF_TIME)
        return bool(self.status)


class Transport(enum.Enum):
    """The ways in which gradients can travel, in the order in which they are tried."""

    NCCL = "NCCL"
    NCCL_WITHOUT_PEERS = "NCCL without peer-to-peer copies"
    GLOO = "Gloo"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where the ranks run, and with which resources. The planner makes it."""

    plan: Plan
    # This machine's number, or None if the run has only one.
    node: int | None
    # This machine's real cards: one for each of its ranks, one that simulated GPUs share, or none on the CPU.
    cards: tuple[Card, ...]
    compute: ComputeSettings
    # Each rank's --precision, which a trial may have chosen.
    precisions: tuple[str, ...]
    # Each rank's relative speed. It is 1, except for a simulated GPU that is slowed down.
    paces: tuple[float, ...]
    # Each rank computes with this many threads.
    threads: int
    # This many processes decode this machine's images.
    workers: int
    # This is true if the ranks train networks on the CPU that are so small that direct convolutions suit every layer.
    has_small_step: bool = False
    # If this is set, such a step uses only as many of the threads as there are free cores.
    follows_free_cores: bool = False
    # These ranks have enough memory to trade some of it for speed.
    ranks_with_spare_memory: frozenset[int] = frozenset()
    # These ranks replay CUDA graphs.
    graphed: frozenset[int] = frozenset()
    # If the kernels crashed a trial, this says how.
    kernel_fault: str = ""
    # These are warnings about this machine's resources.
    notes: tuple[str, ...] = ()
    # While the batch is smaller than --batch, this is the plan for that. Its cards stay claimed, even if they sit out.
    later_plan: Plan | None = None

    @property
    def full_plan(self) -> Plan:
        """The plan for --batch, which has all the run's cards."""
        return self.later_plan or self.plan

    @property
    def local_ranks(self) -> list[int]:
        """This machine's ranks. The first of them owns the loader."""
        return [number for number, rank in enumerate(self.plan.ranks) if rank.node == self.node]

    @property
    def shares(self) -> list[int]:
        return [rank.share for rank in self.plan.ranks]

    @property
    def compute_document(self) -> dict[str, Any]:
        """The settings that a run's files have under "computing"."""
        return {**dataclasses.asdict(self.compute), "workers": self.workers}

    @property
    def sharing(self) -> "Sharing":
        return Sharing(self.plan, self.ranks_with_spare_memory, self.graphed)

    def with_sharing(self, sharing: "Sharing") -> "Placement":
        return dataclasses.replace(self, **sharing._asdict())

    def compute_of(self, rank: int) -> ComputeSettings:
        return dataclasses.replace(self.compute, precision=self.precisions[rank])

    def card_of(self, rank: int) -> Card | None:
        """Returns the real card that a rank of this machine computes on, or None for the CPU."""
        if not self.cards:
            return None
        return self.cards[0 if self.plan.simulated else self.local_ranks.index(rank)]

    def name_rank(self, rank: int, title: str | None = None) -> str:
        """Names a rank and its card for a message. `title` takes the place of "Rank N"."""
        who = title or f"Rank {rank}"
        place = self.plan.ranks[rank].place
        return f"{who} on simulated {place}" if self.plan.simulated else f"{who} on {place}"


class Sharing(NamedTuple):
    """The part of a Placement that can change while the ranks run. It is the same on every machine."""

    plan: Plan
    ranks_with_spare_memory: frozenset[int]
    graphed: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """What differs from one start of a task's ranks to the next."""

    # The ranks start from this checkpoint, or else from the beginning.
    checkpoint: Checkpoint | None = None
    reason: str = "Started."
    # Whether the attempt before this one failed.
    restarted: bool = False
    # When --max-time ends the work at the latest, by time.monotonic.
    end: float = math.inf
    # Whether rank 0 reports the ranks' times, and may be given new shares.
    rebalances: bool = False
    # Whether rank 0 asks if the ranks should save and exit, so that the run can go on with other cards.
    may_move: bool = False
    transport: Transport = Transport.GLOO
    # The ranks of several machines meet at this address.
    address: Address | None = None
    # If the kernels crashed an earlier process, this says how, and they are not used.
    kernel_fault: str = ""

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


@dataclass(frozen=True, kw_only=True)
class RankContext:
    """What a task is given in each rank's process."""

    number: int
    placement: Placement
    attempt: Attempt
    # CUDA's number for the rank's card in this process, or None on the CPU.
    cuda_ordinal: int | None
    # The ranks of one machine find each other through this file.
    meeting_file: Path
    heartbeat: Heartbeat
    # This sends the launcher a kind of message and its value, and returns the answer.
    send: Callable[[str, Any], Any]
    # Under --in-process this is False, and the rank shares the launcher's process.
    own_process: bool = True
    stop: StopFlag = field(default_factory=StopFlag)

    @property
    def compute(self) -> ComputeSettings:
        return self.placement.compute_of(self.number)

    @property
    def micro_batch(self) -> int:
        return self.placement.plan.ranks[self.number].micro_batch

    @property
    def has_spare_memory(self) -> bool:
        return self.number in self.placement.ranks_with_spare_memory

    def emit(self, event: Event | ProgressUpdate) -> None:
        """Sends an event to the launcher's subscribers, and sets `stop` if one of them asks for that."""
        if isinstance(event, ProgressUpdate):
            self.send("progress", event)
        elif self.send("event", event):
            self.stop.set()

    def stop_gracefully(self) -> None:
        """Makes a stop signal set `stop` from now on. Until then it ends the process, which has nothing to save."""
        if self.own_process:
            for number in stop_signals():
                signal.signal(number, lambda number, frame: self.stop.set(128 + number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


class Task:
    """Work for the ranks. It is pickled for each, and its module must not import torch, since the launcher does not."""

    # Ranks that exchange only data in host memory set this to False, and so do without NCCL.
    sums_on_cards: ClassVar[bool] = True
    # Whether the ranks are started again with plain PyTorch if the kernels crash them.
    replaces_faulty_kernels: ClassVar[bool] = True
    saves_when_stopped: ClassVar[bool] = False
    # Messages call the task's rank by this title, in place of "Rank N".
    title: ClassVar[str | None] = None

    def run(self, rank: RankContext) -> Any:
        """Does the work of one rank. What rank 0 returns is the launch's result."""
        raise NotImplementedError


# Ranks return this when they have saved the run and exit so that it can go on with other cards.
MOVED = "moved"
# They return this when they do so for the next batch of --batch-start.
GROWN = "grown"


class ShouldMove(NamedTuple):
    """Asks whether the run's cards are to change. The answer is a bool."""


class LinkTiming(NamedTuple):
    """Reports the link that the ranks have timed. There is no answer."""

    link: Link


class RankTiming(NamedTuple):
    """Reports each rank's seconds of work in the latest cycle's mean step. The answer is a Rebalancing, or None."""

    seconds: list[float]
    kimg: float


class Rebalancing(NamedTuple):
    """Tells the ranks to take up new shares. The reason is for the run's manifest."""

    sharing: Sharing
    reason: str
