"""Carries out a command line of train.py: trains, or plans, times, reproduces or self-tests."""

import dataclasses
import signal
import sys
from typing import Any

import click

from dnnlib.errors import InputError
from dnnlib.text import printable, printable_lines
from gpu_planner.claims import Claim
from gpu_planner.documents import plan_json
from gpu_planner.flags import take_request
from gpu_planner.request import Request
from gpu_planner.torch_check import check_torch
from training.data.contents import read_contents
from training.jobs.continuation import Found, continued_job, find_run, has_finished
from training.jobs.job import Job
from training.jobs.preparation import prepare_job
from training.jobs.reproduction import reproduce
from training.jobs.run_metrics import with_default_metric, with_metrics
from training.launch.nodes import Nodes, torchrun_setting
from training.launch.recovery import Supervisor
from training.planning.planner import Planner
from training.records.run_folder import RunFolder, check_outdir
from training.selftest.command import run_self_test


def carry_out(flags: dict[str, Any], given: set[str]) -> int:
    """`given` names the flags that the user typed. Returns the exit status."""
    if torchrun_setting("LOCAL_RANK", 0):
        return 0  # each machine's first process starts all of its ranks
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the other nodes are told
    with Nodes() as nodes, Claim() as claim:
        with nodes.together():
            request = _take_request(flags, given)
            if flags["self_test"]:
                return run_self_test(flags, given, request, nodes, claim)
            _check_modes(flags, nodes)
            if flags["reproduce"] is not None:
                return reproduce(flags, given, request, nodes, claim)
        return _plan_and_run(flags, given, request, nodes, claim)


def _check_modes(flags: dict[str, Any], nodes: Nodes) -> None:
    trains = not (flags["dry_run"] or flags["benchmark"])
    if flags["as_json"] and trains:
        raise InputError("--json needs --dry-run or --benchmark. A run writes its plan as plan.json.")
    if flags["reproduce"] is not None and (not trains or flags["resume"] or nodes.count > 1):
        raise InputError("--reproduce runs on one machine, without --resume, --dry-run or --benchmark.")


def _plan_and_run(flags: dict[str, Any], given: set[str], request: Request, nodes: Nodes, claim: Claim) -> int:
    dry_run, benchmark, as_json = flags["dry_run"], flags["benchmark"], flags["as_json"]
    with RunFolder() as folder:
        with nodes.together():
            trains = not (dry_run or benchmark)
            found = find_run(flags["resume"], flags["outdir"], nodes, folder if trains else None)
            # On several machines --gpus counts each one's cards, so it must not shape the recipe.
            cards = request.stated_count if nodes.count == 1 else None
            draft = _draft(flags, given, found, cards, ("json" if as_json else "table") if benchmark else None)
            if draft.saved and nodes.gather(has_finished(draft))[found.keeper or 0]:
                click.echo(printable(f"{draft.saved.path.parent} has finished. A higher --kimg would continue it."))
                return 0
            if trains and not draft.contents:
                draft = dataclasses.replace(draft, contents=read_contents(draft.dataset))
            if (metrics := draft.asked_metrics) and not benchmark:
                unchecked = dataclasses.replace(draft, notes=(*draft.notes, "A dry run looks for no metric's weights."))
                draft = unchecked if dry_run else with_metrics(draft, metrics)
            on_card = flags["rig_device"] == "cuda"
            planner = Planner(draft, request, flags["rig"], on_card, nodes, None if dry_run else claim, found.keeper)
            job = planner.planned_job()
            if trains and metrics is None:
                job = with_default_metric(job, nodes)
        click.echo(plan_json(job.plan) if as_json and dry_run else job.summary, err=as_json and not dry_run)
        if not dry_run:
            return Supervisor(nodes, folder, flags["restarts"]).run(job, planner)
    try:
        check_torch(job.cards)
    except InputError as error:
        click.echo(f"Warning: {printable_lines(str(error))}", err=True)
    return 0


def _draft(flags: dict[str, Any], given: set[str], found: Found, cards: int | None, benchmark: str | None) -> Job:
    if found.saved:
        if benchmark:
            raise InputError("--benchmark cannot continue a run. Give --resume one of its snapshots.")
        return continued_job(found.saved, flags, given, found.notes)
    if not benchmark:
        check_outdir(flags["outdir"])
    return prepare_job(flags, cards, benchmark)


def _take_request(flags: dict[str, Any], given: set[str]) -> Request:
    request = take_request(flags)
    if request.split:
        flags["batch"] = request.settle_batch(flags["batch"])
        given.add("batch")
    if request.gpus == "auto" and (processes := torchrun_setting("LOCAL_WORLD_SIZE", 1)) > 1:
        return dataclasses.replace(request, at_most=processes)
    return request
