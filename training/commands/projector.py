"""The command that finds a picture's latent."""

import os
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

import click
from PIL import Image

from dnnlib.commands import Command, heading, run_command
from dnnlib.errors import InputError, ReportedError
from dnnlib.files import user_path
from dnnlib.spelling import as_typed
from dnnlib.terminal import tracked
from dnnlib.text import printable
from training.commands import drawing
from training.config.sizes import ImageShape
from training.inference.media import ImageGrid, save_png, write_video
from training.inference.outputs import writing_in

if TYPE_CHECKING:
    from training.inference.generator import ImageGenerator
    from training.inference.latents import Floats

_MAX_FRAMES = 1000
_RESULTS = ("proj.png", "target.png")


@click.command(cls=Command, once=["--class", "--label"])
@drawing.file_options
@click.option(
    "--target",
    "targets",
    required=True,
    multiple=True,
    metavar="PATH",
    help="A picture, or a folder of them. Its middle is taken. May be repeated.",
)
@click.option("--save-video", type=bool, metavar="BOOL", help="Write proj.mp4, as it does by default.")
@click.option("--weights", type=Path, metavar="DIR", help="A folder with LPIPS's weights, instead of a download.")
@heading("The search")
@click.option("--num-steps", type=click.IntRange(1, 10**6), default=1000, metavar="N", help="1000 by default.")
@click.option("--seed", type=click.IntRange(0, drawing.MAX_SEED), default=303, metavar="N", help="303 by default.")
@click.option(
    "--space",
    type=click.Choice(["w", "w+"], case_sensitive=False),
    default="w",
    help="One w for all layers (the default), or one for each: a closer fit that edits less well.",
)
@click.option(
    "--noise-mode",
    type=click.Choice(["search", "const"]),
    default="search",
    help="Optimise the noise too (the default), or keep the network's, which suits the images of generate.py.",
)
@drawing.label_options
@drawing.card_options
def _project(
    network: str,
    outdir: Path,
    targets: tuple[str, ...],
    num_steps: int,
    seed: int,
    space: str,
    noise_mode: str,
    save_video: bool | None,
    weights: Path | None,
    classes: str | None,
    label: str | None,
    **card_flags: Any,
) -> int:
    """Find the latent whose image is nearest to a picture, on the best free card.

    \b
      python projector.py --network ffhq.pkl --target me.jpg --outdir out
      python projector.py --network ffhq.pkl --target me.jpg --space w+ --save-video 0 --outdir out
      python projector.py --network ffhq.pkl --target photos --outdir out
    """
    folders = _folders_for(targets, outdir)
    for target in folders:  # before any wait for a card
        _read_target(target, ImageShape(1, 1, 1))
    with drawing.open_generator(network, card_flags) as generator:
        import numpy as np
        import torch

        from metrics.lpips import load_lpips
        from training.inference.generator import as_picture
        from training.inference.latents import write_ws
        from training.inference.project import compared, project

        vector = torch.tensor(generator.labels.only(classes, label), device=generator.device)[None]
        embed = load_lpips(weights).to(generator.device).embed
        ways = {"per_layer": space == "w+", "own_noise": noise_mode == "const"}
        stride = -(-num_steps // _MAX_FRAMES)

        def search(target: str, folder: Path) -> "Floats":
            wanted = as_picture(_read_target(target, generator.G.image_shape))
            goal = generator.as_input(wanted)
            trail = project(generator.G, goal, embed, label=vector, steps=num_steps, seed=seed, **ways)
            steps = enumerate(tracked(trail, num_steps, "Steps"), 1)
            path = np.stack([ws.cpu().numpy() for step, ws in steps if (num_steps - step) % stride == 0])
            if not np.isfinite(path[-1]).all():
                raise ReportedError("The search ended at values that are not finite. The network may have diverged.")
            write_ws(folder / "projected_w.npz", path[-1:])
            (found,) = generator.generate_images(1, lambda _: path[-1:])
            save_png(found, folder / "proj.png")
            save_png(wanted, folder / "target.png")
            distance = (embed(compared(generator.as_input(found))) - embed(compared(goal))).square().sum()
            click.echo(f"Wrote projected_w.npz, proj.png and target.png in {printable(str(folder))}")
            click.echo(f"LPIPS to the target: {float(distance):.4f}")
            if save_video is not False:
                _write_video(generator, wanted, path, folder / "proj.mp4")
            return path[-1].copy()

        results = []
        for target, folder in folders.items():
            with writing_in(folder):
                results.append(search(target, folder))
        if outdir not in folders.values():
            with writing_in(outdir):
                write_ws(outdir / "projected_w.npz", np.stack(results))
            click.echo(f"Wrote {printable(str(outdir / 'projected_w.npz'))}, with all {len(results):,} in that order.")
    return 0


def _folders_for(targets: tuple[str, ...], outdir: Path) -> dict[str, Path]:
    """Returns each picture with the folder for its results. Of several, each has one that is named after it."""
    from training.data.archive import Archive, naming
    from training.data.images import is_heif_name, is_image_name

    if len(targets) == 1 and not os.path.isdir(user_path(targets[0])):
        return {targets[0]: outdir}
    pictures = []
    for target in targets:
        if not os.path.isdir(path := user_path(target)):
            pictures.append(target)
            continue
        with naming(f"--target {target}"):
            found = [path / name for name in Archive(path).names() if is_image_name(name) or is_heif_name(name)]
            # The results of an earlier search may lie within the folder.
            found = [one for one in found if one.name not in _RESULTS or not one.with_name("projected_w.npz").exists()]
            if not found:
                raise InputError("it holds no images")
        pictures += map(str, found)
    stems = {picture: Path(picture).stem for picture in pictures}
    unique = len({stem.casefold() for stem in stems.values()}) == len(stems)
    return {
        picture: outdir / (stem if unique else f"{place:03}-{stem}")
        for place, (picture, stem) in enumerate(stems.items())
    }


def _read_target(name: str, shape: ImageShape) -> Any:
    """Returns the target's middle, resized, as pixels [height, width, channels]."""
    from training.data.archive import naming
    from training.data.images import decode, opened
    from training.data.levels import Survey, is_deep

    def open_file(path: str) -> IO[bytes]:
        return user_path(path).open("rb")

    with naming("--target"):
        survey = Survey()
        with opened(name, open_file) as image:
            if is_deep(image):
                survey.add(image)
        survey.check(f"Convert {name} with {as_typed('dataset_tool.py')}")
        with opened(name, open_file) as image:
            return decode(image, shape).transpose(1, 2, 0)


def _write_video(generator: "ImageGenerator", target: Image.Image, path: "Floats", file: Path) -> None:
    """Writes a video of the search, with the target beside it."""

    def beside_target(picture: Image.Image) -> Image.Image:
        grid = ImageGrid(1, 2, generator.size, generator.mode)
        grid.put(target, 0, 0)
        grid.put(picture, 0, 1)
        return grid.image

    write_video(file, map(beside_target, generator.generate_images(len(path), lambda part: path[part], title="Frames")))
    click.echo(f"Wrote {printable(str(file))}")


def main() -> NoReturn:
    run_command(_project, "python projector.py")
