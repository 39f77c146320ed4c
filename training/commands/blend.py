"""The command that joins two networks at a resolution, or interpolates them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.errors import InputError
from dnnlib.settings import Real, options, pass_settings
from training.commands import flags

_BLEND = "The blend"
_of_blend = flags.section(_BLEND)


@dataclass(frozen=True, kw_only=True)
class BlendSettings(flags.Settings):
    networks: Sequence[str] = flags.files(
        str,
        "Give two: a network, and one that was trained on from it.",
        metavar="PATH|URL",
        flag="--network",
        form="repeated",
        required=True,
    )
    dest: Path = flags.dest_flag(flags.files)

    resolution: int | None = _of_blend(
        click.IntRange(4),
        "The blocks from this size up come from the second network, and the mapping and the rest from the first.",
    )
    fade: float | None = _of_blend(Real(1, 100, min_open=True), "Pass from one to the other over X blocks.")
    mix: float | None = _of_blend(Real(-10, 10), "How much of the second; 1 with --resolution, else 0.5.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (count := len(self.networks)) != 2:
            raise InputError(f"Give --network twice, once for each of the two. It has been given {count}.")
        if self.fade and self.resolution is None:
            raise InputError("--fade needs --resolution.")


@click.command(cls=Command)
@options(BlendSettings, flags.FILES, _BLEND)
@pass_settings(BlendSettings)
def _blend(settings: BlendSettings) -> int:
    """Make one generator of two: the pose of one with the look of the other, or something between them.

    \b
      python blend.py --network ffhq.pkl --network cartoons.pkl --resolution 16 --dest toon.pkl
      python blend.py --network ffhq.pkl --network cartoons.pkl --mix 0.3 --dest between.pkl
    """
    from training.snapshots.sources import snapshot_file

    first, second = (snapshot_file("--network", name) for name in settings.networks)
    flags.check_is_not_a_source(settings.dest, [first, second])

    from training.inference.edit import Blend, write_blend

    write_blend(first, second, settings.dest, Blend(settings.resolution, settings.fade, settings.mix))
    return 0


def main() -> NoReturn:
    run_command(_blend, "python blend.py")
