"""The command-line flags for choosing cards, shared by every command that plans."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpu_planner.request import MAX_BATCH, Request, parse_gpus, parse_master, parse_split

_Command = TypeVar("_Command", bound=Callable[..., Any])

BATCH_RANGE = click.IntRange(1, MAX_BATCH)

rig_option = click.option(
    "--rig",
    metavar="SPEC",
    help="Stand-in cards: p40,7xp100 or 2x24gb,16gb, a JSON file, or `nvidia-smi -q -x` output.",
)

_OPTIONS = (
    click.option(
        "--gpus",
        default="auto",
        metavar="CARDS",
        help="auto (every free card; the default), all, a count (3), card numbers (4,5 or 2,) or UUIDs (GPU-3f2a).",
    ),
    click.option(
        "--master-gpu",
        default="auto",
        metavar="CARD",
        help="Rank 0: auto (most memory; the default), a number or a UUID.",
    ),
    click.option(
        "--balance",
        type=click.Choice(["vram", "even"]),
        default="vram",
        help="Share the batch in proportion to memory (the default), or equally.",
    ),
    click.option("--batch-split", metavar="N,N,...", help="Shares by hand, in rank order. Implies --batch."),
    click.option(
        "--batch-gpu", type=BATCH_RANGE, metavar="N", help="Work in turns of at most N samples, to save memory."
    ),
    rig_option,
)


def planner_options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_request(flags: dict[str, Any]) -> Request:
    """Remove the flags that make a request from `flags`. That is all of `planner_options` but `--rig`."""
    split = flags.pop("batch_split")
    return Request(
        gpus=parse_gpus(flags.pop("gpus")),
        master=parse_master(flags.pop("master_gpu")),
        balance=flags.pop("balance"),
        split=None if split is None else parse_split(split),
        max_micro_batch=flags.pop("batch_gpu"),
    )
