"""generate.py under the name, and with the further flags, that NVlabs/stylegan3 gives it."""

import logging
from dataclasses import dataclass
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.settings import options, pass_settings
from gpu_planner.plans.request import CardSettings
from training.commands import flags
from training.commands.generate import SECTIONS, GenerateSettings, generate

_STYLEGAN3 = "For StyleGAN3"
_stylegan3 = flags.section(_STYLEGAN3)

_log = logging.getLogger(__name__)


def _translation(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise click.BadParameter(f"expected two numbers such as 0.3,1, not '{text[:40]}'.") from None
    return x, y


@dataclass(frozen=True, kw_only=True)
class GenImagesSettings(GenerateSettings):
    translate: tuple[float, float] = _stylegan3(
        _translation, "Has no effect on StyleGAN2.", metavar="X,Y", value=(0, 0)
    )
    rotate: float = _stylegan3(click.FLOAT, "Has no effect on StyleGAN2.", metavar="DEGREES", value=0)


@click.command(cls=Command, once=flags.LABEL_FLAGS)
@options(GenImagesSettings, *SECTIONS, _STYLEGAN3)
@flags.one_card_options
@pass_settings(GenImagesSettings, CardSettings)
def _gen_images(settings: GenImagesSettings, cards: CardSettings) -> int:
    """Draw images from a snapshot. This is generate.py, for the command lines of NVlabs/stylegan3.

    \b
      python gen_images.py --outdir=out --trunc=1 --seeds=2 --network=ffhq.pkl
    """
    if any(settings.translate) or settings.rotate:
        _log.warning("--translate and --rotate have no effect on a StyleGAN2 network.")
    return generate(settings, cards)


def main() -> NoReturn:
    run_command(_gen_images, "python gen_images.py")
