"""The command that makes a dataset."""

import collections
import functools
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import click
from PIL import Image, ImageColor
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dnnlib.commands import run_command
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.text import counted, first_few, printable
from training.conversion.convert import Conversion, Result, Verdict
from training.conversion.output import check_vacant, new_dataset
from training.conversion.shaping import Shape
from training.conversion.sources import Source, open_source
from training.data.archive import naming
from training.data.dataset import TRAINABLE, is_trainable
from training.data.images import Colour

_MOST_WORKERS = 16  # by default; beyond that the disk sets the pace
_COUNT = click.IntRange(1)


def _path(text: str) -> Path:
    if not text:
        raise click.BadParameter("it is empty.")
    return user_path(text)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise click.BadParameter(f"expected a size such as 256x256, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _colour(text: str) -> Colour:
    try:
        red, green, blue = ImageColor.getrgb(f"rgb({text})" if text[:1].isdigit() else text)  # type: ignore[misc]
        bytes((red, green, blue))  # Pillow lets 300 pass
    except ValueError:
        raise click.BadParameter(
            f"expected an opaque colour such as black, '#808080' or 0,177,64, not {text!r}."
        ) from None
    return red, green, blue


@click.command()
@click.option(
    "--source",
    type=_path,
    required=True,
    metavar="PATH",
    help="A folder or zip of images, cifar-10-python.tar.gz, train-images-idx3-ubyte.gz, or an LSUN *_lmdb folder.",
)
@click.option("--dest", type=_path, required=True, metavar="PATH", help="A new .zip, or a new or empty folder.")
@click.option("--resolution", type=_size, metavar="WxH", help="Resize to this. N means NxN.")
@click.option("--width", type=_COUNT, metavar="N", help="The W of --resolution.")
@click.option("--height", type=_COUNT, metavar="N", help="The H of --resolution.")
@click.option(
    "--transform",
    type=click.Choice(["center-crop", "center-crop-wide"]),
    help="Keep the middle square, or a wide band between black bars. Without it, resizing stretches.",
)
@click.option("--resize-filter", type=click.Choice(["lanczos", "box"]), default="lanczos", help="lanczos by default.")
@click.option(
    "--background", type=_colour, default="white", metavar="COLOUR", help="Behind transparency; white by default."
)
@click.option("--labels-from-folders", is_flag=True, help="Make each folder a class, and ignore dataset.json.")
@click.option("--max-images", type=_COUNT, metavar="N", help="Read only the first N images.")
@click.option("--skip-bad", is_flag=True, help="Leave out the images that cannot be read.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Threads; by default one a core, up to 16.")
def _dataset_tool(source: Path, dest: Path, skip_bad: bool, workers: int | None, **flags: Any) -> int:
    """Convert a collection of images into a dataset for train.py: squares of one size, with their labels.

    \b
      python dataset_tool.py --source photos --dest photos.zip --transform center-crop --resolution 512
      python dataset_tool.py --source animals --dest animals.zip --labels-from-folders --skip-bad
      python dataset_tool.py --source cifar-10-python.tar.gz --dest cifar10.zip
    """
    shape = _shape(flags)
    check_vacant(dest)
    verdicts = collections.Counter[Verdict]()
    with _stopping_cleanly(), _progress() as progress:
        task = progress.add_task("Looking", total=None)
        advance = functools.partial(progress.advance, task)
        with naming(f"--source {source}"):
            images = open_source(source, flags["max_images"], flags["labels_from_folders"])
            progress.update(task, total=images.count)
            conversion = Conversion.suiting(images.items(), shape, flags["background"], advance)
        progress.reset(task, description="Converting")

        def receive(result: Result) -> None:
            verdicts[result.verdict] += 1
            if result.problem:
                print(printable(result.problem), file=sys.stderr)
            # Once the dataset is lost, the other images are still read, so that one run names all the faults.
            if result.png and not verdicts[Verdict.ODD_SIZED] and (skip_bad or not verdicts[Verdict.UNREADABLE]):
                output.add(result.png, result.label)
            advance()

        with new_dataset(dest, images.class_names) as output, naming(f"--source {source}"):
            conversion.run(images.items(), workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS), receive)
            _refuse_faults(verdicts, conversion.side, skip_bad)
    kind = f"{conversion.side}x{conversion.side}, {'grey' if conversion.channels == 1 else 'RGB'}"
    labels = "with labels (train with --cond 1)" if output.labelled else "without labels"
    for line in *_notes(images, verdicts), f"Wrote {dest}: {counted(output.count, 'image')}, {kind}, {labels}.":
        click.echo(printable(line))
    return 0


def _shape(flags: dict[str, Any]) -> Shape | None:
    transform, width, height = flags["transform"], flags["width"], flags["height"]
    if flags["resolution"] and (width or height):
        raise InputError("Give either --resolution, or --width and --height.")
    width, height = flags["resolution"] or (width or height, height or width)
    if width is None:
        if transform:
            raise InputError(f"--transform {transform} needs a size, such as --resolution 256x256.")
        return None
    if not is_trainable(width):
        raise InputError(f"The size {width}x{height} cannot be trained on: the width must be {TRAINABLE}.")
    if height > width or (height < width and transform != "center-crop-wide"):
        raise InputError(
            f"The size {width}x{height} is not square. Only --transform center-crop-wide takes a wide one."
        )
    return Shape(transform, width, height, Image.Resampling[flags["resize_filter"].upper()])


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """A signal unwinds the stack, which removes what was written. A second one does not interrupt that."""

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


def _progress() -> AbstractContextManager[Progress]:
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False),
        transient=True,
        refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    )
    return nullcontext(progress) if progress.disable else progress  # older rich prints a line even when disabled


def _refuse_faults(verdicts: collections.Counter[Verdict], side: int | None, skip_bad: bool) -> None:
    faults = []
    if (count := verdicts[Verdict.UNREADABLE]) and not skip_bad:
        faults.append(f"Unreadable: {counted(count, 'image')}. Give --skip-bad to leave such images out")
    if count := verdicts[Verdict.ODD_SIZED]:
        wanted = f"{side}x{side}" if side else f"a square whose side is {TRAINABLE}"
        faults.append(
            f"Not {wanted}: {counted(count, 'image')}. "
            f"Give --transform center-crop --resolution {side or 256} to crop and resize them all"
        )
    if faults:
        raise InputError("nothing was written, because of the images listed above.\n" + ".\n".join(faults))
    if not verdicts[Verdict.FINE] + verdicts[Verdict.STRETCHED]:
        small = verdicts[Verdict.TOO_SMALL]
        raise InputError(
            "no image is left to write" + (f": center-crop-wide found {small:,} too small" if small else "")
        )


def _notes(source: Source, verdicts: collections.Counter[Verdict]) -> Iterator[str]:
    if others := source.other_files:
        yield f"Ignored {counted(len(others), 'file')} of no known image type: {first_few(others)}."
    if count := verdicts[Verdict.UNREADABLE]:
        yield f"Left out {counted(count, 'unreadable image')}."
    if count := verdicts[Verdict.TOO_SMALL]:
        yield f"Left out {counted(count, 'image')} too small for center-crop-wide."
    if count := verdicts[Verdict.STRETCHED]:
        yield f"Stretched {counted(count, 'image')} to a square. --transform center-crop would keep the proportions."
    if classes := source.class_names:
        yield f"Classes: {first_few([f'{number} {name}' for number, name in enumerate(classes)], 20)}."


def main() -> NoReturn:
    run_command(_dataset_tool, "python dataset_tool.py")
