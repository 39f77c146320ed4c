"""The command that mixes styles: each row's image takes some styles from each column's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.errors import InputError
from dnnlib.settings import options, pass_settings
from gpu_planner.plans.request import CardSettings
from training.commands import flags
from training.inference.outputs import MAX_IMAGES

_IMAGES = "The images"
_images = flags.section(_IMAGES)


@dataclass(frozen=True, kw_only=True)
class MixSettings(flags.Settings):
    network: str = flags.network_flag(flags.files)
    outdir: Path = flags.outdir_flag(flags.files)

    rows: Sequence[int] = _images(
        flags.number_list, "The seeds that keep their other styles.", metavar="LIST", required=True
    )
    cols: Sequence[int] = _images(flags.number_list, "The seeds that give --styles.", metavar="LIST", required=True)
    styles: Sequence[int] = _images(
        flags.number_list,
        "The layers that follow the column; 0-6 by default, and the coarser half at 16 px or less.",
        metavar="LIST",
        value=(),
    )
    trunc: float = flags.truncation_flag(_images)
    classes: str | None = flags.class_flag(_images)
    label: str | None = flags.label_flag(_images)
    noise_mode: str = flags.noise_flag(_images)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.rows) * len(self.cols) > MAX_IMAGES:
            raise InputError(f"--rows and --cols make more than {MAX_IMAGES:,} images.")


@click.command(cls=Command, once=flags.LABEL_FLAGS)
@options(MixSettings, flags.FILES, _IMAGES)
@flags.one_card_options
@pass_settings(MixSettings, CardSettings)
def _mix(settings: MixSettings, cards: CardSettings) -> int:
    """Draw each row's seed with some styles of each column's, as ROW-COL.png and grid.png, on the best free card.

    \b
      python style_mixing.py --network ffhq.pkl --rows 85,100,75 --cols 55,821,1789 --outdir out
      python style_mixing.py --network ffhq.pkl --rows 1-3 --cols 4-7 --styles 8-17 --outdir out
    """
    from training.inference.device import open_generator
    from training.inference.stills import StyleMix

    with open_generator(settings.network, cards) as generator:
        label = generator.labels.only(settings.classes, settings.label)
        mix = StyleMix(settings.rows, settings.cols, settings.styles, label, settings.trunc)
        mix.write(generator, settings.outdir, settings.noise_mode)
    return 0


def main() -> NoReturn:
    run_command(_mix, "python style_mixing.py")
