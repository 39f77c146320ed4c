"""The command that draws images and videos, from seeds or from projected latents."""

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from dnnlib.commands import Command, heading, run_command, stacked
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.settings import Real, flag_of
from dnnlib.text import counted, printable
from training.commands import drawing
from training.inference.latents import MAX_IMAGES
from training.inference.media import FPS, ImageGrid, save_png, saving
from training.inference.outputs import writing_in

if TYPE_CHECKING:
    from training.inference.film import Scene
    from training.inference.generator import ImageGenerator
    from training.inference.latents import Floats

_AROUND = ("circular", "noise")
_OF_A_VIDEO = ("fps", "frames", "loop", "space", "radius", "video_grid")
_FRAMES = 50
_FRAMES_OF_A_TURN = 200  # where a cell has only one image, and so a whole loop to make
_DVSCHULTZS = {"curve": "linear", "space": "z", "frames": 240, "fps": 24, "closed": False}

_log = logging.getLogger(__name__)

generate_options = stacked(
    drawing.file_options,
    heading("The images"),
    click.option(
        "--seeds", type=drawing.number_list, metavar="LIST", help="An image for each, such as 1,2,3 or 600-605."
    ),
    click.option(
        "--projected-w", multiple=True, metavar="FILE", help="Draw the w of an .npz or .npy instead. May be repeated."
    ),
    click.option(
        "--trunc",
        type=drawing.number_pair,
        default="1",
        metavar="X|X:Y",
        help="0 gives the mean image; 1 by default. X:Y is a video that sweeps between them.",
    ),
    drawing.label_options,
    click.option("--direction", metavar="FILE:N", help="Move each image along a direction from directions.py."),
    click.option(
        "--amount",
        type=drawing.number_pair,
        metavar="X|X:Y",
        help="How far, in standard deviations; 2 by default. X:Y is a video that sweeps between them.",
    ),
    drawing.noise_option,
    click.option("--grid", type=bool, is_flag=False, flag_value=True, metavar="[BOOL]", help="Also write grid.png."),
    click.option("--no-images", is_flag=True, help="Write only the grid or the video, and no PNG of each image."),
    heading("A video"),
    click.option(
        "--video",
        is_flag=False,
        flag_value="auto",
        metavar="[mp4|gif|FILE]",
        help="Also write a loop through the images. By default video.mp4.",
    ),
    click.option(
        "--loop",
        type=click.Choice(["spline", "linear", "spherical", *_AROUND]),
        help="The way from image to image; spline by default. circular and noise go around a single one.",
    ),
    click.option(
        "--space", type=click.Choice(["w", "z"]), help="Where that way lies; w by default, and z for spherical."
    ),
    click.option(
        "--radius", type=Real(0, 100, min_open=True), metavar="X", help="Of circular and noise; 0.5 by default."
    ),
    click.option(
        "--frames", type=click.IntRange(1, 10_000), metavar="N", help="From image to image; 50, or 200 around one."
    ),
    click.option("--fps", type=Real(0.1, 240), metavar="X", help="Frames a second; 25 by default."),
    click.option("--video-grid", type=drawing.grid_size, metavar="WxH", help="Deal the images out to so many cells."),
    click.option(
        "--process",
        type=click.Choice(["image", "interpolation"]),
        help="interpolation is dvschultz's: only a video, straight from seed to seed, that does not loop.",
    ),
)


@click.command(cls=Command, once=["--class", "--label"])
@generate_options
@drawing.card_options
def _generate(**flags: Any) -> int:
    """Draw images from a snapshot, on the best free card. A seed gives the picture that it gives in NVIDIA's tools.

    --class also takes a list or a range, such as cat,dog or 0-9 or all, and then draws each seed in each class.

    \b
      python generate.py --network ffhq.pkl --seeds 85,265,297 --trunc 0.7 --outdir out
      python generate.py --network cifar10.pkl --seeds 0-5 --class 0-9 --grid --outdir out
      python generate.py --network ffhq.pkl --seeds 1-12 --video mp4 --video-grid 2x2 --no-images --outdir out
      python generate.py --network ffhq.pkl --seeds 7 --trunc 0:1.5 --outdir out
      python generate.py --network ffhq.pkl --projected-w out/projected_w.npz --outdir out
    """
    return generate(flags)


def generate(flags: dict[str, Any]) -> int:
    from training.inference.latents import read_ws

    stored = [read_ws(name) for name in flags["projected_w"]]
    if not stored and not flags["seeds"]:
        raise InputError("Give --seeds, such as --seeds 1,2,3, or --projected-w.")
    direction = _read_direction(flags)
    film_settings = _film_settings(flags)
    singly = not flags["no_images"] and flags["process"] != "interpolation"
    if not (singly or flags["grid"] or film_settings):
        raise InputError("--no-images leaves nothing to write. Add --grid or --video.")

    with drawing.open_generator(flags["network"], flags) as generator:
        from training.inference.film import Film

        scene = _scene(generator, flags, stored, direction)
        film = None
        if film_settings:
            lone = len(scene) == math.prod(film_settings.get("grid", (1,)))
            film_settings.setdefault("frames", _FRAMES_OF_A_TURN if lone else _FRAMES)
            film = Film(**film_settings)
            film.check(scene)
        if singly or flags["grid"]:
            _write_stills(scene, flags["outdir"], flags["noise_mode"], singly, bool(flags["grid"]))
        if film:
            film.write(scene, flags["noise_mode"])
    return 0


def _scene(generator: "ImageGenerator", flags: dict[str, Any], stored: list["Floats"], direction: Any) -> "Scene":
    import numpy as np

    from training.inference.film import Scene
    from training.inference.latents import for_network

    wanted = generator.G.num_ws, generator.G.w_dim
    files = zip(flags["projected_w"], stored, strict=True)
    stored = [for_network(ws, *wanted, f"--projected-w {name}") for name, ws in files]
    if direction is not None:
        direction = for_network(direction, *wanted, f"--direction {flags['direction']}")
    shift = {"direction": direction[0], "amount": flags["amount"] or (2, 2)} if direction is not None else {}
    psi = flags["trunc"]
    if not stored:
        labels = generator.labels.chosen(flags["classes"], flags["label"])
        if len(flags["seeds"]) * len(labels) > MAX_IMAGES:
            raise InputError(f"--seeds and --class make more than {MAX_IMAGES:,} images.")
        return Scene(generator, flags["seeds"], labels, psi=psi, **shift)
    is_sweep = psi[0] != psi[1]
    if flags["seeds"] or (psi[0] != 1 and not is_sweep) or flags["classes"] is not None or flags["label"] is not None:
        _log.warning("--seeds, --trunc and --class are ignored with --projected-w.")
    return Scene(generator, (), (), np.concatenate(stored), psi if is_sweep else (1, 1), **shift)


def _write_stills(scene: "Scene", outdir: Path, noise_mode: str, singly: bool, as_grid: bool) -> None:
    generator = scene.generator
    count = len(scene)
    columns = len(scene.labels) if len(scene.labels) > 1 else math.ceil(math.sqrt(count))  # a class to a column
    grid = ImageGrid(math.ceil(count / columns), columns, generator.size, generator.mode) if as_grid else None
    with writing_in(outdir), saving() as save:
        for place, picture in enumerate(generator.generate_images(count, scene.stills, noise_mode)):
            if singly:
                save(picture, outdir / scene.name(place))
            if grid:
                grid.put(picture, *divmod(place, columns))
        if grid:
            save_png(grid.image, outdir / "grid.png")
    written = [counted(count, "image")] * singly + ["grid.png"] * as_grid
    click.echo(f"Wrote {' and '.join(written)} in {printable(str(outdir))}")


def _read_direction(flags: dict[str, Any]) -> "Floats | None":
    """Returns the direction of the flags, as [1, num_ws, w_dim]."""
    from training.inference.latents import read_ws

    if flags["direction"] is None:
        if flags["amount"]:
            raise InputError("--amount needs --direction.")
        return None
    name, _, number = flags["direction"].rpartition(":")
    if not (name and number.isdecimal()):
        raise InputError(f"--direction {flags['direction']}: expected a file and a row, such as directions.npz:0.")
    directions = read_ws(name, "--direction", "directions")
    if int(number[:9]) >= len(directions):
        raise InputError(f"--direction {flags['direction']}: that file has 0 to {len(directions) - 1}.")
    return directions[int(number)][None]


def _film_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a Film that the flags decide, or {} if they ask for no video."""
    joins = flags["process"] == "interpolation"
    sweeps = any(ends and ends[0] != ends[1] for ends in (flags["trunc"], flags["amount"]))
    given = [name for name in _OF_A_VIDEO if flags[name] is not None]
    if flags["video"] is None and not (joins or sweeps or flags["loop"] or flags["video_grid"]):
        if given:
            _log.warning(f"{flag_of(given[0])} has no effect without --video.")
        return {}
    curve = flags["loop"]
    if curve in _AROUND and (flags["space"] == "w" or joins):
        raise InputError(f"--loop {curve} is a loop in z. Drop --{'process' if joins else 'space'}.")
    if curve not in _AROUND and flags["radius"]:
        raise InputError("--radius needs --loop circular or noise.")
    if flags["projected_w"] and (curve in _AROUND or flags["space"] == "z"):
        raise InputError("--projected-w has no z, so it takes neither --space z nor --loop circular or noise.")
    settings = {"path": _video_path(flags["video"] or "auto", flags["outdir"]), "fps": FPS} | (
        _DVSCHULTZS if joins else {}
    )
    if curve == "spherical" or flags["projected_w"]:
        settings["space"] = "w" if flags["projected_w"] else "z"
    fields = {"loop": "curve", "video_grid": "grid"}
    return settings | {fields.get(name, name): flags[name] for name in given}


def _video_path(video: str, outdir: Path) -> Path:
    name = {"auto": "video.mp4", "mp4": "video.mp4", "gif": "video.gif"}.get(video, video)
    path = user_path(name) if "/" in name else outdir / name
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"--video {video}: expected mp4, gif, or a file name that ends in .mp4 or .gif.")
    return path


def main() -> NoReturn:
    run_command(_generate, "python generate.py")
