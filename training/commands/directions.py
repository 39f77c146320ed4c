"""The command that finds directions for editing, and draws a sheet of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.settings import Real, options, pass_settings
from gpu_planner.plans.request import CardSettings
from training.commands import flags

_DIRECTIONS = "The directions"
_SHEET = "The sheet"
_of_directions = flags.section(_DIRECTIONS)
_sheet = flags.section(_SHEET)


@dataclass(frozen=True, kw_only=True)
class DirectionsSettings(flags.Settings):
    network: str = flags.network_flag(flags.files)
    outdir: Path = flags.outdir_flag(flags.files)

    method: str = _of_directions(
        click.Choice(["ganspace", "sefa"], case_sensitive=False),
        "The principal components of w (the default), or what the layers' weights amplify most.",
        value="ganspace",
    )
    count: int | None = _of_directions(click.IntRange(1, 512), "How many; 8 by default.")
    layers: Sequence[int] = _of_directions(
        flags.number_list, "Only these: low ones for shape, high ones for colour.", metavar="LIST", value=()
    )

    seeds: Sequence[int] = _sheet(flags.number_list, "The images to move; 0 by default.", metavar="LIST", value=(0,))
    amount: float = _sheet(Real(0, 100, min_open=True), "Standard deviations each way; 3 by default.", value=3.0)
    trunc: float = flags.truncation_flag(_sheet)
    classes: str | None = flags.class_flag(_sheet)
    label: str | None = flags.label_flag(_sheet)


@click.command(cls=Command, once=flags.LABEL_FLAGS)
@options(DirectionsSettings, flags.FILES, _DIRECTIONS, _SHEET)
@flags.one_card_options
@pass_settings(DirectionsSettings, CardSettings)
def _directions(settings: DirectionsSettings, cards: CardSettings) -> int:
    """Find directions in which to edit images. Writes directions.npz, and directions.png with a row for each.

    \b
      python directions.py --network ffhq.pkl --outdir out
      python directions.py --network ffhq.pkl --method sefa --layers 0-3 --seeds 1,2 --outdir out
    """
    from training.inference.device import open_generator

    with open_generator(settings.network, cards) as generator:
        from training.inference.edit import find_directions, write_directions

        label = generator.labels.only(settings.classes, settings.label)
        directions = find_directions(generator, label, settings.method, settings.layers, settings.count)
        write_directions(generator, directions, settings.seeds, label, settings.trunc, settings.amount, settings.outdir)
    return 0


def main() -> NoReturn:
    run_command(_directions, "python directions.py")
