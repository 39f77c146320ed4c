"""The command that joins two networks at a resolution, or interpolates them."""

import math
from typing import Any, NoReturn

import click

from dnnlib.commands import Command, heading, run_command
from dnnlib.errors import InputError
from dnnlib.settings import Real
from dnnlib.text import printable
from training.commands.convert import check_is_not_a_source, dest_option, destination
from training.commands.drawing import snapshot_file


@click.command(cls=Command)
@heading("Files")
@click.option(
    "--network",
    "networks",
    required=True,
    multiple=True,
    metavar="PATH|URL",
    help="Give two: a network, and one that was trained on from it.",
)
@dest_option
@heading("The blend")
@click.option(
    "--resolution",
    type=click.IntRange(4),
    metavar="N",
    help="The blocks from this size up come from the second network, and the mapping and the rest from the first.",
)
@click.option("--fade", type=Real(1, 100, min_open=True), metavar="X", help="Pass from one to the other over X blocks.")
@click.option("--mix", type=Real(-10, 10), metavar="X", help="How much of the second; 1 with --resolution, else 0.5.")
def _blend(networks: tuple[str, ...], dest: str, resolution: int | None, fade: float | None, mix: float | None) -> int:
    """Make one generator of two: the pose of one with the look of the other, or something between them.

    \b
      python blend.py --network ffhq.pkl --network cartoons.pkl --resolution 16 --dest toon.pkl
      python blend.py --network ffhq.pkl --network cartoons.pkl --mix 0.3 --dest between.pkl
    """
    if len(networks) != 2:
        raise InputError(f"Give --network twice, once for each of the two. It has been given {len(networks)}.")
    if fade and resolution is None:
        raise InputError("--fade needs --resolution.")
    path = destination(dest)
    sources = [snapshot_file("--network", name) for name in networks]
    check_is_not_a_source(path, sources)

    from training.inference.convert import save_as
    from training.inference.edit import blended
    from training.snapshots.reader import generator_of, load_file

    first, second = map(load_file, sources)
    G, other = generator_of(first, sources[0]), generator_of(second, sources[1])
    sides = G.synthesis.block_resolutions
    if resolution is not None and resolution not in sides:
        raise InputError(f"--resolution {resolution}: the network's blocks are {', '.join(map(str, sides))}.")
    most = mix if mix is not None else 0.5 if resolution is None else 1

    def share(side: int | None) -> float:
        if resolution is None:
            return most
        if side is None:
            return 0
        above = math.log2(side / resolution) + 0.5  # The joint lies below that block.
        return most * min(max(0.5 + above / (fade or 1), 0), 1)

    contents: dict[str, Any] = second | {"G_ema": blended(G, other, share)}  # The rest is for training on.
    contents["G"] = contents["G_ema"]
    if share(None) < 0.5:  # The classes are the mapping's.
        contents.pop("labels", None)
        contents |= {key: first[key] for key in ("labels", "training_set_kwargs") if key in first}
    save_as(path, contents)
    parts = ", ".join(
        f"{name} {share(side):.0%}" for name, side in [("mapping", None), *zip(sides, sides, strict=True)]
    )
    click.echo(f"From the second network: {parts}.\nWrote {printable(str(path))}")
    return 0


def main() -> NoReturn:
    run_command(_blend, "python blend.py")
