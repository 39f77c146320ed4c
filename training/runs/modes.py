"""The three things that the launcher does with a RunConfig: train, plan a dry run, or time a benchmark."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.terminal import RUN_LOG, text_table
from dnnlib.text import counted, printable
from gpu_planner.claims.claims import Claim
from gpu_planner.plans.request import request_of
from gpu_planner.torch_check import check_torch
from training.config.run_config import RunConfig, limit_seconds
from training.engine.phases import PHASES
from training.events import Subscriber
from training.inputs import Inputs
from training.launch.health import Failure
from training.launch.launcher import Launcher
from training.launch.nodes import Nodes
from training.launch.task import Attempt
from training.planning.planner import Planner
from training.rundir.folder import RunFolder
from training.rundir.outdir import check_outdir
from training.rundir.patience import describe_best
from training.runs.continuation import has_finished, spent_patience
from training.runs.datasets import check_unchanged
from training.runs.preparation import find_inputs
from training.runs.results import DryRun
from training.runs.start import Start, find_start
from training.runs.supervisor import Supervisor, memory_advice, summary
from training.worker.deadline import TimeLimit
from training.worker.tasks import BenchmarkTask

_log = logging.getLogger(__name__)


def run_training(
    config: RunConfig, nodes: Nodes, claim: Claim, callback: Subscriber | None = None
) -> tuple[int, Path | None]:
    """Starts or continues a run. Returns the exit status, and the run's folder if this machine has it."""
    limit = _limit_of(config)
    with RunFolder() as folder:
        with nodes.together():
            start = find_start(config, nodes, folder)
            if not start.continues:
                check_outdir(user_path(config.outdir))
            inputs = find_inputs(config, nodes, start)
            if finished := _finished_note(start, inputs, nodes):
                RUN_LOG.info(printable(finished))
                return 0, folder.path
            claim.releases = nodes.count == 1 and not config.in_process
            supervisor = Supervisor(inputs, nodes, folder, callback, limit, claim if claim.releases else None)
            attempt = _first_attempt(inputs, start)
            if start.parent and attempt.checkpoint and start.home_node == nodes.number:
                supervisor.make_folder(inputs)
                copy = dataclasses.replace(attempt.checkpoint, path=folder.copy_in(attempt.checkpoint.path))
                attempt = dataclasses.replace(attempt, checkpoint=copy)
            planner = Planner(_waiting_until(limit.end, inputs), nodes, claim, start.home_node)
            placement = planner.with_forecast(planner.place(), limit)
            # The wait for cards may have taken days, and the images may have been edited meanwhile.
            if config.wait and inputs.contents:
                check_unchanged(inputs.dataset, inputs.contents, attempt.checkpoint)
        return supervisor.run(inputs, planner, placement, attempt), folder.path


def run_dry(config: RunConfig, nodes: Nodes, as_if_free: bool = False) -> DryRun:
    """Plans without claiming or trying any card, and writes nothing. `as_if_free` ignores all other jobs."""
    with nodes.together():
        start = find_start(config, nodes, None)
        if not start.continues and not config.benchmark:
            check_outdir(user_path(config.outdir))
        inputs = find_inputs(config, nodes, start)
        notes = list(filter(None, [_finished_note(start, inputs, nodes)]))
        planner = Planner(inputs, nodes, None, start.home_node, as_if_free=as_if_free)
        placement = planner.with_forecast(planner.place(), _limit_of(config))
    try:
        check_torch(placement.cards)
    except InputError as error:
        _log.warning(str(error))
    return DryRun(**vars(placement.plan), recipe=inputs.recipe, text=summary(inputs, placement, notes))


def run_benchmark(config: RunConfig, nodes: Nodes, claim: Claim) -> tuple[int, dict[str, Any] | None]:
    """Returns the exit status, and the timings if this machine has rank 0 and they were completed."""
    with nodes.together():
        inputs = find_inputs(config, nodes, find_start(config, nodes, None))
        placement = Planner(inputs, nodes, claim).place()
    (_log if config.json else RUN_LOG).info(summary(inputs, placement))
    launcher = Launcher(nodes, config)
    if isinstance(outcome := launcher.launch(BenchmarkTask(inputs), placement), Failure):
        raise outcome.error(memory_advice(outcome, inputs))
    return outcome, launcher.result


def benchmark_tables(document: dict[str, Any]) -> str:
    """Returns the timings that `run_benchmark` has given, as they are printed without --json."""
    speed = document["sec_per_kimg"]
    host = document["host"]
    title = (
        f"{speed['median']:.2f} s/kimg{' (simulated)' if document['simulated'] else ''}: the median of "
        f"{counted(len(document['cycle_seconds']), 'cycle')}, from {speed['min']:.2f} to {speed['max']:.2f}\n\n"
        "Milliseconds in the mean step, and peak memory"
    )
    rows = [
        {
            "Rank": rank["rank"],
            "Card": rank["name"],
            "Numerics": rank["numerics"],
            "Reals": rank["batch"],
            "Fakes": " + ".join(str(count) for name, count in rank["fakes"].items() if name in rank["phase_ms"]),
            "Micro-batch": rank["micro_batch"],
            **{phase.name: f"{rank['phase_ms'].get(phase.name, 0):.1f}" for phase in PHASES},
            "Waiting": f"{rank['waiting_ms']:.1f}",
            "Peak MiB": rank["peak_mib"],
            "In warm-up": rank["warm_up_peak_mib"],
        }
        for rank in document["ranks"]
    ]
    threads = counted(host["threads_per_rank"], "thread")
    notes = [
        "Waiting is for other ranks and for images; a phase's time includes its waits.",
        f"Kernels {'on' if document['kernels'] else 'off'}; {threads} a rank on {host['cpu']}.",
        ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version) + ".",
    ]
    if link := document["link"]:
        notes.insert(1, f"Gradients travel at {link['gb_per_sec']:g} GB/s.")
    return text_table(title, rows, notes, words={"Card", "Numerics"})


def _limit_of(config: RunConfig) -> TimeLimit:
    return TimeLimit.from_now(limit_seconds(config.max_time)) if config.max_time else TimeLimit()


def _finished_note(start: Start, inputs: Inputs, nodes: Nodes) -> str:
    """Returns a sentence that says that the run has finished, or "" if there is work to do."""
    point = start.point
    if not point or not any(nodes.gather(has_finished(start, inputs.recipe, inputs.config))):
        return ""
    if standing := spent_patience(point, inputs.config):
        also = " with a higher --kimg" if point.step >= inputs.recipe.steps else ""
        return (
            f"{point.folder} has finished. {standing.summary} A higher --patience, or --patience 0,{also} "
            f"would continue it. {describe_best(standing, point.folder)}"
        )
    return f"{point.folder} has finished. A higher --kimg would continue it."


def _first_attempt(inputs: Inputs, start: Start) -> Attempt:
    if not start.point:
        return Attempt()
    lead = "Continued." if start.continues else f"Branched from {start.point.folder}."
    return Attempt(checkpoint=start.point.checkpoint, reason=" ".join([lead, *inputs.changes]))


def _waiting_until(end: float, inputs: Inputs) -> Inputs:
    """Returns the inputs with a --wait for cards that ends with --max-time at the latest."""
    wait = min(request_of(inputs.config).wait, max(end - time.monotonic(), 0))
    return dataclasses.replace(inputs, config=dataclasses.replace(inputs.config, wait=wait))
