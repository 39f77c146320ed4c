"""What a trial's process does: it runs real training steps on one card, before the run starts.

The models only estimate, since cuDNN's workspaces and the card's real speed cannot be known in advance. A trial
settles, in this order:

1. whether the custom kernels work on the card;
2. whether float32 is faster than 16 bits, on a card without tensor cores;
3. whether every phase fits at the planned micro-batch;
4. whether CUDA graphs make the step faster;
5. how long a sample and a micro-batch take, if the card has to share the batch with others.

The images are random and the weights are thrown away. trials.py starts these processes and caches their results.
"""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from dnnlib.cost_model import TENSOR_CORES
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
from training.networks.numerics import Numerics, device_numerics, usual_numerics, weight_dtype
from training.planning.memory_model import MemoryModel
from training.planning.workload import NCCL_MIB, Trial
from training.worker.algorithms import refusing_lesser_methods
from training.worker.device import choose_kernels, limit_memory, open_device
from training.worker.graphs import try_graphs
from training.worker.workclock import WorkClock

# Float32 takes more memory, so it is chosen only if 16-bit convolutions take this many times as long.
_MIN_FP32_SPEEDUP = 1.25
# Float32 is considered only if its tensors leave enough of the budget for cuDNN's workspaces and fragmentation.
_MAX_FP32_PART_OF_BUDGET = 0.6
# The slowest hosts launch the kernels of one micro-batch in about half this time. If a micro-batch takes longer, the
# card is the bottleneck, and CUDA graphs cannot help.
_GPU_BOUND_SECONDS = 0.5
# CUDA graphs are used only if they bring a step down to this fraction of its time.
_MAX_TIME_WITH_GRAPHS = 0.97
_MIN_TIMING_ROUNDS = 3
_MIN_TIMING_SECONDS = 2.0
# If only one sample fits, there is no second size to time, and this fraction of the time is assumed to be overhead.
_ASSUMED_OVERHEAD = 0.2

# This maps the name of each phase to the seconds that it adds to the mean step.
_PhaseSeconds = dict[str, float]


class _NoGraphs(Exception):
    """The step could not be recorded as CUDA graphs."""


def try_card(inputs: Inputs, rank: RankContext, earlier: Trial) -> Trial:
    """Tries the step as the only rank of its placement. Returns `earlier`, updated with what was learned."""
    recipe = inputs.recipe
    trial = earlier
    (planned,) = rank.placement.plan.ranks
    alone = has_whole_step(recipe, planned.share, planned.fakes)
    micro_batch = rank.micro_batch
    # A trial's phase may compile and tune, so it gets as long as a run's start before it counts as hung. The self-test
    # applies --hang-seconds even here.
    beat = functools.partial(rank.heartbeat.beat, patient=not inputs.config.self_test)
    beat()
    try:
        device = open_device(rank)
        budget = limit_memory(rank.placement, 0, device, held_back=NCCL_MIB * 2**20)
        trial, numerics = _choose_numerics(inputs, rank, device, budget, trial)
        networks = new_networks(recipe, inputs.dataset.shape, inputs.dataset.labels.width)
        state = TrainingState(networks, recipe, device, weight_dtype(rank.compute))
        make_step = functools.partial(_make_step, inputs, rank, state, numerics, beat, budget, alone)
        # Two micro-batches and one whole stddev group are enough to reach the peak memory of any larger share.
        samples = min(_covering_batch(planned), max(2 * micro_batch, recipe.group))
        if rank.compute.invariant:
            samples = 2 * micro_batch
        run = make_step(samples, micro_batch, False)
        with refusing_lesser_methods(device, rank.compute):
            run()
        # An invariant run may choose graphs by timing, since it uses them only if they give the launches' bits.
        may_time_graphs = rank.compute.invariant or not rank.compute.deterministic
        if budget and trial.kernels and rank.compute.graphs is None and may_time_graphs:
            trial = _with_graphs(trial, samples, micro_batch, run, functools.partial(make_step, samples, micro_batch))
        graphs = bool(budget and rank.compute.graphs) or micro_batch <= trial.graphs_up_to
        if not (trial.sample_seconds or rank.compute.deterministic) and not alone:
            try:
                seconds, parts = _time_sizes(micro_batch, lambda size: make_step(size, size, graphs))
            except _NoGraphs:
                # The two sizes must be timed in the same way, so start again without graphs.
                seconds, parts = _time_sizes(micro_batch, lambda size: make_step(size, size, False))
            trial = _with_times(trial, seconds)._replace(phase_parts=parts)
    except RuntimeError as error:
        # The card is in an exclusive compute mode and another process has it, so not even one sample can run.
        if "busy or unavailable" in str(error):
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
    if (
        model.tensor_bytes(rank.share, rank.micro_batch, master=True, fakes=rank.fakes)
        > _MAX_FP32_PART_OF_BUDGET * budget
    ):
        return False
    half_time, full_time = (
        _time_convolutions(inputs, rank.micro_batch, device, usual_numerics(compute, capability))
        for compute in (usual, full)
    )
    return half_time > _MIN_FP32_SPEEDUP * full_time


def _make_step(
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
) -> Callable[[], _PhaseSeconds]:
    """Builds a trainer for that batch, and returns a function that runs every phase once and times it."""
    dataset = inputs.dataset
    device = state.pl_mean.device
    pace = rank.placement.paces[0]
    # The sizes come from the run's own recipe, not from the smaller batch below, so that they are those of the run.
    invariant = rank.compute.invariant
    sizes = choose_micro_batch_sizes(inputs.recipe, dataset.shape, micro_batch, rank.has_spare_memory, alone, invariant)
    # The run keeps all of a rank's reals on the card, whatever the micro-batch, so the trial does too.
    held = max(rank.placement.shares[0], batch)
    recipe = dataclasses.replace(inputs.recipe, batch=batch, group=micro_batch if invariant else inputs.recipe.group)
    trainer = build_trainer(
        recipe, dataset.shape, dataset.labels, device=device, numerics=numerics, start=state, micro_batch=sizes
    )
    if graphs:
        beat()
        rank.send("graphs", None)
        if try_graphs(trainer, held, batch, dataset.shape, budget):
            raise _NoGraphs

    def run() -> _PhaseSeconds:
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
    eager: Callable[[], _PhaseSeconds],
    make_step: Callable[[bool], Callable[[], _PhaseSeconds]],
) -> Trial:
    """Times the step with and without CUDA graphs, and records in the trial if graphs are faster."""
    if sum(eager().values()) > _GPU_BOUND_SECONDS * -(-samples // micro_batch):
        return trial
    try:
        replayed = make_step(True)
    except _NoGraphs:
        return trial
    ratio = statistics.median(sum(replayed().values()) / sum(eager().values()) for _ in range(_MIN_TIMING_ROUNDS))
    return trial._replace(graphs_up_to=max(trial.graphs_up_to, micro_batch)) if ratio < _MAX_TIME_WITH_GRAPHS else trial


def _time_sizes(
    size: int, make_step: Callable[[int], Callable[[], _PhaseSeconds]]
) -> tuple[dict[int, float], dict[str, float]]:
    """Returns the mean step's seconds at that size and at a quarter of it, and each phase's part of the first.

    The sizes alternate, so that a change in the card's clock affects both alike.
    """
    runs = {samples: make_step(samples) for samples in (size, max(1, size // 4))}
    # The first run of each size is not timed, because cuDNN chooses its algorithms in it.
    for run in runs.values():
        run()
    by_phase: list[dict[int, _PhaseSeconds]] = []
    end = time.monotonic() + _MIN_TIMING_SECONDS
    while len(by_phase) < _MIN_TIMING_ROUNDS or time.monotonic() < end:
        by_phase.append({samples: run() for samples, run in runs.items()})
    rounds = [{samples: sum(phases.values()) for samples, phases in times.items()} for times in by_phase]
    whole = statistics.median(times[size] for times in rounds)
    seconds = {samples: whole * statistics.median(times[samples] / times[size] for times in rounds) for samples in runs}
    phases = {name: statistics.median(times[size][name] for times in by_phase) for name in by_phase[0][size]}
    return seconds, {name: value / sum(phases.values()) for name, value in phases.items()}


def _with_times(trial: Trial, seconds: dict[int, float]) -> Trial:
    """Fits `overhead + size * sample` to the times of two sizes, and adds both terms to the trial.

    Noise could make either term negative, so the overhead is kept at 0 or more, and a sample's time above 0.
    """
    size = max(seconds)
    fewer = min(seconds)
    whole = seconds[size]
    sample = (whole - seconds[fewer]) / (size - fewer) if size > fewer else (1 - _ASSUMED_OVERHEAD) * whole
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
