"""The command that draws a grid of loops, with the flags and the result of NVlabs/stylegan3's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.settings import options, pass_settings
from gpu_planner.plans.request import CardSettings
from training.commands import flags
from training.inference.outputs import MAX_IMAGES

_VIDEO = "The video"
_video = flags.section(_VIDEO)


@dataclass(frozen=True, kw_only=True)
class VideoSettings(flags.Settings):
    network: str = flags.network_flag(flags.files)
    output: Path = flags.files(path_flag, "An .mp4, or a .gif.", metavar="FILE", required=True)

    seeds: Sequence[int] = _video(flags.number_list, "Such as 1,2,3 or 0-31.", metavar="LIST", required=True)
    grid: tuple[int, int] = _video(flags.grid_size, "The cells; 1x1 by default.", metavar="WxH", value=(1, 1))
    num_keyframes: int | None = _video(click.IntRange(1, 10**6), "For each cell. By default, its share of the seeds.")
    w_frames: int = _video(flags.FRAMES_RANGE, "Between keyframes; 120.", value=120)
    shuffle_seed: int | None = _video(flags.SEED_RANGE, "Shuffle the seeds.")
    fps: float | None = _video(flags.FPS_RANGE, "Frames a second; 60 by default, and 50 in a GIF.")
    trunc: float = flags.truncation_flag(_video)
    classes: str | None = flags.class_flag(_video)
    label: str | None = flags.label_flag(_video)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output.suffix.lower() not in (".mp4", ".gif"):
            raise InputError(f"--output {self.output}: expected a file name that ends in .mp4 or .gif.")
        cells = math.prod(self.grid)
        if self.keyframes % cells:
            raise InputError(f"--grid has {cells} cells, so give a multiple of so many seeds, or --num-keyframes.")
        if self.keyframes * self.w_frames > MAX_IMAGES:
            raise InputError(f"A video may have {MAX_IMAGES:,} frames in all its cells.")

    @property
    def keyframes(self) -> int:
        """The number of keyframes in all the cells together."""
        return math.prod(self.grid) * self.num_keyframes if self.num_keyframes else len(self.seeds)


@click.command(cls=Command, once=flags.LABEL_FLAGS)
@options(VideoSettings, flags.FILES, _VIDEO)
@flags.one_card_options
@pass_settings(VideoSettings, CardSettings)
def _gen_video(settings: VideoSettings, cards: CardSettings) -> int:
    """Draw a video in which each cell loops through its seeds, for the command lines of NVlabs/stylegan3.

    \b
      python gen_video.py --output=lerp.mp4 --trunc=1 --seeds=0-31 --grid=4x2 --network=ffhq.pkl
    """
    from training.inference.device import open_generator
    from training.inference.film import Film, keyframe_seeds
    from training.inference.stills import Scene

    seeds = keyframe_seeds(settings.seeds, settings.keyframes, settings.shuffle_seed)
    fps = settings.fps or (50 if settings.output.suffix.lower() == ".gif" else 60)
    film = Film(settings.output, fps, settings.w_frames, settings.grid, curve="cubic")
    with open_generator(settings.network, cards) as generator:
        from training.inference.labels import Label

        label = Label(generator.labels.only(settings.classes, settings.label))
        scene = Scene(generator, seeds, [label], psi=(settings.trunc, settings.trunc))
        film.check_size(scene)
        film.write(scene, "const")
    return 0


def main() -> NoReturn:
    run_command(_gen_video, "python gen_video.py")
