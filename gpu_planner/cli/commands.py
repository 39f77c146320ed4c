"""The commands of `python -m gpu_planner`: list, plan, run, queue, release, watch and doctor."""

from dataclasses import dataclass
from typing import NoReturn

import click

from dnnlib.commands import Group, heading, run_command
from dnnlib.settings import check_values, option, options, pass_settings, section
from dnnlib.text import printable
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import queue_of, with_holders
from gpu_planner.claims.elastic import release
from gpu_planner.claims.waiting import book
from gpu_planner.cli.tables import inventory_table, plan_table, queue_table, watch
from gpu_planner.plans.json_output import inventory_json, plan_json, queue_json
from gpu_planner.plans.request import (
    BATCH_RANGE,
    CHOOSING,
    SHARING,
    CardSettings,
    parse_card,
    parse_seconds,
    request_of,
)
from gpu_planner.plans.selection import card_named
from gpu_planner.plans.shares import share_out
from gpu_planner.plans.workload import Workload

_DEFAULT_BATCH = 32
_MIN_INTERVAL_SECONDS = 0.05
_MAX_INTERVAL_SECONDS = 86400

_setting = section("Options")
_rig_option = option(CardSettings, "rig")


def _interval(text: str) -> float:
    return max(parse_seconds("--interval", text, _MAX_INTERVAL_SECONDS), _MIN_INTERVAL_SECONDS)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The flags and arguments that these commands have besides those of CardSettings. Each takes only some."""

    batch: int | None = _setting(BATCH_RANGE, f"The batch to share; {_DEFAULT_BATCH} by default.", "not remembered")
    json: bool | None = _setting(bool, "Print JSON instead of a table.", "not remembered", form="switch")
    interval: float = _setting(
        _interval, "The time between readings; 1 by default.", "not remembered", metavar="SECONDS", value=1.0
    )
    count: int | None = _setting(click.IntRange(1), "Stop after so many readings.", "not remembered")
    card: str = _setting(str, "The card to release.", "not remembered", value="")
    command: tuple[str, ...] = _setting(str, "The command to run.", "not remembered", form="repeated", value=())

    def __post_init__(self) -> None:
        check_values(self)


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
@option(CardSettings, "load_window")
@_rig_option
@option(_Settings, "json")
@pass_settings(CardSettings, _Settings)
def _list(cards: CardSettings, settings: _Settings) -> int:
    """Show every card, with nvidia-smi's number and CUDA's.

    \b
      python -m gpu_planner list
      python -m gpu_planner list --load-window 5 --json
    """
    inventory = with_holders(discover(cards.rig, window=cards.load_window))
    click.echo(inventory_json(inventory) if settings.json else inventory_table(inventory))
    return 0


@_planner.command("plan")
@options(CardSettings, CHOOSING, SHARING)
@option(_Settings, "batch")
@heading("Output")
@option(_Settings, "json")
@pass_settings(CardSettings, _Settings)
def _plan(cards: CardSettings, settings: _Settings) -> int:
    """Choose the cards and their shares, and give the reasons. Claims nothing.

    \b
      python -m gpu_planner plan --batch 32 --master-gpu auto
      python -m gpu_planner plan --batch 32 --rig p40,2xp100 --balance speed --json
    """
    request = request_of(cards)
    workload = Workload()
    batch = request.settle_batch(settings.batch) or _DEFAULT_BATCH
    chosen = book(lambda: discover(cards.rig, window=request.load_window), request, workload, claim=None)
    plan = share_out(chosen, request, batch, workload)
    click.echo(plan_json(plan) if settings.json else plan_table(plan))
    return 0


@_planner.command("run", context_settings={"allow_interspersed_args": False})
@options(CardSettings, CHOOSING)
@click.argument("command", nargs=-1, required=True)
@pass_settings(CardSettings, _Settings)
def _run(cards: CardSettings, settings: _Settings) -> int:
    """Claim cards, and run COMMAND with only those visible, the master first.

    \b
      python -m gpu_planner run --gpus 2 --min-free 10GiB --wait -- python my_script.py
    """
    # This is imported here, so that the other commands start sooner.
    from gpu_planner.cli.running import run_on_cards

    return run_on_cards(settings.command, request_of(cards), cards.rig)


@_planner.command("queue")
@_rig_option
@option(_Settings, "json")
@pass_settings(CardSettings, _Settings)
def _queue(cards: CardSettings, settings: _Settings) -> int:
    """Show the jobs that wait for cards, in their order, with what each wants and since when.

    \b
      python -m gpu_planner queue
      python -m gpu_planner queue --json
    """
    inventory = discover(cards.rig, window=0)
    click.echo((queue_json if settings.json else queue_table)(inventory, queue_of(inventory)))
    return 0


@_planner.command("release")
@click.argument("card")
@_rig_option
@pass_settings(CardSettings, _Settings)
def _release(cards: CardSettings, settings: _Settings) -> int:
    """Have the training run that holds CARD give it up, and carry on with its other cards.

    CARD is a number or a UUID. The command returns once the card is free. For an hour, or until some job has claimed
    it, no run grows onto it.

    \b
      python -m gpu_planner release 3
    """
    inventory = discover(cards.rig, window=0)
    found = card_named(inventory, parse_card(settings.card), f"release {settings.card}")
    was_held = release(inventory, found)
    click.echo(printable(f"Released {found}." if was_held else f"No run holds {found}."))
    return 0


@_planner.command("watch")
@option(_Settings, "interval")
@option(_Settings, "count")
@_rig_option
@pass_settings(CardSettings, _Settings)
def _watch(cards: CardSettings, settings: _Settings) -> int:
    """Show each card's memory, load and temperature, the run and rank on it, and the queue, until Ctrl-C.

    \b
      python -m gpu_planner watch
      python -m gpu_planner watch --interval 60 --count 10
    """
    watch(cards.rig, settings.interval, settings.count)
    return 0


@_planner.command("doctor")
def _doctor() -> int:
    """Check the driver, torch, the numbering, shared memory and stray contexts. The status is 1 on any problem.

    \b
      python -m gpu_planner doctor
    """
    from gpu_planner.cli.doctor import print_findings

    return print_findings()


def main() -> NoReturn:
    run_command(_planner, "python -m gpu_planner")
