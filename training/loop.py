"""Sets up one rank, and then trains or times it."""

import copy
import dataclasses
import json
import sys
import threading
from contextlib import closing

import torch

from torch_utils.collectives import Team
from torch_utils.ops.dispatch import backend_for
from training import provenance
from training.archivist import Archivist
from training.benchmark import measure
from training.benchmark_report import benchmark_document, benchmark_tables
from training.course import Course, Wish
from training.data.feed import Feed
from training.data.loader import Loader
from training.device import open_device, prepare_device
from training.job import Job
from training.joining import join_team
from training.judging import Judge
from training.log import Log
from training.mailbox import Mailbox
from training.pacing import choose_pacing
from training.progress import Progress
from training.pulse import Pulse
from training.reporter import Reporter
from training.state import State
from training.step import Trainer
from training.transfer import starting_networks
from training.tuning import describe_numerics, weight_dtype
from training.workclock import WorkClock


def run_rank(job: Job, rank: int, loader: Loader | None, mailbox: Mailbox, stop: threading.Event) -> None:
    device = open_device(job, rank)
    team = join_team(job, rank, device, mailbox)
    clock, pulse = WorkClock(device, job.paces[rank]), Pulse(mailbox.pulse_file(rank))

    def before_sending() -> None:
        clock.hold_back()
        pulse.arrive()

    team.waiting, team.before_sending = clock.waiting, before_sending
    computing = dataclasses.replace(job.computing, precision=job.precisions[rank])
    numerics, kernel_note, _ = prepare_device(dataclasses.replace(job, computing=computing), device, team)
    choices = team.gather(describe_numerics(job, numerics))

    state = _starting_state(job, device, team)
    shares, micro_batch = [rank.share for rank in job.plan.ranks], job.plan.ranks[rank].micro_batch
    pacing = choose_pacing(job.recipe, job.dataset.resolution, micro_batch)
    trainer = Trainer(state, job.recipe, job.dataset.labels, shares, pacing, team, numerics)
    feed = Feed(job.dataset, job.recipe, shares, job.local_ranks, loader, team, device, state.step)
    progress = Progress(**copy.deepcopy(job.saved.document["progress"])) if job.saved else Progress()
    course = Course(
        job, trainer, feed, team, clock, pulse, stop, progress, Judge(job, job.scoring, team, numerics, pulse)
    )

    kernels = backend_for(device, state.pl_mean.dtype) is not None
    if job.benchmark:
        if rank == 0:
            print(kernel_note, file=sys.stderr if job.benchmark == "json" else sys.stdout, flush=True)
        _benchmark(course, choices, kernels)
    elif loader and rank == 0:
        setting = {
            "numerics": choices,
            "kernels": kernels,
            "threads": torch.get_num_threads(),
            "cpu": provenance.cpu_name(),
            "versions": provenance.versions(bool(job.cards)),
            "source": provenance.source(),
        }
        with closing(Log(job)) as log:
            course.reporter = Reporter(job, state, progress, numerics, loader, log)
            course.archivist = Archivist(job, state, log, setting)
            log.say(f"{kernel_note}\nNumerics{' by rank' if team.size > 1 else ''}: {', '.join(choices)}.")
            log.say(f"Run folder: {job.folder}\n")
            course.train()
    else:
        course.train()
    feed.finish_transfers()
    team.leave()


def _starting_state(job: Job, device: torch.device, team: Team) -> State:
    """Only rank 0 reads a file, so that other machines need none."""
    snapshot = job.transfer if team.rank == 0 and not job.saved else None
    networks, _ = starting_networks(job.recipe, job.dataset, snapshot)
    state = State(networks, job.recipe, device, weight_dtype(job.computing))
    if job.saved and team.rank == 0:
        arrays = job.saved.arrays()
        for name, tensor in state.tensors().items():
            tensor.copy_(torch.from_numpy(arrays[name]))
        state.counters = job.saved.document["counters"]
    state.take_masters(team)
    return state


def _benchmark(course: Course, choices: list[str], kernels: bool) -> None:
    job, team = course.job, course.team
    measurement = measure(course.trainer, course.clock, job.recipe.steps, lambda: course.advance() == Wish.STOP)
    if measurement is None:
        return
    ranks = team.gather(measurement)
    if team.rank == 0:
        document = benchmark_document(job, ranks, choices, kernels=kernels)
        print(json.dumps(document, indent=2) if job.benchmark == "json" else benchmark_tables(document), flush=True)
