"""What the launcher is given: a task, which says what the ranks do, and a placement, which says where.

What rank 0 asks the launcher between steps, so that a run can follow its cards.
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

CONTEXT_MIB = 600  # an allowance for each rank's CUDA context
OUT_OF_TIME = 124  # the exit status after --max-time, as timeout(1) has it


class StopFlag:
    """Says whether a rank is to stop: since it was asked to, or since its deadline has come."""

    def __init__(self) -> None:
        self.status = 0  # the exit status that the first reason calls for
        self.deadline = math.inf  # by time.monotonic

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

    plan: Plan  # each rank's card, share and micro-batch
    node: int | None  # this machine, among several
    cards: tuple[Card, ...]  # its real cards: one for each of its ranks, one that simulated GPUs share, or none
    compute: ComputeSettings
    precisions: tuple[str, ...]  # each rank's --precision, which a trial may have chosen
    paces: tuple[float, ...]  # Each rank's relative speed: 1, unless it is a simulated GPU that is slowed down.
    threads: int  # of each rank
    workers: int  # the processes that decode this machine's images
    ranks_with_spare_memory: frozenset[int] = frozenset()  # the ranks whose cards have memory to spare for speed
    graphed: frozenset[int] = frozenset()  # the ranks that replay CUDA graphs
    kernel_fault: str = ""  # says how the kernels crashed a trial, if they did
    notes: tuple[str, ...] = ()  # warnings about this machine's resources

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
        return (
            f"{title or f'Rank {rank}'} on {'simulated ' if self.plan.simulated else ''}{self.plan.ranks[rank].place}"
        )


class Sharing(NamedTuple):
    """The part of a Placement that can change while the ranks run. It is the same on every machine."""

    plan: Plan
    ranks_with_spare_memory: frozenset[int]
    graphed: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """What differs from one start of a task's ranks to the next."""

    checkpoint: Checkpoint | None = None  # to start from
    reason: str = "Started."
    restarted: bool = False  # after a failure
    rebalances: bool = False  # Rank 0 reports the ranks' times, and may be given new shares.
    may_move: bool = False  # Rank 0 asks whether to save and leave, so that the run can go on with other cards.
    transport: Transport = Transport.GLOO
    address: Address | None = None  # where the ranks of several machines meet
    kernel_fault: str = ""  # says how the kernels ended an earlier process, in which case they are not used


@dataclass(frozen=True, kw_only=True)
class RankContext:
    """What a task is given in each rank's process."""

    number: int
    placement: Placement
    attempt: Attempt
    cuda_ordinal: int | None  # CUDA's number for the rank's card in this process
    meeting_file: Path  # through which the ranks of one machine find each other
    heartbeat: Heartbeat
    send: Callable[[str, Any], Any]  # sends a kind of message, and its value, to the launcher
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
        """Makes a stop signal set `stop` from now on. Before, SIGTERM ends the process, which has nothing to save."""
        if self.own_process:
            for number in stop_signals():
                signal.signal(number, lambda number, frame: self.stop.set(128 + number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


class Task:
    """Work for the ranks. It is pickled for each, and its module must not import torch, since the launcher does not."""

    sums_on_cards: ClassVar[bool] = True  # False if the ranks exchange only data in host memory
    replaces_faulty_kernels: ClassVar[bool] = True  # If they fault, new processes use plain PyTorch.
    saves_when_stopped: ClassVar[bool] = False
    title: ClassVar[str | None] = None  # names its rank in messages, in place of "Rank N"

    def run(self, rank: RankContext) -> Any:
        """Does the work of one rank. What rank 0 returns is the launch's result."""
        raise NotImplementedError


MOVED = "moved"  # the result of ranks that have saved the run and left, for it to go on with other cards


class ShouldMove(NamedTuple):
    """Asks whether the run's cards are to change. The answer is a bool."""


class Linked(NamedTuple):
    """Reports the link that the ranks have timed. There is no answer."""

    link: Link


class RankTiming(NamedTuple):
    """Reports each rank's seconds of work in the latest cycle's mean step. The answer is a Rebalancing, or None."""

    seconds: list[float]
    kimg: float


class Rebalancing(NamedTuple):
    sharing: Sharing
    reason: str
