"""Makes a rank ready to step: its device, its process group, its trainer and its feed of real images."""

import functools
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from gpu_planner.cards.links import Link
from torch_utils.collectives import ProcessGroup
from torch_utils.kernels.dispatch import backend_for
from training.config.recipe import Recipe
from training.data.loader import Loader
from training.engine.schedule import choose_micro_batch_sizes
from training.engine.trainer import Trainer, build_trainer
from training.inputs import Inputs
from training.launch.task import RankContext, Sharing
from training.networks.numerics import Numerics, describe_numerics, device_numerics, weight_dtype
from training.snapshots.transfer import starting_networks
from training.worker.algorithms import refusing_lesser_methods
from training.worker.device import choose_kernels, join_and_time_link, join_process_group, limit_memory, open_device
from training.worker.fault_injection import fault_point
from training.worker.feed import Feed
from training.worker.graphs import pay_on_cpu, try_graphs
from training.worker.invariance import describe_digests, unit_digest
from training.worker.threads import StepThreads
from training.worker.workclock import WorkClock


@dataclass
class Worker:
    """All that one rank needs to make training steps."""

    inputs: Inputs
    # This is the recipe at the present batch, which stays the same for as long as this rank runs.
    recipe: Recipe
    rank: RankContext
    loader: Loader | None
    # The bytes that torch may take on the card.
    budget: int
    process_group: ProcessGroup
    trainer: Trainer
    clock: WorkClock
    numerics: Numerics
    # Each rank's precision and layout, in words.
    all_numerics: list[str]
    # Why the kernels are not used, if they have failed.
    kernel_problem: str
    # The link between several real cards, as it was timed at the start.
    link: Link | None
    # Under --invariant this has each rank's digest of a trial unit, and otherwise it is empty.
    unit_digests: list[str]
    # For each rank that was to use graphs and cannot, the reason.
    graph_problems: list[str] = field(init=False)
    feed: Feed = field(init=False)
    threads: StepThreads = field(init=False)

    def __post_init__(self) -> None:
        self.threads = StepThreads(self.rank.placement.follows_free_cores, self.rank.compute.invariant)
        self._prepare()

    def _prepare(self) -> None:
        """Prepares what depends on the shares, besides the trainer."""
        placement = self.rank.placement
        recipe = self.recipe
        dataset = self.inputs.dataset
        shares = placement.shares
        problem = ""
        if self.rank.number in placement.graphed or (self.has_kernels and pay_on_cpu(self.rank, recipe)):
            with refusing_lesser_methods(self.device, self.rank.compute):
                problem = try_graphs(self.trainer, shares[self.rank.number], recipe.batch, dataset.shape, self.budget)
        self.graph_problems = self.process_group.gather(problem)
        step = self.trainer.state.step
        self.feed = Feed(
            dataset, recipe, shares, placement.local_ranks, self.loader, self.process_group, self.device, step
        )

    @property
    def device(self) -> torch.device:
        return self.trainer.state.pl_mean.device

    @property
    def has_kernels(self) -> bool:
        return backend_for(self.device, self.trainer.state.pl_mean.dtype) is not None

    def step(self, request: Callable[[], int]) -> int:
        """Makes one step, and returns the largest `request()` of any rank, so that all act on it together.

        That takes one all-reduce of a number on the host, so it does not wait for the card to finish the step.
        """
        self.rank.heartbeat.begin_step(self.trainer.state.step)
        self.threads.follow_free_cores()
        reals = self.feed.take()
        fault_point("before_step", self.trainer, self.rank.number)
        with refusing_lesser_methods(self.device, self.rank.placement.compute):
            self.trainer.step(reals)
        self.rank.heartbeat.beat()
        return self.process_group.largest(int(request()))

    def reshare(self, sharing: Sharing) -> None:
        """Goes on with other shares. All ranks call this together, between two steps."""
        self.feed.finish_transfers()
        self.rank = rank = replace(self.rank, placement=self.rank.placement.with_sharing(sharing))
        shape = self.inputs.dataset.shape
        sizes = choose_micro_batch_sizes(
            self.recipe,
            shape,
            rank.micro_batch,
            rank.has_spare_memory,
            alone=False,
            invariant=rank.compute.invariant,
        )
        self.trainer.reshare(rank.placement.plan.split, sizes)
        if self.device.type == "cuda":
            # The allocator's cached blocks have the sizes that suited the old shares, so they are given back.
            gc.collect()
            torch.cuda.empty_cache()
            if rank.placement.plan.simulated:
                # Simulated GPUs divide one real card by their needs, which have just changed. Each takes its new part
                # once all have given their blocks back.
                self.process_group.gather(None)
                self.budget = limit_memory(rank.placement, rank.number, self.device)
        self._prepare()

    def log_kernels(self, log: logging.Logger) -> None:
        if self.kernel_problem:
            log.warning(f"using plain PyTorch, which is slower, as the kernels failed. {self.kernel_problem}")
        elif self.has_kernels:
            log.info(f"Kernels: {'CUDA' if self.device.type == 'cuda' else 'C++'}, checked against the plain versions.")
        else:
            log.info("Kernels: off.")
        if self.unit_digests:
            agree, words = describe_digests(self.rank.placement.plan, self.unit_digests)
            log.log(logging.INFO if agree else logging.WARNING, words)
        self.log_graph_problems(log)
        if self.device.type == "cpu":
            if self.trainer.replays:
                log.info("Graphs: on, checked against the launches.")
        elif ranks := [str(rank) for rank in sorted(self.rank.placement.graphed) if not self.graph_problems[rank]]:
            noun = "ranks" if len(ranks) > 1 else "rank"
            log.info(f"CUDA graphs: on {noun} {', '.join(ranks)}, checked against the launches.")

    def log_graph_problems(self, log: logging.Logger) -> None:
        problems = {problem: rank for rank, problem in reversed(list(enumerate(self.graph_problems))) if problem}
        graphs = "CUDA graphs" if self.device.type == "cuda" else "graphs"
        for problem, rank in problems.items():
            log.warning(f"{self.rank.placement.name_rank(rank)} does without {graphs}: {problem}.")

    def leave(self) -> None:
        self.feed.finish_transfers()
        self.process_group.leave()


def set_up_worker(inputs: Inputs, rank: RankContext, loader: Loader | None) -> Worker:
    """Returns this rank's Worker, with the first weights or the checkpoint loaded. All ranks call this together."""
    rank.stop_gracefully()
    placement = rank.placement
    dataset = inputs.dataset
    device = open_device(rank)
    links_cards = len(placement.plan.cards) > 1 and not placement.plan.simulated
    process_group, link = join_and_time_link(rank, device) if links_cards else (join_process_group(rank, device), None)
    clock = WorkClock(device, placement.paces[rank.number])

    def before_sending() -> None:
        clock.hold_back()
        rank.heartbeat.arrive()

    process_group.waiting = clock.waiting
    process_group.before_sending = before_sending
    budget = limit_memory(placement, rank.number, device)
    kernel_problem = choose_kernels(rank, device, process_group)
    numerics = device_numerics(rank.compute, device)
    dtype = weight_dtype(rank.compute)
    all_numerics = process_group.gather(describe_numerics(numerics, inputs.recipe.num_fp16_res > 0, dtype))
    invariant = rank.compute.invariant
    digests = process_group.gather(_unit_digest(inputs, rank, device, numerics)) if invariant else []

    # Only rank 0 reads a snapshot or a checkpoint, so that other machines need neither.
    checkpoint = rank.attempt.checkpoint if rank.number == 0 else None
    snapshot = inputs.transfer_snapshot if rank.number == 0 and not checkpoint else None
    recipe = inputs.recipe.at_step(rank.attempt.step)
    trainer = build_trainer(
        recipe,
        dataset.shape,
        dataset.labels,
        device=device,
        dtype=dtype,
        numerics=numerics,
        start=starting_networks(inputs.recipe, dataset, snapshot)[0],
        process_group=process_group,
        shares=placement.shares,
        fakes=placement.plan.split.fakes,
        micro_batch=rank.micro_batch,
        has_spare_memory=rank.has_spare_memory,
        invariant=invariant,
    )
    if checkpoint:
        trainer.state.load(checkpoint.arrays_for(inputs.recipe), checkpoint.counters)
    elif inputs.transfer and trainer.state.augment_pipe:
        p = inputs.transfer.augment_p
        trainer.state.augment_pipe.p.fill_(inputs.recipe.augment_p if p is None else p)
    trainer.state.copy_from_master(process_group)
    return Worker(
        inputs=inputs,
        recipe=recipe,
        rank=rank,
        loader=loader,
        budget=budget,
        process_group=process_group,
        trainer=trainer,
        clock=clock,
        numerics=numerics,
        all_numerics=all_numerics,
        kernel_problem=kernel_problem,
        link=link,
        unit_digests=digests,
    )


def _unit_digest(inputs: Inputs, rank: RankContext, device: torch.device, numerics: Numerics) -> str:
    beat = functools.partial(rank.heartbeat.beat, patient=True)
    with StepThreads(adapts=False, invariant=True):
        digest = unit_digest(inputs, device, numerics, weight_dtype(rank.compute), beat)
    # The trial's trainer refers to itself, so only the collector frees its networks.
    gc.collect()
    torch.cuda.empty_cache()
    return digest
