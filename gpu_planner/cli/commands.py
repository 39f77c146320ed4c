"""The commands of `python -m gpu_planner`: list, plan, run, release, watch and doctor."""

import logging
from typing import Any, NoReturn

import click

from dnnlib.commands import Group, heading, run_command
from dnnlib.text import first_few, printable
from gpu_planner.api import booked
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import with_holders
from gpu_planner.claims.elastic import release
from gpu_planner.claims.waiting import book
from gpu_planner.cli.tables import inventory_table, plan_table
from gpu_planner.plans.json_output import inventory_json, plan_json
from gpu_planner.plans.request import (
    BATCH_RANGE,
    choosing_options,
    parse_card,
    parse_seconds,
    rig_option,
    sharing_options,
    take_request,
    window_option,
)
from gpu_planner.plans.selection import card_named
from gpu_planner.plans.shares import share_out
from gpu_planner.plans.workload import Workload

_DEFAULT_BATCH = 32
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")

_log = logging.getLogger("gpu_planner")


@click.group(cls=Group, invoke_without_command=True)
@click.pass_context
def _planner(context: click.Context) -> None:
    """See, choose and claim the NVIDIA cards of this machine.

    \b
      python -m gpu_planner list
      python -m gpu_planner plan --batch 32 --rig p40,7xp100
      python -m gpu_planner run --gpus 2 --min-free 10GiB --wait -- python my_script.py
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@_planner.command("list")
@window_option
@rig_option
@_json_option
def _list(load_window: float | None, rig: str | None, as_json: bool) -> None:
    """Show every card, with nvidia-smi's number and CUDA's.

    \b
      python -m gpu_planner list
      python -m gpu_planner list --load-window 5 --json
    """
    click.echo((inventory_json if as_json else inventory_table)(with_holders(discover(rig, window=load_window))))


@_planner.command("plan")
@choosing_options
@sharing_options
@click.option("--batch", type=BATCH_RANGE, metavar="N", help=f"The batch to share; {_DEFAULT_BATCH} by default.")
@heading("Output")
@_json_option
def _plan(batch: int | None, rig: str | None, as_json: bool, **flags: Any) -> None:
    """Choose the cards and their shares, and give the reasons. Claims nothing.

    \b
      python -m gpu_planner plan --batch 32 --master-gpu auto
      python -m gpu_planner plan --batch 32 --rig p40,2xp100 --balance speed --json
    """
    request = take_request(flags)
    workload = Workload()
    batch = request.settle_batch(batch) or _DEFAULT_BATCH
    chosen = book(lambda: discover(rig, window=request.load_window), request, workload, claim=None)
    click.echo((plan_json if as_json else plan_table)(share_out(chosen, request, batch, workload)))


@_planner.command("run", context_settings={"allow_interspersed_args": False})
@choosing_options
@click.argument("command", nargs=-1, required=True)
def _run(rig: str | None, command: tuple[str, ...], **flags: Any) -> int:
    """Claim cards, and run COMMAND with only those visible, the master first.

    \b
      python -m gpu_planner run --gpus 2 --min-free 10GiB --wait -- python my_script.py
    """
    from gpu_planner.cli.running import supervise  # here, so that the other commands start at once

    with booked(take_request(flags), rig, command) as booking:
        using = [f"Using {first_few(list(map(str, booking.cards)), 16)}{' (simulated)' if rig else ''}."]
        _log.info("\n".join(map(printable, [*(using if booking.cards else []), *booking.notes])))
        return supervise(command, booking.environment)


@_planner.command("release")
@click.argument("card")
@rig_option
def _release(card: str, rig: str | None) -> None:
    """Have the training run that holds CARD give it up, and carry on with its other cards.

    CARD is a number or a UUID. The command returns once the card is free. For an hour, or until some job has claimed
    it, no run grows onto it.

    \b
      python -m gpu_planner release 3
    """
    inventory = discover(rig, window=0)
    found = card_named(inventory, parse_card(card), f"release {card}")
    was_held = release(inventory, found)
    click.echo(printable(f"Released {found}." if was_held else f"No run holds {found}."))


@_planner.command("watch")
@click.option("--interval", default="1", metavar="SECONDS", help="The time between readings; 1 by default.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after so many readings.")
@rig_option
def _watch(interval: str, count: int | None, rig: str | None) -> None:
    """Show each card's memory, load and temperature, and the run and rank on it, until Ctrl-C.

    \b
      python -m gpu_planner watch
      python -m gpu_planner watch --interval 60 --count 10
    """
    from gpu_planner.cli.tables import watch

    watch(rig, max(parse_seconds("--interval", interval, 86400), 0.05), count)


@_planner.command("doctor")
def _doctor() -> int:
    """Check the driver, torch, the numbering, shared memory and stray contexts. The status is 1 on any problem.

    \b
      python -m gpu_planner doctor
    """
    from gpu_planner.cli.doctor import examine

    status = 0
    for finding in examine():
        click.echo(finding)
        status |= finding.cure is not None
    return status


def main() -> NoReturn:
    run_command(_planner, "python -m gpu_planner")
