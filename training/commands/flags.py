"""The flags that several of the commands for trained networks share, and the parsers of their values."""

import functools
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from dnnlib import settings
from dnnlib.commands import heading, stacked
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.settings import Real, check_values, option
from gpu_planner.plans.request import CHOOSING, CardSettings
from training.inference.outputs import MAX_IMAGES

# Makes a dataclass field that is a flag in one section of the help.
Section = Callable[..., Any]

MAX_SEED = 2**32 - 1
SEED_RANGE = click.IntRange(0, MAX_SEED)
FRAMES_RANGE = click.IntRange(1, 10_000)
FPS_RANGE = Real(0.1, 240)
FILES = "Files"

_EXPORT_EXTENSIONS = (".pkl", ".safetensors", ".pt", ".onnx")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of a command's settings. Each field is a flag, and is parsed and checked on creation."""

    def __post_init__(self) -> None:
        check_values(self)


def section(title: str) -> Section:
    """Starts a section of the help. These commands continue no run, so none of their settings is remembered."""
    return functools.partial(settings.section(title), continuing="not remembered")


files = section(FILES)

# A second --class or --label would silently replace the first, so commands allow each only once.
LABEL_FLAGS = ("--class", "--label")

# These are training's flags for choosing cards, with help that suits a command that uses only one.
one_card_options = stacked(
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


def network_flag(under: Section, required: bool = True) -> Any:
    return under(str, "A snapshot, a run (its latest), RUN@best or RUN@KIMG.", metavar="PATH|URL", required=required)


def outdir_flag(under: Section) -> Any:
    return under(user_path, "Where to write.", metavar="DIR", required=True)


def dest_flag(under: Section) -> Any:
    help = "A .pkl, a .safetensors, rosinality's .pt, or an .onnx of G_ema."
    return under(_export_path, help, metavar="FILE", required=True)


def class_flag(under: Section) -> Any:
    help = "For a conditional network: a number, a name, or a blend such as cat+dog or 0.7*cat+0.3*dog."
    return under(str, help, metavar="CLASS", flag="--class")


def label_flag(under: Section) -> Any:
    return under(str, "For a network that was trained on label vectors: the vector.", metavar="X,Y,...")


def truncation_flag(under: Section) -> Any:
    return under(_truncation, "0 gives the mean image; 1 by default.", metavar="X", value=1.0)


def noise_flag(under: Section) -> Any:
    return under(("const", "random", "none"), "const by default.", value="const")


def number_list(text: str) -> list[int]:
    """Reads a flag such as 1,2,3 or 600-605, or both."""
    return settings.whole_numbers(text, MAX_SEED, MAX_IMAGES)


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


def check_is_not_a_source(dest: Path, sources: list[Path]) -> None:
    if os.path.exists(dest) and any(map(dest.samefile, sources)):
        raise InputError(f"--dest {dest} is the source itself. Choose another name.")


def _truncation(text: str) -> float:
    value = click.FLOAT(text)
    if not -100 <= value <= 100:
        raise click.BadParameter(f"{value} is not from -100 to 100.")
    return value


def _export_path(dest: str) -> Path:
    path = user_path(dest)
    if os.path.isdir(path) or dest.endswith("/"):
        raise InputError(f"--dest {dest}: expected the name of a file, not of a folder.")
    if path.suffix.lower() not in _EXPORT_EXTENSIONS:
        extensions = ", ".join(_EXPORT_EXTENSIONS)
        raise InputError(f"--dest {dest}: the name must end in one of {extensions}, to say what to write.")
    return path
