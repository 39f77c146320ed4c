"""The training loop of one rank. Rank 0 reports as well."""

import dataclasses
import json
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext

import psutil
import torch

from torch_utils.collectives import Team
from torch_utils.ops.dispatch import backend_for
from training.benchmark import measure
from training.benchmark_report import benchmark_document, benchmark_tables
from training.data.feed import Feed
from training.data.loader import Loader
from training.device import agree_on_kernels, limit_memory, open_device, take_peak_memory
from training.job import Job
from training.joining import join_team
from training.mailbox import Mailbox
from training.pacing import choose_pacing
from training.recipe import whole_images
from training.reporter import Reporter
from training.state import State
from training.statistics import Moments
from training.step import Trainer
from training.transfer import starting_networks
from training.tuning import describe_numerics, usual_numerics, weight_dtype
from training.workclock import WorkClock

_GIB = 2**30


def run_rank(job: Job, rank: int, loader: Loader | None, mailbox: Mailbox, stop: threading.Event) -> None:
    device = open_device(job, rank)
    team = join_team(job, rank, device, mailbox)
    clock = WorkClock(device, job.paces[rank])
    team.waiting, team.before_sending = clock.waiting, clock.hold_back
    capability = None
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        limit_memory(job, rank, device)
    computing = dataclasses.replace(job.computing, precision=job.precisions[rank])
    dtype, numerics = weight_dtype(computing), usual_numerics(computing, capability)
    kernel_note = agree_on_kernels(job, device, [dtype, *([numerics.half] if numerics.half else [])], team)
    choices = team.gather(describe_numerics(job, numerics))

    state = State(starting_networks(job.recipe, job.dataset, job.resume)[0], job.recipe, device, dtype)
    state.take_masters(team)
    shares, micro_batch = [rank.share for rank in job.plan.ranks], job.plan.ranks[rank].micro_batch
    pacing = choose_pacing(job.recipe, job.dataset.resolution, micro_batch)
    trainer = Trainer(state, job.recipe, job.dataset.labels, shares, pacing, team, numerics)
    feed = Feed(job.dataset, job.recipe, shares, job.local_ranks, loader, team, device)

    def advance() -> bool:
        trainer.step(feed.take())
        return bool(team.largest(stop.is_set()))

    if job.benchmark:
        if rank == 0:
            print(kernel_note, file=sys.stderr if job.benchmark == "json" else sys.stdout, flush=True)
        _benchmark(job, trainer, team, clock, advance, choices)
    else:
        with Reporter(job, state, numerics, loader) if loader and rank == 0 else nullcontext() as reporter:
            if reporter:
                mailbox.post_run_folder(reporter.folder)
                reporter.begin(f"{kernel_note}\nNumerics{' by rank' if team.size > 1 else ''}: {', '.join(choices)}.")
            _train(job, trainer, team, clock, advance, reporter)
    feed.finish_transfers()
    team.leave()


def _benchmark(
    job: Job, trainer: Trainer, team: Team, clock: WorkClock, advance: Callable[[], bool], choices: list[str]
) -> None:
    measurement = measure(trainer, clock, job.recipe.steps, advance)
    if measurement is None:
        return
    ranks, like = team.gather(measurement), trainer.state.pl_mean
    if team.rank == 0:
        document = benchmark_document(job, ranks, choices, kernels=backend_for(like.device, like.dtype) is not None)
        print(json.dumps(document, indent=2) if job.benchmark == "json" else benchmark_tables(document), flush=True)


def _train(
    job: Job, trainer: Trainer, team: Team, clock: WorkClock, advance: Callable[[], bool], reporter: Reporter | None
) -> None:
    state, recipe = trainer.state, job.recipe
    tick, tick_end, last = 0, 0, False
    clock.restart()
    while not last:
        last = advance() or state.step == recipe.steps
        images = state.step * recipe.batch
        if reporter:
            reporter.advance(images)
        if images < tick_end and not last:
            continue

        trainer.settle()
        figures = team.gather(_take_figures(trainer, clock, state.pl_mean.device))
        drifted = repair_drift(state, team)
        if reporter:
            for rank in drifted:
                reporter.say(f"Warning: {job.name_rank(rank)} had drifted from rank 0, and took its state.")
            reporter.end_tick(tick, figures, snapshot=last or tick % job.snapshot_ticks == 0)
        tick, tick_end = tick + 1, images + whole_images(job.tick_kimg)
        clock.restart()
    if reporter:
        reporter.finish()


def repair_drift(state: State, team: Team) -> list[int]:
    """The ranks whose state differed from rank 0's, which all now have."""
    checksums = team.gather(state.checksum())
    drifted = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    if drifted:
        state.take_masters(team)
    return drifted


def _take_figures(trainer: Trainer, clock: WorkClock, device: torch.device) -> dict[str, Moments]:
    work, waiting = clock.take()
    return {
        "Timing/work_sec": Moments.of(work),
        "Timing/waiting_sec": Moments.of(waiting),
        **trainer.statistics.take(),
        **{f"Timing/{phase}": Moments.of(ms) for phase, ms in trainer.stopwatch.take_milliseconds().items()},
        "Resources/cpu_mem_gb": Moments.of(psutil.Process().memory_info().rss / _GIB),
        "Resources/peak_gpu_mem_gb": Moments.of(take_peak_memory(device) / _GIB),
    }
