"""Turns a plan into a `Placement`, which has all that the launcher needs to start this machine's ranks.

A plan has only cards and shares. The placement adds the real cards behind simulated ones, each rank's precision and use
of CUDA graphs, and as many threads and loader workers as the job's CPUs and memory allow.
"""

import dataclasses
import os
from contextlib import suppress

from dnnlib.errors import NoCardError, ReportedError
from gpu_planner.cards.card import Card
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.host import NCCL_SHM_MIB_PER_RANK, Host, read_host
from gpu_planner.plans.plan import Estimate, Plan, Rank
from gpu_planner.plans.pricing import price_of, with_estimate
from gpu_planner.plans.request import Request
from gpu_planner.plans.selection import Shortlist, shortlist
from gpu_planner.plans.shares import plan_for_cpus, share_out, timing_of
from gpu_planner.plans.workload import Workload
from training.config.sizes import ImageShape
from training.inputs import Inputs
from training.launch.nodes import Nodes
from training.launch.task import Placement, Sharing
from training.planning.cpu_time import is_small_step
from training.planning.workload import TrainingWorkload

# More threads than these would only wait for each other.
_MAX_THREADS_ON_CPU = 16
_MAX_THREADS_WITH_CARD = 2
# A machine with more ranks than this gets one loader worker for each.
_DEFAULT_WORKERS = 3
# These are rough figures for the host memory that a rank and a loader worker need.
_RANK_MIB = 1536
_WORKER_MIB = 64
_IMAGES_PER_WORKER = 16


def threads_for(host: Host, ranks: int, on_cards: bool) -> int:
    return max(1, min(host.cpus // ranks, _MAX_THREADS_WITH_CARD if on_cards else _MAX_THREADS_ON_CPU))


def fit_to_host(
    shape: ImageShape, asked_workers: int | None, ranks: int, cards: int, simulated_gpus: int, host: Host | None = None
) -> tuple[int, int, tuple[str, ...]]:
    """Returns the threads of each of this machine's ranks, its loader workers, and any warnings.

    Each simulated GPU of a rig has its own part of the CPU, whether the others are in use or not.
    """
    host = host or read_host()
    ranks = max(ranks, 1)
    notes = []

    worker_mib = _WORKER_MIB + _IMAGES_PER_WORKER * shape.values // 2**20
    # A rank with a card mostly waits for it, so there are some workers even if there is only one CPU for each rank.
    free_cpus = max(host.cpus - ranks, min(_DEFAULT_WORKERS, host.cpus // 2)) if cards else host.cpus
    affordable = max(1, min(free_cpus, (host.memory_mib - ranks * _RANK_MIB) // worker_mib))
    workers = asked_workers or min(max(_DEFAULT_WORKERS, ranks), affordable)
    if workers > max(affordable, _DEFAULT_WORKERS):
        notes.append(f"Warning: --workers {workers}: this job has CPUs and memory for about {affordable}.")

    # NCCL_SHM_DISABLE would be no cure: NCCL's sockets take more of /dev/shm than its shared memory does.
    if cards > 1 and (host.shm_mib or 0) < cards * NCCL_SHM_MIB_PER_RANK:
        notes.append(
            f"Warning: /dev/shm has only {host.shm_mib or 0} MiB free. Unless the cards have peer access, that is too "
            "little for NCCL, and the slower Gloo takes over. In Docker, add --shm-size=1g."
        )
    return threads_for(host, max(ranks, simulated_gpus), bool(cards)), workers, tuple(notes)


class PlacementBuilder:
    """Makes the placements of one run, for its trials and for training."""

    def __init__(self, inputs: Inputs, nodes: Nodes, workload: TrainingWorkload) -> None:
        self._inputs = inputs
        self._nodes = nodes
        self._workload = workload
        self._rig = inputs.config.rig
        self._shared_card = (_card_to_share(),) if inputs.config.rig_device == "cuda" else ()
        # If the kernels have crashed a trial, this describes the crash, and later placements do without them.
        self.kernel_fault = ""

    def placement(self, plan: Plan, chosen: Shortlist) -> Placement:
        node = self._nodes.number
        cards = self.real_cards(tuple(card for card in plan.cards if card.node == node))
        ranks = sum(rank.node == node for rank in plan.ranks)
        simulated_gpus = sum(card.node == node for card in _all_cards(chosen)) if self._rig else 0
        shape = self._inputs.dataset.shape
        asked_workers = self._inputs.config.workers
        threads, workers, notes = fit_to_host(shape, asked_workers, ranks, len(cards), simulated_gpus)
        paces = paces_of(chosen) if self._rig else {}
        has_small_step = not cards and is_small_step(self._inputs.recipe, shape, self._inputs.compute)
        return Placement(
            **self.sharing(plan)._asdict(),
            node=node,
            cards=cards,
            compute=self._inputs.compute,
            precisions=tuple(self._workload.compute(rank.card).precision for rank in plan.ranks),
            paces=tuple(paces.get(rank.card, 1.0) for rank in plan.ranks),
            threads=threads,
            has_small_step=has_small_step,
            follows_free_cores=has_small_step and not plan.simulated and "OMP_NUM_THREADS" not in os.environ,
            workers=workers,
            kernel_fault=self.kernel_fault,
            notes=notes,
        )

    def sharing(self, plan: Plan) -> Sharing:
        """Returns the plan, along with the ranks that have memory to spare and those that use CUDA graphs."""
        spare = (number for number, rank in enumerate(plan.ranks) if self._workload.has_spare_memory(rank, number == 0))
        graphed = (number for number, rank in enumerate(plan.ranks) if self._workload.wants_graphs(rank))
        return Sharing(plan, frozenset(spare), frozenset(graphed))

    def real_cards(self, cards: tuple[Card, ...]) -> tuple[Card, ...]:
        """Returns the physical cards that those cards run on. Simulated GPUs share one, or use none."""
        return self._shared_card if self._rig else cards

    def priced(self, placement: Placement, chosen: Shortlist, request: Request, workload: TrainingWorkload) -> Plan:
        """Returns the placement's plan with its estimate. `workload` knows the links."""
        plan = placement.plan
        if plan.cards:
            plan = with_estimate(plan, chosen, request, workload)
        else:
            plan = dataclasses.replace(plan, estimate=_cpu_estimate(plan, request, workload, placement.threads))
        if placement.compute.invariant and plan.estimate:
            # The estimate goes without the comparison if the usual run, with its other tensors, would not fit.
            with suppress(ReportedError):
                usual = _sec_per_kimg(plan, chosen, request, workload.without_invariance(), placement.threads)
                plan = dataclasses.replace(plan, estimate=dataclasses.replace(plan.estimate, without_invariant=usual))
        return plan


def _cpu_estimate(plan: Plan, request: Request, workload: TrainingWorkload, threads: int) -> Estimate:
    whole = Rank(None, plan.batch, min(plan.batch, request.max_micro_batch or plan.batch))
    seconds = workload.cpu_seconds(whole, threads)
    top_speed = len(plan.ranks) * plan.batch / seconds
    alone = price_of(seconds, plan.batch, top_speed, workload)
    if len(plan.ranks) == 1:
        return Estimate(alone, measured=False)
    together, _ = workload.cpu_timeline(plan.ranks, threads).seconds(plan.split)
    price = price_of(together, plan.batch, top_speed, workload)
    fewer = ((plan.ranks[0].node or 0,), alone) if seconds < together else None
    return Estimate(price, False, link=workload.network, fewer_machines=fewer)


def _sec_per_kimg(like: Plan, chosen: Shortlist, request: Request, workload: TrainingWorkload, threads: int) -> float:
    """Plans another workload for the same batch, on the same cards or machines, and returns its estimated speed."""
    return pace_of(plan_like(like, like.batch, chosen, request, workload), request, workload, threads)


def plan_like(like: Plan, batch: int, chosen: Shortlist, request: Request, workload: TrainingWorkload) -> Plan:
    """Returns a plan for that batch on the chosen cards, or else on the CPUs of the machines that `like` uses."""
    if like.cards:
        return share_out(chosen, request, batch, workload)
    nodes = [rank.node for rank in like.ranks]
    return plan_for_cpus(chosen, dataclasses.replace(request, split=None), batch, nodes, workload)


def pace_of(plan: Plan, request: Request, workload: TrainingWorkload, threads: int) -> float:
    """Returns the plan's estimated seconds per kimg."""
    if plan.cards:
        return 1000 * timing_of(plan.division, workload).step / plan.batch
    return _cpu_estimate(plan, request, workload, threads).price.sec_per_kimg


def _card_to_share() -> Card:
    inventory = discover()
    if not inventory.visible:
        raise NoCardError("--rig-device cuda needs a real card, and none is visible.")
    any_free = any(not card.obstacle for card in inventory.visible)
    return shortlist(inventory, Request(gpus="auto" if any_free else "all"), Workload()).cards[0]


def _all_cards(chosen: Shortlist) -> list[Card]:
    return [*chosen.cards, *(card for card, _ in chosen.skipped)]


def paces_of(chosen: Shortlist) -> dict[Card | None, float]:
    """Returns each simulated GPU's speed, with the fastest of its rig as 1. An unknown speed counts as a P100's."""
    speeds = {card: card.speed or 1 for card in _all_cards(chosen)}
    fastest = max(speeds.values(), default=1)
    return {card: speed / fastest for card, speed in speeds.items()}
