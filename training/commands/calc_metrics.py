"""The command that scores a snapshot, or another model's pictures, on every card that it is given."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import click

from dnnlib.commands import Command, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.settings import option, options, pass_settings, settings_of
from dnnlib.signals import exit_on_stop_signals
from gpu_planner.plans.request import CHOOSING, CardSettings, request_of
from metrics.catalogue import DEFAULT, METRICS, parse_metrics
from training.commands import flags
from training.config.run_config import RunConfig

_NAMES = ", ".join(METRICS)
_MAX_REPEATS = 100
_MEASURED = "What is measured"
_measured = flags.section(_MEASURED)


def _training_flag(name: str) -> Any:
    """Returns a field that is typed and explained as train.py's flag of that name is."""
    setting = settings_of(RunConfig)[name]
    return _measured(setting.kind, setting.help, metavar=setting.metavar)


@dataclass(frozen=True, kw_only=True)
class MetricsSettings(flags.Settings):
    network: str | None = flags.network_flag(_measured, required=False)
    images: Path | None = _measured(path_flag, "Another model's pictures, in place of --network.", metavar="PATH")
    metrics: str = _measured(str, f"A comma list of {_NAMES}; {DEFAULT} by default.", metavar="LIST", value=DEFAULT)
    data: Path | None = _measured(path_flag, "The real images. By default, those of its training.", metavar="PATH")
    mirror: bool | None = _measured(bool, "Whether training mirrored them. By default, as it did.")
    num_images: int | None = _training_flag("num_images")
    seed: int = _measured(flags.SEED_RANGE, "Which fakes to draw; 0 by default, as in training.", value=0)
    repeats: int = _measured(
        click.IntRange(1, _MAX_REPEATS), "Score with N seeds from --seed on, and print the mean and deviation.", value=1
    )
    weights: str | None = _training_flag("weights")
    verbose: bool = _measured(bool, "Show the cards and the progress.", value=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network is None and self.images is None:
            raise InputError("Missing option '--network'. To score another model's pictures, give --images instead.")
        if self.network is not None and self.images is not None:
            raise InputError("Give --network or --images, not both: the pictures take the place of the generator.")
        if self.seed + self.repeats - 1 > flags.MAX_SEED:
            raise InputError(
                f"--seed {self.seed} with --repeats {self.repeats} passes the last seed, {flags.MAX_SEED}."
            )


@click.command(cls=Command, once=["--data", "--images"])
@options(MetricsSettings, _MEASURED)
@options(CardSettings, CHOOSING)
@option(CardSettings, "batch_gpu", help="At most N images at a time on a card.")
@pass_settings(MetricsSettings, CardSettings)
def _calc_metrics(settings: MetricsSettings, cards: CardSettings) -> int:
    """Compute metrics of a snapshot's G_ema. Each is a line of JSON, which also goes to the snapshot's run folder.

    Given a run folder, it scores all the snapshots that lack a score. With --images it scores a folder or zip of
    pictures against --data instead, and needs as many as the metric draws, for each seed.

    Precision and recall use a VGG16 that was trained apart from NVIDIA's, so they do not compare with published
    figures.

    \b
      python calc_metrics.py --network training-runs/00000-faces
      python calc_metrics.py --network training-runs/00000-faces/network-snapshot-000200.pkl
      python calc_metrics.py --network ffhq.pkl --data ffhq.zip --metrics kid50k_full,pr50k3_full --gpus 4,5
      python calc_metrics.py --network ffhq.pkl --data ffhq.zip --metrics fd_dinov2_small --num-images 2000
      python calc_metrics.py --network training-runs/00000-faces@best --repeats 3
      python calc_metrics.py --images other-model --data faces.zip
    """
    from training.snapshots.sources import snapshot_file

    exit_on_stop_signals()
    request = request_of(cards)
    metrics = parse_metrics(settings.metrics, settings.num_images)
    if not metrics:
        raise InputError(f"--metrics {settings.metrics}: give at least one of {_NAMES}.")
    kind: Literal["snapshot", "run", "pictures"]
    if settings.network is not None:
        source = snapshot_file("--network", settings.network).absolute()
        kind = "run" if os.path.isdir(user_path(settings.network)) else "snapshot"
    elif walking := [metric.name for metric in metrics if metric.walk]:
        raise InputError(f"--images: {walking[0]} is a path length, which needs the generator itself, as --network.")
    else:
        source, kind = Path(os.path.abspath(str(settings.images))), "pictures"

    from training.inference.measuring import Measurement, measure

    seeds = range(settings.seed, settings.seed + settings.repeats)
    measurement = Measurement(source, kind, metrics, seeds, settings.data, settings.mirror, settings.weights)
    return measure(measurement, request, cards.rig, settings.verbose)


def main() -> NoReturn:
    run_command(_calc_metrics, "python calc_metrics.py")
