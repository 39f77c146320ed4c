"""The command-line flags for choosing cards, shared by every command that plans."""

from typing import Any

import click

from dnnlib.commands import heading, stacked
from gpu_planner.request import (
    BALANCES,
    MAX_BATCH,
    Request,
    parse_gpus,
    parse_master,
    parse_seconds,
    parse_size,
    parse_split,
)

BATCH_RANGE = click.IntRange(1, MAX_BATCH)
_MAX_WINDOW_SECONDS = 3600

rig_option = click.option(
    "--rig",
    metavar="SPEC",
    help="Stand-in cards: p40,7xp100 or 2x24gb,16gb, a JSON file, or `nvidia-smi -q -x` output.",
)
window_option = click.option(
    "--load-window",
    metavar="SECONDS",
    callback=lambda _, __, text: None if text is None else parse_seconds("--load-window", text, _MAX_WINDOW_SECONDS),
    help="Watch load and memory for so long. By default, take the driver's history of the last 10 s.",
)

choosing_options = stacked(
    heading("Choosing cards"),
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
    click.option("--min-free", metavar="SIZE", help="The free memory that makes a card usable, such as 10GiB."),
    click.option(
        "--wait",
        is_flag=False,
        flag_value="inf",
        metavar="[SECONDS]",
        help="Wait for the cards instead of failing; for ever, or for so long.",
    ),
    click.option("--share-gpus", is_flag=True, help="Use cards that another run has claimed, too."),
    window_option,
    rig_option,
)
sharing_options = stacked(
    heading("Sharing the batch"),
    click.option(
        "--balance",
        type=click.Choice(BALANCES),
        default="vram",
        help="Share the batch by memory (the default), by speed, or equally.",
    ),
    click.option("--batch-split", metavar="N,N,...", help="Shares by hand, in rank order. Implies --batch."),
    click.option("--batch-gpu", type=BATCH_RANGE, metavar="N", help="Work in turns of at most N samples."),
)


def take_request(flags: dict[str, Any]) -> Request:
    """Remove the flags that make a request from `flags`. Those are all of the above but `--rig`."""
    split, min_free, wait = (flags.pop(name, None) for name in ("batch_split", "min_free", "wait"))
    return Request(
        gpus=parse_gpus(flags.pop("gpus", "auto")),
        master=parse_master(flags.pop("master_gpu", "auto")),
        balance=flags.pop("balance", "vram"),
        split=None if split is None else parse_split(split),
        max_micro_batch=flags.pop("batch_gpu", None),
        min_free_mib=None if min_free is None else parse_size(min_free),
        wait=0 if wait is None else parse_seconds("--wait", wait, float("inf")),
        share_gpus=flags.pop("share_gpus", False),
        load_window=flags.pop("load_window", None),
    )
