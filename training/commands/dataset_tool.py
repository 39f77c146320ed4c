"""The command that makes a dataset."""

import signal
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.settings import options, pass_settings
from dnnlib.signals import exiting_on
from dnnlib.text import printable
from training.conversion.settings import SECTIONS, DatasetSettings


@click.command(cls=Command, once=["--labels", "--label-column"])
@options(DatasetSettings, *SECTIONS)
@pass_settings(DatasetSettings)
def _dataset_tool(settings: DatasetSettings) -> int:
    """Convert collections of images into a dataset for train.py: images of one size, with their labels.

    \b
      python dataset_tool.py --source photos --dest photos.zip --transform center-crop --resolution 512
      python dataset_tool.py --source photos --source clip.mp4 --fps 2 --dedupe --resolution 512 --dry-run
      python dataset_tool.py --source sprites --dest sprites.zip --alpha --transform pad --resolution 48x80
      python dataset_tool.py --source animals --dest animals.zip --labels-from-folders --skip-bad
      python dataset_tool.py --source cifar-10-python.tar.gz --dest cifar10.zip
    """
    from training.conversion.making import make_dataset

    # A signal must unwind the stack, since that is what removes a half-written dataset.
    with exiting_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        notes = make_dataset(settings)
    click.echo("\n".join(map(printable, notes)))
    return 0


def main() -> NoReturn:
    run_command(_dataset_tool, "python dataset_tool.py")
