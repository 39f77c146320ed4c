"""The settings of dataset_tool.py. Each field is one of its flags. This needs no NumPy, so that --help is quick."""

# The calls in the class body return dataclass fields, which ruff cannot tell.
# ruff: noqa: RUF009

import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click
from PIL import ImageColor

from dnnlib.commands import path_flag
from dnnlib.errors import InputError
from dnnlib.settings import Real, check_values, section
from training.config.sizes import is_trainable, parse_size, why_untrainable

SECTIONS = "Files", "Shaping the images", "Choosing the images", "Labels, in place of any dataset.json"

_files, _shaping, _choosing, _labels = (
    functools.partial(section(title), continuing="not remembered") for title in SECTIONS
)
_COUNT = click.IntRange(1)


def _parse_size(text: str) -> tuple[int, int]:
    try:
        return parse_size(text)
    except InputError:
        raise click.BadParameter(f"expected a size such as 256x256, not {text!r}.") from None


def _parse_range(text: str) -> tuple[float, float] | Literal["auto"]:
    if text.lower() == "auto":
        return "auto"
    with suppress(ValueError):
        low, high = map(float, text.split(":"))
        if -1e30 < low < high < 1e30:
            return low, high
    raise click.BadParameter(f"expected auto, or the lowest and the highest value, such as 0:4095, not {text!r}.")


def _parse_colour(text: str) -> tuple[int, int, int]:
    with suppress(ValueError):
        colour = ImageColor.getrgb(f"rgb({text})" if text[:1].isdigit() else text)
        # Pillow accepts a fourth value for the opacity, and values above 255.
        if len(colour) == 3 and max(colour) <= 255:
            return colour
    raise click.BadParameter(f"expected an opaque colour such as black, '#808080' or 0,177,64, not {text!r}.")


@dataclass(frozen=True, kw_only=True)
class DatasetSettings:
    """What dataset is to be made, and from what. Making one checks the values, alone and together."""

    sources: tuple[Path, ...] = _files(
        path_flag,
        "A folder or zip of images, a video, cifar-10-python.tar.gz, train-images-idx3-ubyte.gz, or an LSUN *_lmdb "
        "folder. May be repeated.",
        metavar="PATH",
        flag="--source",
        form="repeated",
        required=True,
    )
    dest: Path | None = _files(path_flag, "A new .zip, or a new or empty folder.", metavar="PATH")
    dry_run: bool = _files(
        bool, "Only report what the dataset would be, and write nothing.", form="switch", alias="-n", value=False
    )

    resolution: tuple[int, int] | None = _shaping(_parse_size, "Resize to this. N means NxN.", metavar="WxH")
    width: int | None = _shaping(_COUNT, "The W of --resolution.")
    height: int | None = _shaping(_COUNT, "The H of --resolution.")
    transform: str | None = _shaping(
        ("center-crop", "pad", "center-crop-wide"),
        "Keep the middle, keep all and pad it, or put a wide band between black bars. Without it, resizing stretches.",
    )
    resize_filter: str = _shaping(("lanczos", "box"), "lanczos by default.", value="lanczos")
    background: tuple[int, int, int] | None = _shaping(
        _parse_colour, "For transparency and padding; white by default.", metavar="COLOUR"
    )
    alpha: bool = _shaping(bool, "Keep transparency.", metavar="[BOOL]", form="optional value", value=False)
    range: tuple[float, float] | Literal["auto"] | None = _shaping(
        _parse_range, "What becomes black and white in images of over 8 bits; or auto.", metavar="LOW:HIGH"
    )

    fps: float | None = _choosing(Real(0, 1000, min_open=True), "Take so many frames a second from videos.")
    min_size: int = _choosing(click.IntRange(0), "Leave out images with a side under N.", value=0)
    dedupe: bool = _choosing(bool, "Keep only the largest of exact and near copies.", form="switch", value=False)
    max_images: int | None = _choosing(_COUNT, "Read only the first N images.")
    skip_bad: bool = _choosing(bool, "Leave out the images that cannot be read.", form="switch", value=False)
    workers: int | None = _choosing(click.IntRange(1, 256), "Threads; by default one a core, up to 16.")

    labels_from_folders: bool = _labels(bool, "Make each folder a class.", form="switch", value=False)
    labels: Path | None = _labels(path_flag, "A table with each file's name, and its class.", metavar="FILE")
    label_column: str | None = _labels(
        str, "The table's column of classes, by its heading or its number.", metavar="NAME"
    )

    def __post_init__(self) -> None:
        check_values(self)
        if self.dest is None and not self.dry_run:
            raise InputError("Missing option '--dest'.")
        if self.labels and self.labels_from_folders:
            raise InputError("Give --labels or --labels-from-folders, not both.")
        if self.label_column is not None and not self.labels:
            raise InputError("--label-column has no effect without --labels. Add that, or drop it.")
        if self.alpha and self.background:
            raise InputError("--background has no effect with --alpha, which keeps transparency. Drop one of them.")
        self._check_size()

    @property
    def size(self) -> tuple[int, int] | None:
        """The width and height that were asked for. Either of them alone means a square."""
        if side := self.width or self.height:
            return side, self.height or side
        return self.resolution

    def _check_size(self) -> None:
        if self.resolution and (self.width or self.height):
            raise InputError("Give either --resolution, or --width and --height.")
        if self.size is None:
            if self.transform:
                raise InputError(f"--transform {self.transform} needs a size, such as --resolution 256x256.")
            return
        width, height = self.size
        is_on_square = self.transform == "center-crop-wide"
        if is_on_square and height > width:
            raise InputError(f"The size {width}x{height} is not wide. center-crop keeps any shape, without bars.")
        written = width, width if is_on_square else height
        if not is_trainable(*written):
            raise InputError(f"The size {width}x{height} cannot be trained on: {why_untrainable(*written)}.")
