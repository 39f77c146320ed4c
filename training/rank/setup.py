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
from training.data.feed import Feed
from training.data.loader import Loader
from training.jobs.job import Job
from training.launch.mailbox import Mailbox
from training.launch.pulse import Pulse
from training.learning.pacing import choose_pacing
from training.learning.state import State
from training.learning.step import Trainer
from training.learning.transfer import starting_networks
from training.rank import provenance
from training.rank.benchmark import measure
from training.rank.benchmark_report import benchmark_document, benchmark_tables
from training.rank.device import open_device, prepare_device
from training.rank.joining import join_team
from training.rank.loop import Loop, Wish
from training.rank.precision import describe_numerics, weight_dtype
from training.rank.workclock import WorkClock
from training.records.archivist import Archivist
from training.records.log import Log
from training.records.progress import Progress
from training.records.reporter import Reporter
from training.scoring.judging import Judge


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
    loop = Loop(job, trainer, feed, team, clock, pulse, stop, progress, Judge(job, job.scoring, team, numerics, pulse))

    kernels = backend_for(device, state.pl_mean.dtype) is not None
    if job.benchmark:
        if rank == 0:
            print(kernel_note, file=sys.stderr if job.benchmark == "json" else sys.stdout, flush=True)
        _benchmark(loop, choices, kernels)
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
            loop.reporter = Reporter(job, state, progress, numerics, loader, log)
            loop.archivist = Archivist(job, state, log, setting)
            label, shown = ("Numerics by rank", choices) if len(set(choices)) > 1 else ("Numerics", choices[:1])
            log.say(f"{kernel_note}\n{label}: {', '.join(shown)}.")
            log.say(f"Run folder: {job.folder}\n")
            loop.train()
    else:
        loop.train()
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


def _benchmark(loop: Loop, choices: list[str], kernels: bool) -> None:
    job, team = loop.job, loop.team
    measurement = measure(loop.trainer, loop.clock, job.recipe.steps, lambda: loop.advance() == Wish.STOP)
    if measurement is None:
        return
    ranks = team.gather(measurement)
    if team.rank == 0:
        document = benchmark_document(job, ranks, choices, kernels=kernels)
        print(json.dumps(document, indent=2) if job.benchmark == "json" else benchmark_tables(document), flush=True)
