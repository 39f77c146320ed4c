"""Tries a micro-batch on a card before training, in a process of its own: does every phase fit, and how long is it?"""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from dnnlib.errors import first_line, ran_out_of_memory
from gpu_planner.plans.plan import Rank
from torch_utils.collectives import ProcessGroup
from torch_utils.kernels.dispatch import backend_for
from torch_utils.ops.conv import conv2d
from torch_utils.timing import Stopwatch
from training.config.sizes import may_use_fp16
from training.engine.losses import Reals
from training.engine.phases import PHASES, has_whole_step
from training.engine.schedule import choose_micro_batch_sizes
from training.engine.state import TrainingState, new_networks
from training.engine.trainer import build_trainer
from training.inputs import Inputs
from training.launch.task import Placement, RankContext
from training.networks.numerics import TENSOR_CORES, Numerics, device_numerics, usual_numerics, weight_dtype
from training.planning.memory_model import MemoryModel
from training.planning.workload import NCCL_MIB, Trial
from training.worker.device import choose_kernels, limit_memory, open_device
from training.worker.graphs import try_graphs
from training.worker.workclock import WorkClock

_WORTHWHILE = 1.25  # how much slower 16-bit convolutions must be, to give up their saving of memory
_FITS = 0.6  # of the budget; the rest is for cuDNN's workspaces and the allocator's gaps
# The slowest hosts take about half of this to launch a micro-batch's mean step. A card that takes longer sets the pace.
_HOST_SECONDS = 0.5
_GRAPHS_WORTHWHILE = 0.97  # of the time without them
# Timing takes at least this many rounds, and this long.
_TIMING_ROUNDS = 3
_TIMING_SECONDS = 2.0
_OVERHEAD_SHARE = 0.2  # of a lone sample's time, where only that can be timed

_Times = dict[str, float]  # the seconds that each phase adds to the mean step


class _NoGraphs(Exception):
    """The step could not be recorded as CUDA graphs."""


def try_card(inputs: Inputs, rank: RankContext, earlier: Trial) -> Trial:
    """Tries the step as the only rank of its placement. Returns `earlier`, updated with what was learned."""
    recipe = inputs.recipe
    trial = earlier
    (planned,) = rank.placement.plan.ranks
    alone = has_whole_step(recipe, planned.share, planned.fakes)
    micro_batch = rank.micro_batch
    # Under the self-test --hang-seconds holds even here. Otherwise a phase may take as long as a run's start.
    beat = functools.partial(rank.heartbeat.beat, patient=not inputs.config.self_test)
    beat()
    try:
        device = open_device(rank)
        budget = limit_memory(rank.placement, 0, device, held_back=NCCL_MIB * 2**20)
        trial, numerics = _choose_numerics(inputs, rank, device, budget, trial)
        networks = new_networks(recipe, inputs.dataset.shape, inputs.dataset.labels.width)
        state = TrainingState(networks, recipe, device, weight_dtype(rank.compute))
        stepper = functools.partial(_stepper, inputs, rank, state, numerics, beat, budget, alone)
        # There are enough micro-batches to accumulate gradients, and to fill a stddev group.
        samples = min(_covering_batch(planned), max(2 * micro_batch, recipe.group))
        run = stepper(samples, micro_batch, False)
        run()
        if budget and trial.kernels and rank.compute.graphs is None and not rank.compute.deterministic:
            trial = _with_graphs(trial, samples, micro_batch, run, functools.partial(stepper, samples, micro_batch))
        graphs = bool(budget and rank.compute.graphs) or micro_batch <= trial.graphs_up_to
        if not (trial.sample_seconds or rank.compute.deterministic) and not alone:
            try:
                seconds, parts = _time_sizes(micro_batch, lambda size: stepper(size, size, graphs))
            except _NoGraphs:  # Both sizes must be timed the same way.
                seconds, parts = _time_sizes(micro_batch, lambda size: stepper(size, size, False))
            trial = _with_times(trial, seconds)._replace(phase_parts=parts)
    except RuntimeError as error:
        if "busy or unavailable" in str(error):  # The card is in an exclusive compute mode, and another process has it.
            return trial.after(1, first_line(error))
        if not ran_out_of_memory(error):
            raise
        return trial.after(micro_batch, first_line(error))
    return trial.after(micro_batch)


def _covering_batch(rank: Rank) -> int:
    """Returns the least batch with which a lone rank has as many samples in every pass as that rank has."""
    fakes = [(phase, rank.fakes.get(phase.name, 0)) for phase in PHASES]
    batches = itertools.count(max(rank.share, 1))
    return next(batch for batch in batches if all(phase.samples(batch) >= count for phase, count in fakes))


def _choose_numerics(
    inputs: Inputs, rank: RankContext, device: torch.device, budget: int, trial: Trial
) -> tuple[Trial, Numerics]:
    """Chooses the kernels and then the precision. Without kernels the same precision takes several times the memory."""
    choose_kernels(rank, device, ProcessGroup())
    numerics = device_numerics(rank.compute, device)
    trial = trial._replace(kernels=backend_for(device, weight_dtype(rank.compute)) is not None)
    if budget and trial.kernels and not (trial.passed or trial.refused):
        capability = torch.cuda.get_device_capability(device)
        if prefers_fp32(inputs, rank.placement, device, capability, budget):
            return trial._replace(precision="fp32"), dataclasses.replace(numerics, half=None)
    return trial, numerics


def prefers_fp32(
    inputs: Inputs, placement: Placement, device: torch.device, capability: tuple[int, int], budget: int
) -> bool:
    """Says whether `auto` should mean fp32 on this card. It times both precisions, if both fit `budget` bytes.

    Without tensor cores 16 bits save memory, but may cost time.
    """
    usual = placement.compute_of(0)
    (rank,) = placement.plan.ranks
    open_choice = usual.precision == "auto" and inputs.recipe.num_fp16_res and not usual.deterministic
    if not open_choice or capability >= TENSOR_CORES:
        return False
    full = dataclasses.replace(usual, precision="fp32")
    model = MemoryModel(inputs.recipe, inputs.dataset, full, capability)
    if model.tensor_bytes(rank.share, rank.micro_batch, master=True, fakes=rank.fakes) > _FITS * budget:
        return False
    half_time, full_time = (
        _time_convolutions(inputs, rank.micro_batch, device, usual_numerics(compute, capability))
        for compute in (usual, full)
    )
    return half_time > _WORTHWHILE * full_time


def _stepper(
    inputs: Inputs,
    rank: RankContext,
    state: TrainingState,
    numerics: Numerics,
    beat: Callable[[], None],
    budget: int,
    alone: bool,
    batch: int,
    micro_batch: int,
    graphs: bool,
) -> Callable[[], _Times]:
    """Returns a function that runs every phase once, and times it."""
    dataset = inputs.dataset
    device = state.pl_mean.device
    pace = rank.placement.paces[0]
    sizes = choose_micro_batch_sizes(
        inputs.recipe, dataset.shape, micro_batch, rank.has_spare_memory, alone
    )  # as in the run
    held = max(rank.placement.shares[0], batch)  # The run holds all of a rank's reals, whatever the micro-batch.
    recipe = dataclasses.replace(inputs.recipe, batch=batch)
    trainer = build_trainer(
        recipe, dataset.shape, dataset.labels, device=device, numerics=numerics, start=state, micro_batch=sizes
    )
    if graphs:
        beat()
        if try_graphs(trainer, held, batch, dataset.shape, budget):
            raise _NoGraphs

    def run() -> _Times:
        pixels = torch.randint(256, (held, *dataset.shape), dtype=torch.uint8).to(device)
        reals = Reals(pixels, np.zeros(batch, np.int64))
        clock = WorkClock(device, pace)
        trainer.begin_step(reals, trainer.phases)
        for phase in trainer.phases:
            beat()
            trainer.run_phase(phase, reals)
            clock.hold_back()
        trainer.flush()
        milliseconds = trainer.stopwatch.take_milliseconds()
        return {phase.name: milliseconds[phase.name] / phase.interval / 1000 / pace for phase in trainer.phases}

    return run


def _with_graphs(
    trial: Trial,
    samples: int,
    micro_batch: int,
    launched: Callable[[], _Times],
    stepper: Callable[[bool], Callable[[], _Times]],
) -> Trial:
    """Times the step as CUDA graphs too, unless it is plain that the card sets the pace. Adds a win to the trial."""
    if sum(launched().values()) > _HOST_SECONDS * -(-samples // micro_batch):
        return trial
    try:
        replayed = stepper(True)
    except _NoGraphs:
        return trial
    ratio = statistics.median(sum(replayed().values()) / sum(launched().values()) for _ in range(_TIMING_ROUNDS))
    return trial._replace(graphs_up_to=max(trial.graphs_up_to, micro_batch)) if ratio < _GRAPHS_WORTHWHILE else trial


def _time_sizes(size: int, stepper: Callable[[int], Callable[[], _Times]]) -> tuple[dict[int, float], dict[str, float]]:
    """Returns the mean step's seconds at that size and at a quarter of it, and each phase's part of the first.

    The sizes alternate, so that a change in the card's clock affects both alike.
    """
    runs = {samples: stepper(samples) for samples in (size, max(1, size // 4))}
    for run in runs.values():
        run()  # cuDNN tunes itself
    by_phase: list[dict[int, _Times]] = []
    end = time.monotonic() + _TIMING_SECONDS
    while len(by_phase) < _TIMING_ROUNDS or time.monotonic() < end:
        by_phase.append({samples: run() for samples, run in runs.items()})
    rounds = [{samples: sum(phases.values()) for samples, phases in times.items()} for times in by_phase]
    whole = statistics.median(times[size] for times in rounds)
    seconds = {samples: whole * statistics.median(times[samples] / times[size] for times in rounds) for samples in runs}
    phases = {name: statistics.median(times[size][name] for times in by_phase) for name in by_phase[0][size]}
    return seconds, {name: value / sum(phases.values()) for name, value in phases.items()}


def _with_times(trial: Trial, seconds: dict[int, float]) -> Trial:
    """Adds the line through two sizes' times to the trial, with an overhead of at least 0 and a positive slope."""
    size = max(seconds)
    fewer = min(seconds)
    whole = seconds[size]
    sample = (whole - seconds[fewer]) / (size - fewer) if size > fewer else (1 - _OVERHEAD_SHARE) * whole
    sample = min(max(sample, 0.01 * whole / size), whole / size)
    return trial._replace(overhead_seconds=whole - size * sample, sample_seconds=sample)


def _time_convolutions(inputs: Inputs, micro_batch: int, device: torch.device, numerics: Numerics) -> float:
    """Times one convolution of each block that may use 16 bits, forward and backward, in milliseconds."""
    recipe = inputs.recipe
    resolution = recipe.resolution_for(inputs.dataset.shape)
    stopwatch = Stopwatch(device)
    format = numerics.block_format(True, torch.float32)

    def run() -> float:
        for side, (width, *size) in recipe.activations_for(inputs.dataset.shape).items():
            if may_use_fp16(side, resolution, recipe.num_fp16_res):
                shapes = (micro_batch, width, *size), (width, width, 3, 3)
                x, weight = (format.convert(torch.zeros(shape, device=device)).requires_grad_() for shape in shapes)
                with stopwatch.timing(f"b{side}"):
                    torch.autograd.grad(conv2d(x, weight, padding=1), (x, weight), x.detach())
        return sum(stopwatch.take_milliseconds().values())

    return min(run() for _ in range(4))
