"""The flags of `python -m training.runs`, which lists and compares runs.

Each command imports listing.py only when it runs, so that --help does not wait for NumPy.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Group, heading, path_flag, run_command
from dnnlib.text import printable

_DEFAULT_OUTDIR = "training-runs"


@click.group(cls=Group, invoke_without_command=True)
@click.pass_context
def _runs(context: click.Context) -> None:
    """List and compare training runs. This only reads them, so they may be going on.

    \b
      python -m training.runs list training-runs
      python -m training.runs compare training-runs/gamma1 training-runs/gamma10
    """
    if not context.invoked_subcommand:
        click.echo(context.get_help())


@_runs.command("list")
@click.argument("outdir", type=path_flag, default=_DEFAULT_OUTDIR)
@heading("Output")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every setting.")
def _list(outdir: Path, as_json: bool) -> None:
    """Show each run of OUTDIR: its state, kimg, speed and best score, and the settings in which the runs differ.

    \b
      python -m training.runs list
      python -m training.runs list ~/runs --json
    """
    from training.runs import listing

    click.echo(listing.as_json(outdir) if as_json else listing.as_table(outdir))


@_runs.command("compare")
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=path_flag)
@heading("Output")
@click.option("--out", type=path_flag, default="comparison.html", metavar="FILE", help="comparison.html by default.")
def _compare(folders: Sequence[Path], out: Path) -> None:
    """Write one page with the runs' curves overlaid and their samples side by side. A folder of runs gives them all.

    \b
      python -m training.runs compare training-runs/gamma1 training-runs/gamma10
      python -m training.runs compare training-runs --out sweep.html
    """
    from training.runs import listing

    listing.compare(folders, out)
    click.echo(f"Wrote {printable(str(out))}")


def main() -> NoReturn:
    run_command(_runs, "python -m training.runs")


if __name__ == "__main__":
    main()
