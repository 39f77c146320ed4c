"""The command that finds directions for editing, and draws a sheet of them."""

from pathlib import Path
from typing import Any, NoReturn

import click

from dnnlib.commands import Command, heading, run_command
from dnnlib.errors import InputError
from dnnlib.settings import Real
from dnnlib.spelling import as_typed
from dnnlib.text import counted, printable
from training.commands import drawing
from training.inference.media import ImageGrid, save_png
from training.inference.outputs import writing_in

_SAMPLES = 10_000
_STEPS = 7  # in a row of the sheet


@click.command(cls=Command, once=["--class", "--label"])
@drawing.file_options
@heading("The directions")
@click.option(
    "--method",
    type=click.Choice(["ganspace", "sefa"], case_sensitive=False),
    default="ganspace",
    help="The principal components of w (the default), or what the layers' weights amplify most.",
)
@click.option("--count", type=click.IntRange(1, 512), metavar="N", help="How many; 8 by default.")
@click.option(
    "--layers", type=drawing.number_list, metavar="LIST", help="Only these: low ones for shape, high ones for colour."
)
@heading("The sheet")
@click.option(
    "--seeds", type=drawing.number_list, default="0", metavar="LIST", help="The images to move; 0 by default."
)
@click.option(
    "--amount",
    type=Real(0, 100, min_open=True),
    default=3,
    metavar="X",
    help="Standard deviations each way; 3 by default.",
)
@drawing.truncation_option
@drawing.label_options
@drawing.card_options
def _directions(
    network: str,
    outdir: Path,
    method: str,
    count: int | None,
    layers: list[int] | None,
    seeds: list[int],
    amount: float,
    trunc: float,
    classes: str | None,
    label: str | None,
    **card_flags: Any,
) -> int:
    """Find directions in which to edit images. Writes directions.npz, and directions.png with a row for each.

    \b
      python directions.py --network ffhq.pkl --outdir out
      python directions.py --network ffhq.pkl --method sefa --layers 0-3 --seeds 1,2 --outdir out
    """
    with drawing.open_generator(network, card_flags) as generator:
        import numpy as np
        import torch

        from training.inference.edit import find_directions
        from training.inference.latents import Floats, write_ws

        G = generator.G
        if layers and max(layers) >= G.num_ws:
            raise InputError(f"--layers: there is no layer {max(layers)}. This network has 0-{G.num_ws - 1}.")
        if count and count > G.w_dim:
            raise InputError(f"--count {count}: this network's w has room for only {G.w_dim} directions.")
        count = count or min(8, G.w_dim)
        vector = generator.labels.only(classes, label)
        sheet = ImageGrid(count, _STEPS * len(seeds), generator.size, generator.mode)
        z = np.random.RandomState(0).randn(_SAMPLES, G.z_dim).astype(np.float32)
        w = np.concatenate([generator.mapped(part, vector)[:, 0].copy() for part in np.array_split(z, 20)])
        directions = find_directions(
            G, torch.from_numpy(w), method, sorted(set(layers or range(G.num_ws))), count
        ).numpy()
        starts = generator.ws(seeds, vector, trunc)
        steps = np.linspace(-amount, amount, _STEPS, dtype=np.float32)

        def ws_of(part: range) -> Floats:
            rows, images, places = np.unravel_index(np.array(part), (count, len(seeds), _STEPS))
            return starts[images] + steps[places, None, None] * directions[rows]

        with writing_in(outdir):
            write_ws(outdir / "directions.npz", directions, "directions")
            for place, picture in enumerate(generator.generate_images(count * len(seeds) * _STEPS, ws_of)):
                sheet.put(picture, *divmod(place, len(seeds) * _STEPS))
            save_png(sheet.image, outdir / "directions.png")
    click.echo(
        f"Wrote {counted(count, 'direction')}, as directions.npz and directions.png, in {printable(str(outdir))}"
    )
    file = printable(str(outdir / "directions.npz"))
    click.echo(f"To move along the top row's, give {as_typed('generate.py')}: --direction {file}:0 --amount -2:2")
    return 0


def main() -> NoReturn:
    run_command(_directions, "python directions.py")
