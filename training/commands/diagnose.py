"""The command that checks a network for collapse, for copies of its training images, and for leaked augmentations."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.settings import options, pass_settings
from dnnlib.text import printable_lines
from gpu_planner.plans.request import CardSettings
from training.commands import flags
from training.inference.outputs import output_file, writing_in

_PAGE_NAME = "diagnosis.html"
_COMPARISON = "The comparison"
_comparison = flags.section(_COMPARISON)


@dataclass(frozen=True, kw_only=True)
class DiagnoseSettings(flags.Settings):
    network: str = flags.network_flag(flags.files)
    data: Path | None = flags.files(path_flag, "The real images. By default, those of its training.", metavar="PATH")
    outdir: Path | None = flags.files(path_flag, f"Where to write {_PAGE_NAME}. --json can do without.", metavar="DIR")
    json: bool | None = flags.files(bool, "Print the figures, findings and cures as JSON.", form="switch")

    features: str = _comparison(
        ("pixels", "dinov2"),
        "Compare thumbnails (the default), or what DINOv2 sees in the images, which needs a download.",
        value="pixels",
    )
    num_images: int = _comparison(
        click.IntRange(64, 10_000), "How many fakes, from seed 0 on; 1,000 by default.", metavar="N", value=1000
    )
    weights: Path | None = _comparison(path_flag, "Take DINOv2 from here, and download nothing.", metavar="DIR")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outdir is None and not self.json:
            raise InputError("Missing option '--outdir'. For the figures alone, give --json instead.")
        if self.weights and self.features != "dinov2":
            raise InputError("--weights has no effect without --features dinov2.")


@click.command(cls=Command, once=["--data"])
@options(DiagnoseSettings, flags.FILES, _COMPARISON)
@flags.one_card_options
@pass_settings(DiagnoseSettings, CardSettings)
def _diagnose(settings: DiagnoseSettings, cards: CardSettings) -> int:
    """Check whether a network has collapsed, copies its training images, or draws leaked augmentations.

    It writes a page with each fake beside its nearest training images, and gives a command to cure each finding.

    \b
      python diagnose.py --network training-runs/photos --outdir out
      python diagnose.py --network photos.pkl --data photos.zip --features dinov2 --outdir out --json
    """
    from metrics.weights import locate
    from training.inference.device import one_card
    from training.report.diagnosis import write_diagnosis
    from training.snapshots.sources import snapshot_file

    snapshot = snapshot_file("--network", settings.network).absolute()
    page = settings.outdir / _PAGE_NAME if settings.outdir else None
    with writing_in(page.parent) if page else nullcontext():
        weights = locate("dinov2-small", settings.weights) if settings.features == "dinov2" else None
        with one_card(cards) as device:
            from training.inference.diagnosing import as_document, as_text, diagnose

            diagnosis = diagnose(snapshot, settings.data, weights, settings.num_images, device, cards.batch_gpu)
        if page:
            with output_file(page) as file:
                write_diagnosis(file, diagnosis)
    if settings.json:
        click.echo(json.dumps(as_document(diagnosis, page), indent=2))
    else:
        click.echo(printable_lines(f"{as_text(diagnosis)}\nThe pictures are in {page}"))
    return 0


def main() -> NoReturn:
    run_command(_diagnose, "python diagnose.py")
