"""The command that mixes styles: each row's image takes some styles from each column's."""

from pathlib import Path
from typing import Any, NoReturn

import click

from dnnlib.commands import Command, heading, run_command
from dnnlib.errors import InputError
from dnnlib.text import counted, printable
from training.commands import drawing
from training.inference.latents import MAX_IMAGES
from training.inference.media import ImageGrid, save_png, saving
from training.inference.outputs import writing_in

_DEFAULT_STYLES = 7


@click.command(cls=Command, once=["--class", "--label"])
@drawing.file_options
@heading("The images")
@click.option(
    "--rows", type=drawing.number_list, metavar="LIST", required=True, help="The seeds that keep their other styles."
)
@click.option("--cols", type=drawing.number_list, metavar="LIST", required=True, help="The seeds that give --styles.")
@click.option(
    "--styles",
    type=drawing.number_list,
    metavar="LIST",
    help="The layers that follow the column; 0-6 by default, and the coarser half at 16 px or less.",
)
@drawing.truncation_option
@drawing.label_options
@drawing.noise_option
@drawing.card_options
def _mix(
    network: str,
    outdir: Path,
    rows: list[int],
    cols: list[int],
    styles: list[int] | None,
    trunc: float,
    classes: str | None,
    label: str | None,
    noise_mode: str,
    **card_flags: Any,
) -> int:
    """Draw each row's seed with some styles of each column's, as ROW-COL.png and grid.png, on the best free card.

    \b
      python style_mixing.py --network ffhq.pkl --rows 85,100,75 --cols 55,821,1789 --outdir out
      python style_mixing.py --network ffhq.pkl --rows 1-3 --cols 4-7 --styles 8-17 --outdir out
    """
    import numpy as np

    from training.inference.latents import Floats

    if len(rows) * len(cols) > MAX_IMAGES:
        raise InputError(f"--rows and --cols make more than {MAX_IMAGES:,} images.")
    places: dict[tuple[int, int], list[tuple[int, int]]] = {}  # in the grid, of each pair of seeds
    for y, row in enumerate(rows, 1):
        places.setdefault((row, row), []).append((y, 0))
        for x, column in enumerate(cols, 1):
            places.setdefault((row, column), []).append((y, x))
    for x, column in enumerate(cols, 1):
        places.setdefault((column, column), []).append((0, x))
    pairs = list(places)

    with drawing.open_generator(network, card_flags) as generator:
        num_ws = generator.G.num_ws
        vector = generator.labels.only(classes, label)
        if styles and max(styles) >= num_ws:
            raise InputError(f"--styles: there is no layer {max(styles)}. This network has 0-{num_ws - 1}.")
        from_column = np.isin(
            np.arange(num_ws), styles or range(_DEFAULT_STYLES if num_ws > _DEFAULT_STYLES else num_ws // 2)
        )[:, None]
        grid = ImageGrid(len(rows) + 1, len(cols) + 1, generator.size, generator.mode)

        def mixed(part: range) -> Floats:
            of_rows, of_columns = (generator.ws([pairs[n][which] for n in part], vector, trunc) for which in (0, 1))
            return np.where(from_column, of_columns, of_rows)

        with writing_in(outdir), saving() as save:
            for picture, pair in zip(generator.generate_images(len(pairs), mixed, noise_mode), pairs, strict=True):
                save(picture, outdir / "{}-{}.png".format(*pair))
                for place in places[pair]:
                    grid.put(picture, *place)
            save_png(grid.image, outdir / "grid.png")
    click.echo(f"Wrote {counted(len(pairs), 'image')} and grid.png in {printable(str(outdir))}")
    return 0


def main() -> NoReturn:
    run_command(_mix, "python style_mixing.py")
