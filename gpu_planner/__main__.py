"""python -m gpu_planner list | plan"""

from typing import Any

import click

from dnnlib.commands import run_command
from gpu_planner.discovery import discover
from gpu_planner.documents import inventory_json, plan_json
from gpu_planner.flags import BATCH_RANGE, planner_options, rig_option, take_request
from gpu_planner.plan import make_plan
from gpu_planner.tables import inventory_table, plan_table

_DEFAULT_BATCH = 32
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


@click.group(invoke_without_command=True)
@click.pass_context
def _main(context: click.Context) -> None:
    """See the NVIDIA cards of this machine, and how a batch would be shared among them."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@_main.command("list")
@rig_option
@_json_option
def _list(rig: str | None, as_json: bool) -> None:
    """Show every card, with nvidia-smi's number and CUDA's."""
    click.echo((inventory_json if as_json else inventory_table)(discover(rig)))


@_main.command("plan")
@click.option("--batch", type=BATCH_RANGE, metavar="N", help=f"The batch to share.  [default: {_DEFAULT_BATCH}]")
@planner_options
@_json_option
def _plan(batch: int | None, rig: str | None, as_json: bool, **flags: Any) -> None:
    """Choose the cards and their shares, and give the reasons."""
    request = take_request(flags)
    batch = request.settle_batch(batch) or _DEFAULT_BATCH
    click.echo((plan_json if as_json else plan_table)(make_plan(discover(rig), request, batch)))


if __name__ == "__main__":
    run_command(_main, "python -m gpu_planner")
