"""The flags of train.py, and those for metrics that calc_metrics.py shares."""

import math
from collections.abc import Callable
from typing import Any

import click

from dnnlib.commands import heading, stacked
from dnnlib.files import user_path
from gpu_planner.flags import BATCH_RANGE, choosing_options, sharing_options
from training.augment.transforms import PIPES
from training.recipe import RECIPE_NAMES


class _Real(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):  # NaN passes every range
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def _flag(name: str, kind: Any, text: str, default: Any = None, metavar: str | None = None) -> Callable[[Any], Any]:
    """Booleans take a value, as in NVIDIA's trainer: --mirror=1, --cond true."""
    metavar = metavar or {click.IntRange: "N", _Real: "X"}.get(type(kind), "BOOL" if kind is bool else None)
    kind = click.Choice(kind) if isinstance(kind, tuple) else kind
    return click.option(name, type=kind, help=text, default=False if kind is bool else default, metavar=metavar)


scoring_options = stacked(
    click.option("--num-images", type=int, metavar="N", help="Quick metrics on N images, under other names."),
    click.option("--weights", metavar="DIR", help="Take the metrics' networks from here; download none."),
)

_KIMG = _Real(0, 4_000_000, min_open=True)  # steps are counted in 32 bits
_POSITIVE, _NOT_NEGATIVE, _SHARE, _COUNT = _Real(0, min_open=True), _Real(0), _Real(0, 1), click.IntRange(1)

training_options = stacked(
    heading("The run"),
    _flag("--data", str, "A folder or zip of images. Without it, the built-in sample.", metavar="PATH"),
    _flag("--outdir", user_path, "Where the run folder is made; training-runs by default.", "training-runs", "DIR"),
    _flag("--batch", BATCH_RANGE, "The batch over all cards. By default, the recipe's."),
    choosing_options,
    _flag("--rig-device", ("cpu", "cuda"), "Run the stand-ins of --rig on the CPU (the default), or on one real card."),
    sharing_options,
    heading("The dataset"),
    _flag("--cond", bool, "Train on the labels in dataset.json."),
    _flag("--mirror", bool, "Double the dataset with x-flips."),
    _flag("--subset", _COUNT, "Use only N of the images, chosen by --seed."),
    _flag("--resolution", _COUNT, "Centre-crop and resize the images to N x N while loading."),
    heading("The recipe"),
    _flag("--cfg", RECIPE_NAMES, "The base recipe: auto by default, and demo for the sample."),
    _flag("--kimg", _KIMG, "Train on this many thousand images."),
    _flag("--gamma", _NOT_NEGATIVE, "The weight of R1."),
    _flag("--seed", click.IntRange(0, 2**32 - 1), "The seed of every random value; 0 by default.", 0),
    heading("Augmentation"),
    _flag("--aug", ("ada", "noaug", "fixed"), "Adaptive augmentation (the default), none, or a fixed --p."),
    _flag("--p", _SHARE, "The probability for --aug fixed."),
    _flag("--target", _SHARE, "ADA's target for the mean sign of real logits; 0.6 by default."),
    _flag("--augpipe", tuple(PIPES), "The set of augmentations; bgc by default."),
    heading("The networks and their optimisers"),
    _flag("--freezed", click.IntRange(0), "Freeze the discriminator's first N layers."),
    _flag("--cbase", click.IntRange(1, 1 << 20), "The width at resolution r is min(cbase / r, cmax)."),
    _flag("--cmax", click.IntRange(1, 1 << 13), "The largest width."),
    _flag("--glr", _NOT_NEGATIVE, "The generator's learning rate."),
    _flag("--dlr", _NOT_NEGATIVE, "The discriminator's learning rate."),
    _flag("--map-depth", click.IntRange(1, 64), "The mapping network's layers."),
    _flag("--mbstd-group", _COUNT, "The largest minibatch-stddev group."),
    _flag("--ema-kimg", _NOT_NEGATIVE, "The half-life of G_ema."),
    _flag("--fp32", bool, "Train without mixed precision and its clamps."),
    heading("Continuing and reproducing"),
    _flag(
        "--resume",
        str,
        "Continue a run folder, or latest. A snapshot, URL or name (ffhq256) starts a new run from its weights.",
        metavar="SOURCE",
    ),
    _flag("--state-minutes", _POSITIVE, "The longest time between states to continue from; 10 by default.", 10),
    _flag("--restarts", click.IntRange(0), "How often in a day failed ranks are started again; 10 by default.", 10),
    _flag("--hang-seconds", _POSITIVE, "So long without progress is a hang. By default 300, or more on a slow rig."),
    click.option("--deterministic/--no-deterministic", help="Be bit-exact on the same hardware, software and plan."),
    _flag("--reproduce", user_path, "Make that run again, up to --kimg, and compare weights.", metavar="RUN_FOLDER"),
    heading("Computing"),
    _flag(
        "--precision", ("auto", "fp16", "bf16", "fp32", "fp64"), "auto suits each card, and is fp32 on the CPU.", "auto"
    ),
    _flag("--kernels", ("auto", "on", "off"), "auto falls back to plain PyTorch where on would fail.", "auto"),
    click.option(
        "--nhwc", type=bool, metavar="BOOL", help="Keep activations channels-last. By default, as suits the card."
    ),
    _flag("--nobench", bool, "Turn off cuDNN's autotuning, which saves memory."),
    _flag("--allow-tf32", bool, "Let cards that have TF32 use it."),
    _flag("--workers", click.IntRange(1, 256), "The processes that decode images. By default, to suit the machine."),
    heading("Output"),
    _flag("--tick", _KIMG, "The kimg between log lines; 4 by default."),
    _flag("--snap", _COUNT, "The ticks between snapshots; 50 by default, and 1 for demo."),
    _flag("--keep", click.IntRange(0), "Keep only the last N snapshots, and the best by each metric. 0 keeps all."),
    _flag("--desc", str, "Text to end the run folder's name with.", metavar="TEXT"),
    heading("Metrics"),
    _flag("--metrics", str, "A comma list, or none. With --data and a card, fid50k_full by default.", metavar="LIST"),
    scoring_options,
    heading("Instead of training"),
    click.option("-n", "--dry-run", is_flag=True, help="Show the settings and the plan, and stop."),
    click.option("--benchmark", is_flag=True, help="Time three 16-step cycles, or --kimg's worth, and write no files."),
    click.option("--self-test", is_flag=True, help="Check this rig in a few minutes, and write a report in --outdir."),
    click.option("--json", "as_json", is_flag=True, help="Print only the plan (--dry-run) or the timings, as JSON."),
)
