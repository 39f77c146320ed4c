"""The command that draws a grid of loops, with the flags and the result of NVlabs/stylegan3's."""

from pathlib import Path
from typing import Any, NoReturn

import click

from dnnlib.commands import Command, heading, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.settings import Real
from training.commands import drawing
from training.inference.latents import MAX_IMAGES


@click.command(cls=Command, once=["--class", "--label"])
@heading("Files")
@drawing.network_option
@click.option("--output", type=path_flag, required=True, metavar="FILE", help="An .mp4, or a .gif.")
@heading("The video")
@click.option("--seeds", type=drawing.number_list, required=True, metavar="LIST", help="Such as 1,2,3 or 0-31.")
@click.option("--grid", type=drawing.grid_size, default="1x1", metavar="WxH", help="The cells; 1x1 by default.")
@click.option(
    "--num-keyframes",
    type=click.IntRange(1, 10**6),
    metavar="N",
    help="For each cell. By default, its share of the seeds.",
)
@click.option("--w-frames", type=click.IntRange(1, 10_000), default=120, metavar="N", help="Between keyframes; 120.")
@click.option("--shuffle-seed", type=click.IntRange(0, drawing.MAX_SEED), metavar="N", help="Shuffle the seeds.")
@click.option("--fps", type=Real(0.1, 240), metavar="X", help="Frames a second; 60 by default, and 50 in a GIF.")
@drawing.truncation_option
@drawing.label_options
@drawing.card_options
def _gen_video(
    network: str,
    output: Path,
    seeds: list[int],
    grid: tuple[int, int],
    num_keyframes: int | None,
    w_frames: int,
    shuffle_seed: int | None,
    fps: float | None,
    trunc: float,
    classes: str | None,
    label: str | None,
    **card_flags: Any,
) -> int:
    """Draw a video in which each cell loops through its seeds, for the command lines of NVlabs/stylegan3.

    \b
      python gen_video.py --output=lerp.mp4 --trunc=1 --seeds=0-31 --grid=4x2 --network=ffhq.pkl
    """
    import numpy as np

    if output.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--output {output}: expected a file name that ends in .mp4 or .gif.")
    cells = grid[0] * grid[1]
    if num_keyframes is None and len(seeds) % cells:
        raise InputError(f"--grid has {cells} cells, so give a multiple of so many seeds, or --num-keyframes.")
    if (count := cells * num_keyframes if num_keyframes else len(seeds)) * w_frames > MAX_IMAGES:
        raise InputError(f"A video may have {MAX_IMAGES:,} frames in all its cells.")
    dealt = np.resize(np.array(seeds, np.int64), count)
    if shuffle_seed is not None:
        np.random.RandomState(shuffle_seed).shuffle(dealt)

    with drawing.open_generator(network, card_flags) as generator:
        from training.inference.film import Film, Scene
        from training.inference.labels import Label

        scene = Scene(generator, dealt.tolist(), [Label(generator.labels.only(classes, label), "")], psi=(trunc, trunc))
        film = Film(output, fps or (50 if output.suffix.lower() == ".gif" else 60), w_frames, grid, "cubic")
        film.check_size(scene)
        film.write(scene, "const")
    return 0


def main() -> NoReturn:
    run_command(_gen_video, "python gen_video.py")
