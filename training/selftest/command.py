"""`train.py --self-test`, from its flags to its report."""

import logging
import time
import traceback
from pathlib import Path
from typing import Any

import click

from dnnlib.errors import InputError, NoCardError, ReportedError
from dnnlib.files import user_path, write_text
from dnnlib.processes import private_folder
from dnnlib.settings import flag_of
from dnnlib.text import counted
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import Claim
from training.config.run_config import RunConfig, given
from training.launch.nodes import Nodes
from training.launch.task import Placement
from training.planning.planner import Planner
from training.rundir.outdir import check_outdir
from training.runs.preparation import find_inputs
from training.selftest.privacy import Scrubber
from training.selftest.report import Check, Finding, Findings, Verdict, failed, has_passed, make_report
from training.selftest.runner import CheckRunner

_REFUSED_SETTINGS = (
    *("dry_run", "benchmark", "json", "resume", "reproduce", "deterministic", "restarts", "state_minutes"),
    *("kimg", "tick", "snap", "keep", "desc", "metrics", "num_images", "weights", "in_process", "graphs"),
    *("name", "max_time", "branch", "accept_data_change", "keep_checkpoints", "img_snap", "wandb", "resume_kimg"),
    *("extend", "invariant"),
)
_DEFAULTS_ON_CARDS: dict[str, Any] = {"resolution": 256, "batch": 32}
_DEFAULTS_ON_CPU: dict[str, Any] = {"resolution": 32, "batch": 32, "cbase": 128, "cmax": 8}

_log = logging.getLogger(__name__)


def run_self_test(config: RunConfig, nodes: Nodes, claim: Claim) -> int:
    """Runs the self-test, and returns the exit status. Once cards are found, there is a report however it ends."""
    if refused := [flag_of(name) for name in _REFUSED_SETTINGS if name in given(config)]:
        raise InputError(f"--self-test has no use for {', '.join(refused)}.")
    if nodes.count > 1:
        raise InputError("--self-test checks one machine. Run it on each, without torchrun.")
    check_outdir(outdir := user_path(config.outdir))
    inputs = find_inputs(_with_defaults(config), nodes)

    findings: Findings = {}
    placement = _place(Planner(inputs, nodes, claim), findings)
    with private_folder("sg2-self-test-") as stacks:
        runner = CheckRunner(inputs, nodes, findings, stacks)
        try:
            if placement:
                runner.run(placement)
        except Exception as error:
            findings.setdefault(Check.ENDING, []).append(failed("the launcher", _describe(error)))
        finally:
            cards = [*placement.cards, *placement.plan.cards, *dict(placement.plan.skipped)] if placement else []
            scrubber = Scrubber.here(config.data, outdir, cards)
            _publish(make_report(inputs, placement, runner.versions, findings, scrubber), outdir)
    return 0 if has_passed(findings) else 1


def _with_defaults(config: RunConfig) -> RunConfig:
    if given(config).keys() & {"data", "resolution", "cfg"}:
        return config
    on_cards = config.rig_device == "cuda" if config.rig is not None else discover(window=0).visible
    on_cards = on_cards and config.gpus != "cpu"
    return RunConfig(**(_DEFAULTS_ON_CARDS if on_cards else _DEFAULTS_ON_CPU) | given(config))


def _place(planner: Planner, findings: Findings) -> Placement | None:
    """Plans as training would. If a trial crashes it plans without trials, and if that fails too it returns None.

    A trial is the first code to use the cards. When it crashes, the checks should still run, since they can say why.
    """
    found = findings[Check.PLANNING] = []
    for subject, place in (("as for training", planner.place), ("without trials", planner.place_without_trials)):
        try:
            placement = place()
        except (InputError, NoCardError):
            raise
        except Exception as error:
            found.append(failed(subject, _describe(error)))
        else:
            if placement.kernel_fault:
                found.append(failed("the trial with kernels", placement.kernel_fault))
            found.append(Finding(Verdict.PASSED, subject, counted(len(placement.plan.ranks), "rank")))
            return placement
    return None


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, ReportedError) else "".join(traceback.format_exception(error)).rstrip()


def _publish(report: str, outdir: Path) -> None:
    """Writes the report's file first, as a pipe may have closed, and then prints it, even if the disk is full."""
    path = outdir / time.strftime("self-test-%Y%m%d-%H%M%S.md")
    try:
        outdir.mkdir(parents=True, exist_ok=True)
        write_text(path, report)
    except OSError as error:
        raise ReportedError(f"Cannot write {path}: {error.strerror}. The report is above.") from None
    finally:
        click.echo(report)
    _log.info(f"\nThis report is in {path}.")
