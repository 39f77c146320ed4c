"""The command that makes a dataset."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click
from PIL import ImageColor

from dnnlib.commands import Command, heading, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.settings import Real
from dnnlib.text import printable
from training.config.sizes import parse_size

_COUNT = click.IntRange(1)


def _size(text: str) -> tuple[int, int]:
    try:
        return parse_size(text)
    except InputError:
        raise click.BadParameter(f"expected a size such as 256x256, not {text!r}.") from None


def _range(text: str) -> tuple[float, float] | str:
    if text.lower() == "auto":
        return "auto"
    with suppress(ValueError):
        low, high = map(float, text.split(":"))
        if -1e30 < low < high < 1e30:
            return low, high
    raise click.BadParameter(f"expected auto, or the lowest and the highest value, such as 0:4095, not {text!r}.")


def _colour(text: str) -> tuple[int, int, int]:
    try:
        red, green, blue = ImageColor.getrgb(f"rgb({text})" if text[:1].isdigit() else text)  # type: ignore[misc]
        bytes((red, green, blue))  # Pillow lets 300 pass
    except ValueError:
        raise click.BadParameter(
            f"expected an opaque colour such as black, '#808080' or 0,177,64, not {text!r}."
        ) from None
    return red, green, blue


@click.command(cls=Command, once=["--labels", "--label-column"])
@heading("Files")
@click.option(
    "--source",
    type=path_flag,
    required=True,
    multiple=True,
    metavar="PATH",
    help="A folder or zip of images, a video, cifar-10-python.tar.gz, train-images-idx3-ubyte.gz, or an LSUN *_lmdb "
    "folder. May be repeated.",
)
@click.option("--dest", type=path_flag, metavar="PATH", help="A new .zip, or a new or empty folder.")
@click.option("--dry-run", "-n", is_flag=True, help="Only report what the dataset would be, and write nothing.")
@heading("Shaping the images")
@click.option("--resolution", type=_size, metavar="WxH", help="Resize to this. N means NxN.")
@click.option("--width", type=_COUNT, metavar="N", help="The W of --resolution.")
@click.option("--height", type=_COUNT, metavar="N", help="The H of --resolution.")
@click.option(
    "--transform",
    type=click.Choice(["center-crop", "pad", "center-crop-wide"]),
    help="Keep the middle, keep all and pad it, or put a wide band between black bars. Without it, resizing stretches.",
)
@click.option("--resize-filter", type=click.Choice(["lanczos", "box"]), default="lanczos", help="lanczos by default.")
@click.option("--background", type=_colour, metavar="COLOUR", help="For transparency and padding; white by default.")
@click.option(
    "--alpha", type=bool, is_flag=False, flag_value=True, default=False, metavar="[BOOL]", help="Keep transparency."
)
@click.option(
    "--range", type=_range, metavar="LOW:HIGH", help="What becomes black and white in images of over 8 bits; or auto."
)
@heading("Choosing the images")
@click.option("--fps", type=Real(0, 1000, min_open=True), metavar="X", help="Take so many frames a second from videos.")
@click.option(
    "--min-size", type=click.IntRange(0), default=0, metavar="N", help="Leave out images with a side under N."
)
@click.option("--dedupe", is_flag=True, help="Keep only the largest of exact and near copies.")
@click.option("--max-images", type=_COUNT, metavar="N", help="Read only the first N images.")
@click.option("--skip-bad", is_flag=True, help="Leave out the images that cannot be read.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Threads; by default one a core, up to 16.")
@heading("Labels, in place of any dataset.json")
@click.option("--labels-from-folders", is_flag=True, help="Make each folder a class.")
@click.option("--labels", type=path_flag, metavar="FILE", help="A table with each file's name, and its class.")
@click.option("--label-column", metavar="NAME", help="The table's column of classes, by its heading or its number.")
def _dataset_tool(**flags: Any) -> int:
    """Convert collections of images into a dataset for train.py: images of one size, with their labels.

    \b
      python dataset_tool.py --source photos --dest photos.zip --transform center-crop --resolution 512
      python dataset_tool.py --source photos --source clip.mp4 --fps 2 --dedupe --resolution 512 --dry-run
      python dataset_tool.py --source sprites --dest sprites.zip --alpha --transform pad --resolution 48x80
      python dataset_tool.py --source animals --dest animals.zip --labels-from-folders --skip-bad
      python dataset_tool.py --source cifar-10-python.tar.gz --dest cifar10.zip
    """
    if flags["dest"] is None and not flags["dry_run"]:
        raise InputError("Missing option '--dest'.")
    if flags["labels"] and flags["labels_from_folders"]:
        raise InputError("Give --labels or --labels-from-folders, not both.")
    if flags["label_column"] is not None and not flags["labels"]:
        raise InputError("--label-column has no effect without --labels. Add that, or drop it.")
    if flags["alpha"] and flags["background"]:
        raise InputError("--background has no effect with --alpha, which keeps transparency. Drop one of them.")

    from training.conversion.making import make_dataset

    with _stopping_cleanly():
        notes = make_dataset(flags)
    click.echo("\n".join(map(printable, notes)))
    return 0


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Makes a signal unwind the stack, which removes what was written. A second signal does not interrupt that."""

    def stop(number: int, frame: object) -> NoReturn:
        for other in before:
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    before = {number: signal.getsignal(number) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        for number in before:
            signal.signal(number, stop)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def main() -> NoReturn:
    run_command(_dataset_tool, "python dataset_tool.py")
