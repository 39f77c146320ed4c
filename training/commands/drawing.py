"""The flags and the start-up that the image-drawing commands share. Only `open_generator` imports torch."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dnnlib.commands import heading, stacked
from dnnlib.downloads import local_file
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.settings import option
from gpu_planner.plans.request import CHOOSING, CardSettings
from training.inference.device import one_card
from training.inference.latents import MAX_IMAGES

if TYPE_CHECKING:
    from training.inference.generator import ImageGenerator

MAX_SEED = 2**32 - 1


def number_list(text: str) -> list[int]:
    """Reads a flag such as 1,2,3 or 600-605, or both."""
    ranges = []
    for entry in text.strip().removesuffix(",").split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?", entry)
        if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) <= MAX_SEED:
            wanted = f"a number from 0 to {MAX_SEED} nor a rising range such as 600-605"
            raise click.BadParameter(f"'{entry[:40]}' is neither {wanted}.")
        ranges.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
    if sum(map(len, ranges)) > MAX_IMAGES:
        raise click.BadParameter(f"it has more than {MAX_IMAGES:,} numbers.")
    return [number for numbers in ranges for number in numbers]


def number_pair(text: str) -> tuple[float, float]:
    """Reads a flag such as 0.2:1.2. A lone number stands for both ends."""
    try:
        first, last = map(float, text.split(":") if ":" in text else [text, text])
    except ValueError:
        first = last = math.nan
    if not (abs(first) <= 100 and abs(last) <= 100):
        raise click.BadParameter(f"'{text[:40]}' is neither a number from -100 to 100, nor two such as 0.2:1.2.")
    return first, last


def grid_size(text: str) -> tuple[int, int]:
    """Reads columns and rows, such as 4x2."""
    if not (found := re.fullmatch(r"\s*([1-9][0-9]{0,2})\s*[xX,]\s*([1-9][0-9]{0,2})\s*", text)):
        raise click.BadParameter(f"expected columns and rows such as 4x2, not '{text[:40]}'.")
    return int(found[1]), int(found[2])


def _check_truncation(_: click.Context, __: click.Parameter, value: float) -> float:
    if not -100 <= value <= 100:  # NaN too
        raise click.BadParameter(f"{value} is not from -100 to 100.")
    return value


network_option = click.option(
    "--network", required=True, metavar="PATH|URL", help="A snapshot, a run (its latest), RUN@best or RUN@KIMG."
)
file_options = stacked(
    heading("Files"),
    network_option,
    click.option("--outdir", required=True, metavar="DIR", type=user_path, help="Where to write."),
)
label_options = stacked(
    click.option(
        "--class",
        "classes",
        metavar="CLASS",
        help="For a conditional network: a number, a name, or a blend such as cat+dog or 0.7*cat+0.3*dog.",
    ),
    click.option("--label", metavar="X,Y,...", help="For a network that was trained on label vectors: the vector."),
)
truncation_option = click.option(
    "--trunc", default=1.0, metavar="X", callback=_check_truncation, help="0 gives the mean image; 1 by default."
)
noise_option = click.option(
    "--noise-mode", type=click.Choice(["const", "random", "none"]), default="const", help="const by default."
)
card_options = stacked(  # These are training's flags, with the help that suits one card.
    heading(CHOOSING),
    option(
        CardSettings,
        "gpus",
        help="auto (the best free card; the default), cpu, a card's number (2,) or its UUID (GPU-3f2a).",
    ),
    option(CardSettings, "master_gpu", hidden=True),
    *(option(CardSettings, name) for name in ("min_free", "wait", "share_gpus", "load_window", "rig")),
    option(CardSettings, "batch_gpu", help="Draw at most N images at once."),
)


def snapshot_file(flag: str, source: str) -> Path:
    """Returns the snapshot that a path, a URL, RUN, RUN@best or RUN@KIMG names."""
    from training.rundir.points import snapshot_at, split_point  # and NumPy, which --help does without

    folder, point = split_point(source)
    if source and os.path.isdir(folder):
        try:
            return snapshot_at(folder, "latest" if point is None else point)
        except InputError as error:
            raise InputError(f"{flag} {source}: {error}") from None
    path = local_file(source)
    if not os.path.exists(path) or os.path.isdir(path):
        raise InputError(f"{flag} {source}: there is no such file.")
    return path


@contextmanager
def open_generator(network: str, card_flags: dict[str, Any]) -> Iterator["ImageGenerator"]:
    path = snapshot_file("--network", network)
    batch = card_flags.pop("batch_gpu")
    with one_card(card_flags) as device:
        from training.inference.generator import ImageGenerator

        yield ImageGenerator(path, device, batch)
