"""The command that draws images and videos, from seeds or from projected latents."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.settings import Real, flag_of, options, pass_settings
from gpu_planner.plans.request import CardSettings
from training.commands import flags

if TYPE_CHECKING:
    from training.inference.film import Film

_IMAGES = "The images"
_VIDEO = "A video"
SECTIONS = (flags.FILES, _IMAGES, _VIDEO)
_images = flags.section(_IMAGES)
_video = flags.section(_VIDEO)

_LOOPS_AROUND_ONE_IMAGE = ("circular", "noise")

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(flags.Settings):
    network: str = flags.network_flag(flags.files)
    outdir: Path = flags.outdir_flag(flags.files)

    seeds: Sequence[int] = _images(
        flags.number_list, "An image for each, such as 1,2,3 or 600-605.", metavar="LIST", value=()
    )
    projected_w: Sequence[str] = _images(
        str, "Draw the w of an .npz or .npy instead. May be repeated.", metavar="FILE", form="repeated", value=()
    )
    trunc: tuple[float, float] = _images(
        flags.number_pair,
        "0 gives the mean image; 1 by default. X:Y is a video that sweeps between them.",
        metavar="X|X:Y",
        value=(1, 1),
    )
    classes: str | None = flags.class_flag(_images)
    label: str | None = flags.label_flag(_images)
    direction: str | None = _images(str, "Move each image along a direction from directions.py.", metavar="FILE:N")
    amount: tuple[float, float] | None = _images(
        flags.number_pair,
        "How far, in standard deviations; 2 by default. X:Y is a video that sweeps between them.",
        metavar="X|X:Y",
    )
    noise_mode: str = flags.noise_flag(_images)
    grid: bool = _images(bool, "Also write grid.png.", metavar="[BOOL]", form="optional value", value=False)
    no_images: bool = _images(
        bool, "Write only the grid or the video, and no PNG of each image.", form="switch", value=False
    )

    video: str | None = _video(
        str,
        "Also write a loop through the images. By default video.mp4.",
        metavar="[mp4|gif|FILE]",
        form="optional value",
        bare_value="auto",
    )
    loop: str | None = _video(
        ("spline", "linear", "spherical", *_LOOPS_AROUND_ONE_IMAGE),
        "The way from image to image; spline by default. circular and noise go around a single one.",
    )
    space: str | None = _video(("w", "z"), "Where that way lies; w by default, and z for spherical.")
    radius: float | None = _video(Real(0, 100, min_open=True), "Of circular and noise; 0.5 by default.")
    frames: int | None = _video(flags.FRAMES_RANGE, "From image to image; 50, or 200 around one.")
    fps: float | None = _video(flags.FPS_RANGE, "Frames a second; 25 by default.")
    video_grid: tuple[int, int] | None = _video(flags.grid_size, "Deal the images out to so many cells.", metavar="WxH")
    process: str | None = _video(
        ("image", "interpolation"),
        "interpolation is dvschultz's: only a video, straight from seed to seed, that does not loop.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.seeds and not self.projected_w:
            raise InputError("Give --seeds, such as --seeds 1,2,3, or --projected-w.")
        if self.amount and self.direction is None:
            raise InputError("--amount needs --direction.")
        if self.wants_video:
            self._check_loop()
        elif self.no_images and not self.grid:
            raise InputError("--no-images leaves nothing to write. Add --grid or --video.")

    @property
    def is_interpolation(self) -> bool:
        return self.process == "interpolation"

    @property
    def sweeps_truncation(self) -> bool:
        return self.trunc[0] != self.trunc[1]

    @property
    def wants_each_image(self) -> bool:
        return not self.no_images and not self.is_interpolation

    @property
    def wants_video(self) -> bool:
        """Whether --video is given, or another flag that can only mean a video."""
        sweeps = self.sweeps_truncation or (self.amount is not None and self.amount[0] != self.amount[1])
        return self.video is not None or self.is_interpolation or sweeps or bool(self.loop or self.video_grid)

    def _check_loop(self) -> None:
        goes_around = self.loop in _LOOPS_AROUND_ONE_IMAGE
        if goes_around and (self.space == "w" or self.is_interpolation):
            misfit = "--process" if self.is_interpolation else "--space"
            raise InputError(f"--loop {self.loop} is a loop in z. Drop {misfit}.")
        if self.radius and not goes_around:
            raise InputError("--radius needs --loop circular or noise.")
        if self.projected_w and (goes_around or self.space == "z"):
            raise InputError("--projected-w has no z, so it takes neither --space z nor --loop circular or noise.")


@click.command(cls=Command, once=flags.LABEL_FLAGS)
@options(GenerateSettings, *SECTIONS)
@flags.one_card_options
@pass_settings(GenerateSettings, CardSettings)
def _generate(settings: GenerateSettings, cards: CardSettings) -> int:
    """Draw images from a snapshot, on the best free card. A seed gives the picture that it gives in NVIDIA's tools.

    --class also takes a list or a range, such as cat,dog or 0-9 or all, and then draws each seed in each class.

    \b
      python generate.py --network ffhq.pkl --seeds 85,265,297 --trunc 0.7 --outdir out
      python generate.py --network cifar10.pkl --seeds 0-5 --class 0-9 --grid --outdir out
      python generate.py --network ffhq.pkl --seeds 1-12 --video mp4 --video-grid 2x2 --no-images --outdir out
      python generate.py --network ffhq.pkl --seeds 7 --trunc 0:1.5 --outdir out
      python generate.py --network ffhq.pkl --projected-w out/projected_w.npz --outdir out
    """
    return generate(settings, cards)


def generate(settings: GenerateSettings, cards: CardSettings) -> int:
    from training.inference.device import open_generator
    from training.inference.latents import read_direction, read_latents
    from training.inference.stills import Scene, write_stills

    # The files are read first, so that a mistake in one is reported before any wait for a card.
    projected = [read_latents(name) for name in settings.projected_w]
    direction = None if settings.direction is None else read_direction(settings.direction)
    film = _film(settings) if settings.wants_video else None

    with open_generator(settings.network, cards) as generator:
        if projected:
            scene = Scene.of_latents(generator, projected, settings.trunc if settings.sweeps_truncation else (1, 1))
        else:
            labels = generator.labels.chosen(settings.classes, settings.label)
            scene = Scene.of_seeds(generator, settings.seeds, labels, settings.trunc)
        if direction:
            scene = scene.moved_along(direction, settings.amount or (2, 2))
        _warn_of_unused_flags(settings)
        if film:
            film.check(scene)
        if settings.wants_each_image or settings.grid:
            write_stills(scene, settings.outdir, settings.noise_mode, settings.wants_each_image, settings.grid)
        if film:
            film.write(scene, settings.noise_mode)
    return 0


def _warn_of_unused_flags(settings: GenerateSettings) -> None:
    given = [name for name in ("fps", "frames", "space", "radius") if getattr(settings, name) is not None]
    if given and not settings.wants_video:
        _log.warning(f"{flag_of(given[0])} has no effect without --video.")
    truncates = settings.trunc[0] != 1 and not settings.sweeps_truncation
    has_label = settings.classes is not None or settings.label is not None
    if settings.projected_w and (settings.seeds or truncates or has_label):
        _log.warning("--seeds, --trunc and --class are ignored with --projected-w.")


def _film(settings: GenerateSettings) -> "Film":
    from training.inference.film import Film

    default = Film(_video_path(settings.video or "auto", settings.outdir))
    if settings.is_interpolation:
        # These are the defaults of dvschultz's fork, whose command lines have this flag.
        default = replace(default, fps=24, frames=240, curve="linear", space="z", closed=False)
    if settings.projected_w:
        default = replace(default, space="w")
    elif settings.loop == "spherical":
        default = replace(default, space="z")
    return replace(
        default,
        fps=settings.fps or default.fps,
        frames=settings.frames or default.frames,
        grid=settings.video_grid or default.grid,
        curve=settings.loop or default.curve,
        space=settings.space or default.space,
        radius=settings.radius or default.radius,
    )


def _video_path(video: str, outdir: Path) -> Path:
    name = {"auto": "video.mp4", "mp4": "video.mp4", "gif": "video.gif"}.get(video, video)
    path = user_path(name) if "/" in name else outdir / name
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--video {video}: expected mp4, gif, or a file name that ends in .mp4 or .gif.")
    return path


def main() -> NoReturn:
    run_command(_generate, "python generate.py")
