"""The flags of `python -m training.runs`, which starts, lists and compares many runs.

Each command imports its work only when it runs, so that --help does not wait for NumPy.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Group, heading, path_flag, run_command
from dnnlib.settings import Real
from dnnlib.text import printable

_DEFAULT_OUTDIR = "training-runs"


@click.group(cls=Group, invoke_without_command=True)
@click.pass_context
def _runs(context: click.Context) -> None:
    """Start many training runs, and compare them. All commands but sweep only read runs, so those may be going on.

    \b
      python -m training.runs sweep --outdir study --vary gamma=1,5 --seeds 0-2 -- --data faces.zip --kimg 500
      python -m training.runs table study --format latex
      python -m training.runs list training-runs
      python -m training.runs compare training-runs/gamma1 training-runs/gamma10
    """
    if not context.invoked_subcommand:
        click.echo(context.get_help())


# A flag that the sweep does not know goes to train.py's, so that a forgotten -- does no harm.
@_runs.command("sweep", once=["--outdir", "--seeds"], context_settings={"ignore_unknown_options": True})
@click.argument("flags", metavar="[-- TRAIN FLAGS]", nargs=-1)
@heading("The runs")
@click.option("--outdir", metavar="DIR", help="Where the runs' folders are made; training-runs by default.")
@click.option(
    "--vary",
    multiple=True,
    metavar="SETTING=A,B,...",
    help="A flag of train.py and its values. Repeat it for a grid. Put a value that has commas in double quotes.",
)
@click.option("--seeds", metavar="LIST", help="A run for each, such as 0-2 or 1,5. By default, one run.")
@heading("Running them")
@click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    metavar="N",
    help="The most runs at once. By default as many as the cards can hold, and one on the CPU.",
)
@click.option("--dry-run", "-n", is_flag=True, help="Check the runs, list them with the plan of one, and stop.")
def _sweep(
    flags: Sequence[str], outdir: str | None, vary: Sequence[str], seeds: str | None, jobs: int | None, dry_run: bool
) -> int:
    """Train a named run for each combination of values and each seed, side by side on the free cards.

    The flags after -- are those of train.py, and each run gets one card unless they say otherwise. Ctrl-C saves and
    stops the runs, and the same command continues them, also with more values or seeds or a higher --kimg.

    \b
      python -m training.runs sweep --outdir study --vary gamma=1,5 --seeds 0-2 -- --data faces.zip --kimg 500
      python -m training.runs sweep --outdir study --vary mirror=0,1 --vary 'augpipe=bgc,"blit,color"' --dry-run
    """
    from training.runs.sweep.command import run_sweep

    return run_sweep(outdir, vary, seeds, flags, jobs, dry_run)


@_runs.command("table")
@click.argument("folders", metavar="[RUN]...", nargs=-1, type=path_flag)
@heading("The figures")
@click.option(
    "--kimg",
    type=Real(0, min_open=True),
    metavar="X",
    help="Compare the runs there, and ignore later scores. By default, the largest kimg at which all have a score.",
)
@click.option(
    "--by",
    multiple=True,
    metavar="SETTING,...",
    help="Keep runs apart by these too, such as gpus (their cards), desc or deterministic.",
)
@heading("Output")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "md", "csv", "latex", "json"]),
    default="text",
    help="text by default. Warnings go to stderr.",
)
def _table(folders: Sequence[Path], kimg: float | None, by: Sequence[str], format_name: str) -> None:
    """Print means and deviations, with a row for the runs that differ only in the seed. A folder gives all its runs.

    \b
      python -m training.runs table study
      python -m training.runs table study baseline --kimg 500 --format latex > table.tex
    """
    from training.runs import listing

    click.echo(listing.table(folders or [Path(_DEFAULT_OUTDIR)], format_name, kimg, by))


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
@click.option("--each", is_flag=True, help="Give every run its own line, even if it differs only in the seed.")
def _compare(folders: Sequence[Path], out: Path, each: bool) -> None:
    """Write one page with the runs' curves overlaid and their samples side by side. A folder of runs gives them all.

    Runs that differ only in the seed are drawn as their mean, in a band from the lowest to the highest.

    \b
      python -m training.runs compare training-runs/gamma1 training-runs/gamma10
      python -m training.runs compare training-runs --out sweep.html
    """
    from training.runs import listing

    listing.compare(folders, out, each)
    click.echo(f"Wrote {printable(str(out))}")


def main() -> NoReturn:
    run_command(_runs, "python -m training.runs")


if __name__ == "__main__":
    main()
