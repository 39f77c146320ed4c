"""The training loop of one rank. Rank 0 reports as well."""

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
from training.mailbox import Mailbox
from training.networks.numerics import Numerics
from training.pacing import choose_pacing
from training.recipe import whole_images
from training.reporter import Reporter
from training.state import State
from training.statistics import Moments
from training.step import Trainer
from training.transfer import starting_networks
from training.tuning import describe_numerics, tune_numerics, usual_numerics, weight_dtype

_GIB = 2**30


def run_rank(job: Job, rank: int, loader: Loader | None, mailbox: Mailbox, stop: threading.Event) -> None:
    device = open_device(job, rank)
    uses_nccl = device.type == "cuda" and not job.plan.simulated  # NCCL refuses two ranks on one card
    size = len(job.plan.ranks)
    team = Team.join(rank, size, mailbox.meeting_file, device if uses_nccl else None) if size > 1 else Team()
    team.check_links(device)
    dtype, numerics = weight_dtype(job.computing), _choose_numerics(job, rank, device)
    kernel_note = agree_on_kernels(job, device, [dtype, *([numerics.half] if numerics.half else [])], team)
    choices = team.gather(describe_numerics(job, numerics))

    state = State(starting_networks(job.recipe, job.dataset, job.resume)[0], job.recipe, device, dtype)
    state.take_masters(team)
    shares, micro_batch = [rank.share for rank in job.plan.ranks], job.plan.ranks[rank].micro_batch
    pacing = choose_pacing(job.recipe, job.dataset.resolution, micro_batch)
    trainer = Trainer(state, job.recipe, job.dataset.labels, shares, pacing, team, numerics)
    feed = Feed(job.dataset, job.recipe, shares, loader, team, device)

    def advance() -> bool:
        trainer.step(feed.take())
        return bool(team.largest(stop.is_set()))

    if job.benchmark:
        if rank == 0:
            print(kernel_note, file=sys.stderr if job.benchmark == "json" else sys.stdout, flush=True)
        _benchmark(job, trainer, team, advance, choices)
    else:
        with Reporter(job, state, numerics, loader) if loader else nullcontext() as reporter:
            if reporter:
                mailbox.post_run_folder(reporter.folder)
                reporter.begin(f"{kernel_note}\nNumerics{' by rank' if size > 1 else ''}: {', '.join(choices)}.")
            _train(job, trainer, team, advance, reporter)
    feed.finish_transfers()
    team.leave()


def _choose_numerics(job: Job, rank: int, device: torch.device) -> Numerics:
    if device.type != "cuda":
        return usual_numerics(job.computing, None)
    return tune_numerics(job, rank, device, torch.cuda.get_device_capability(device), limit_memory(job, rank, device))


def _benchmark(job: Job, trainer: Trainer, team: Team, advance: Callable[[], bool], choices: list[str]) -> None:
    measurement = measure(trainer, team, job.recipe.steps, advance)
    if measurement is None:
        return
    ranks, like = team.gather(measurement), trainer.state.pl_mean
    if team.rank == 0:
        document = benchmark_document(job, ranks, choices, kernels=backend_for(like.device, like.dtype) is not None)
        print(json.dumps(document, indent=2) if job.benchmark == "json" else benchmark_tables(document), flush=True)


def _train(job: Job, trainer: Trainer, team: Team, advance: Callable[[], bool], reporter: Reporter | None) -> None:
    state, recipe = trainer.state, job.recipe
    tick, tick_end, last = 0, 0, False
    while not last:
        last = advance() or state.step == recipe.steps
        images = state.step * recipe.batch
        if reporter:
            reporter.advance(images)
        if images < tick_end and not last:
            continue

        trainer.settle()
        drifted = repair_drift(state, team)
        figures = team.gather(_take_figures(trainer, state.pl_mean.device))
        if reporter:
            for rank in drifted:
                reporter.say(f"Warning: {job.name_rank(rank)} had drifted from rank 0, and took its state.")
            reporter.end_tick(tick, figures, snapshot=last or tick % job.snapshot_ticks == 0)
        tick, tick_end = tick + 1, images + whole_images(job.tick_kimg)
    if reporter:
        reporter.finish()


def repair_drift(state: State, team: Team) -> list[int]:
    """The ranks whose state differed from rank 0's, which all now have."""
    checksums = team.gather(state.checksum())
    drifted = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    if drifted:
        state.take_masters(team)
    return drifted


def _take_figures(trainer: Trainer, device: torch.device) -> dict[str, Moments]:
    return {
        **trainer.statistics.take(),
        **{f"Timing/{phase}": Moments.of(ms) for phase, ms in trainer.stopwatch.take_milliseconds().items()},
        "Resources/cpu_mem_gb": Moments.of(psutil.Process().memory_info().rss / _GIB),
        "Resources/peak_gpu_mem_gb": Moments.of(take_peak_memory(device) / _GIB),
    }
