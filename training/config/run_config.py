"""Every setting of a run. A field here is at once a flag of train.py, a key of --config and a keyword of `train`."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import Any

from click import INT, Choice, IntRange

from dnnlib.errors import InputError
from dnnlib.settings import Continuing, Real, check_names, flag_of, section, settings_of
from gpu_planner.plans.request import BATCH_RANGE, CHOOSING, SHARING, CardSettings, request_of
from training.config.augpipe import parse_augpipe, spell_augpipe
from training.config.recipe import FORKS_PRESETS, PRESETS
from training.config.sizes import is_trainable, parse_size, spell_size, why_untrainable

# --max-time is typed with units, as in 1h30m, or as Slurm has it: [DAYS-]HOURS:MINUTES:SECONDS.
_NUMBER = r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)"
_WITH_UNITS = re.compile("".join(rf"(?:{_NUMBER}\s*{unit}\s*)?" for unit in ("d", "h", "m(?:in)?", "s")))
_AS_IN_SLURM = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])")
_UNIT_SECONDS = (86400, 3600, 60, 1)


def limit_seconds(text: str) -> float:
    """Returns the seconds in 90m, 1h30m, 2d, 11:50:00 or 1-12:00:00.

    A bare number and 11:50 are refused, since schedulers differ on what they mean.
    """
    words = text.strip().lower()
    found = _WITH_UNITS.fullmatch(words) or _AS_IN_SLURM.fullmatch(words)
    parts = zip(found.groups(), _UNIT_SECONDS, strict=True) if found else ()
    seconds = sum(float(part or 0) * unit for part, unit in parts)
    if not seconds:
        raise InputError(f"--max-time {text}: expected a time with its unit, such as 90m or 2d, or as in 11:50:00.")
    return seconds


SECTIONS = (  # in the order of --help
    *("The run", CHOOSING, SHARING, "The dataset", "The recipe", "Augmentation", "The networks and their optimisers"),
    *("Continuing and reproducing", "Computing", "Output", "Metrics", "Instead of training"),
)
_run, _cards, _, _data, _recipe, _augment, _nets, _resume, _compute, _output, _metrics, _mode = map(section, SECTIONS)

_COUNT = IntRange(1)
_WHOLE = IntRange(0)
_POSITIVE = Real(0, min_open=True)
_NOT_NEGATIVE = Real(0)
_PROBABILITY = Real(0, 1)
# Steps are counted in 32 bits, and a step may be a single image.
_MAX_KIMG = 4_000_000
_KIMG = Real(0, _MAX_KIMG, min_open=True)
_MAX_WORD_BYTES = 100
_ONLY_IN_A_RUN = ("name", "max_time", "branch", "accept_data_change", "wandb", "patience")


def _dataset_path(text: str) -> str:
    if not text:  # An unset shell variable would otherwise mean the current folder.
        raise InputError("--data is empty. Give a folder or a zip, or drop the flag to use the sample.")
    return text


def _extension_path(text: str) -> str:
    if not text:
        raise InputError("--extend is empty. Give a Python file, or drop the flag.")
    return text


def _resolution(text: str) -> int | str:
    if not is_trainable(*(size := parse_size(text))):
        raise InputError(f"--resolution {text}: {why_untrainable(*size)}.")
    return spell_size(*size)


def _recipe_name(text: str) -> str:
    if text in ("stylegan3-t", "stylegan3-r", "stylegan2-ext"):
        raise InputError(f"--cfg {text} is another kind of network, and only StyleGAN2 is supported.")
    return Choice(["auto", *PRESETS, *FORKS_PRESETS])(text)


def _folder_word(flag: str, text: str) -> str:
    if "/" in text or not text.isprintable() or len(text.encode()) > _MAX_WORD_BYTES:
        raise InputError(
            f"{flag} {text}: a folder name takes up to {_MAX_WORD_BYTES} bytes of visible text, without '/'."
        )
    return text


def _run_name(text: str) -> str:
    if not text.strip() or text.startswith("."):
        raise InputError(f"--name '{text}': a name may not be empty, or begin with a dot.")
    return _folder_word("--name", text)


def _time_limit(text: str) -> str:
    limit_seconds(text)
    return text


def _wandb_project(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", text) or not text.isprintable():
        raise InputError(f"--wandb '{text}': expected PROJECT or TEAM/PROJECT, without any of \\ # ? % :")
    return text


@dataclass(frozen=True, kw_only=True, repr=False)
class RunConfig(CardSettings):
    """What the user has asked for. It is checked when it is made, and holds only values that JSON can.

    A field without a `value=` is None unless it was given. Each states its limits, its help, and its rule when a run is
    continued; `recipe=` names the field of `Recipe` that it sets. The fields that choose cards are inherited.
    """

    data: str | None = _run(
        _dataset_path, "A folder or zip of images. Without it, the built-in sample.", "remembered", metavar="PATH"
    )
    outdir: str = _run(
        str,
        "Where the run folder is made; training-runs by default.",
        "not remembered",
        value="training-runs",
        metavar="DIR",
    )
    name: str | None = _run(
        _run_name,
        "The run is OUTDIR/NAME. The same command starts it or continues it.",
        "not remembered",
        metavar="NAME",
    )
    batch: int | None = _run(
        BATCH_RANGE, "The batch over all cards. By default, the recipe's.", "retunable", recipe="batch"
    )
    batch_start: int | None = _run(
        BATCH_RANGE, "Start with this batch, and double it up to --batch at fixed kimg.", "fixed", recipe="batch_start"
    )
    max_time: str | None = _run(
        _time_limit, "Save and stop within 90m, 11:50:00 or 2d, with status 124.", "not remembered", metavar="TIME"
    )
    rig_device: str | None = _cards(
        ("cpu", "cuda"),
        "Run the simulated GPUs of --rig on the CPU (the default), or on one real card.",
        "not remembered",
    )

    cond: bool | None = _data(bool, "Train on the labels in dataset.json.", "fixed", default=False)
    mirror: bool | None = _data(bool, "Double the dataset with x-flips.", "retunable", default=False)
    mirror_y: bool | None = _data(bool, "Double it with y-flips.", "fixed", default=False, alias="--mirrory")
    alpha: bool | None = _data(
        bool, "Keep transparency, and train on RGBA.", "fixed", default=False, form="optional value", metavar="[BOOL]"
    )
    subset: int | None = _data(_COUNT, "Use only N of the images, chosen by --seed.", "fixed")
    holdout: int | None = _data(
        _COUNT, "Keep N images out of training, and chart the discriminator's score on them.", "fixed"
    )
    resolution: int | str | None = _data(
        _resolution, "Centre-crop and resize the images while loading. N means NxN.", "fixed", metavar="WxH"
    )

    cfg: str | None = _recipe(
        _recipe_name,
        f"The base recipe: auto (the default), {', '.join(PRESETS)} (for the sample), or a fork's, such as 24gb-gpu.",
        "fixed",
        recipe="cfg",
        metavar="NAME",
    )
    kimg: float | None = _recipe(_KIMG, "Train on this many thousand images.", "retunable", recipe="kimg")
    gamma: float | None = _recipe(_NOT_NEGATIVE, "The weight of R1.", "retunable", recipe="gamma")
    pl_weight: float | None = _recipe(
        _NOT_NEGATIVE,
        "The weight of the path-length penalty; 2 in most recipes. 0 turns it off.",
        "retunable",
        recipe="pl_weight",
    )
    style_mixing: float | None = _recipe(
        _PROBABILITY, "The probability of style mixing; 0.9 in most recipes.", "retunable", recipe="mixing"
    )
    seed: int | None = _recipe(
        IntRange(0, 2**32 - 1), "The seed of every random value; 0 by default.", "fixed", recipe="seed"
    )

    extend: str | None = _recipe(
        _extension_path,
        "A Python file with your own losses, augmentation, schedule or dataset. Give it again to continue.",
        "not remembered",
        metavar="FILE",
    )

    aug: str | None = _augment(
        ("ada", "noaug", "fixed"), "Adaptive augmentation (the default), none, or a fixed --p.", "retunable"
    )
    p: float | None = _augment(
        _PROBABILITY, "The probability for --aug fixed; 0.2 by default.", "retunable", recipe="augment_p"
    )
    target: float | None = _augment(
        _PROBABILITY, "ADA's target for the mean sign of real logits; 0.6 by default.", "retunable", recipe="ada_target"
    )
    initstrength: float | None = _augment(
        _PROBABILITY, "The probability that ADA starts from; 0 by default.", "retunable", recipe="augment_p"
    )
    ada_kimg: float | None = _augment(
        _POSITIVE,
        "The kimg in which ADA can move p from 0 to 1; 500 by default, and 100 for transfer learning.",
        "retunable",
        recipe="ada_kimg",
    )
    max_p: float | None = _augment(
        _PROBABILITY, "The highest probability that ADA may reach; 1 by default.", "retunable", recipe="max_p"
    )
    augpipe: str | None = _augment(
        lambda text: spell_augpipe(parse_augpipe(text)),
        "Sets of augmentations, single transforms, or both, as in blit,brightness; bgc by default.",
        "retunable",
        metavar="LIST",
        form="list",
    )
    blur_percent: float | None = _augment(
        Real(0, 100), "Blur what the discriminator sees, fading out over this percentage of the run.", "fixed"
    )

    freezed: int | None = _nets(
        _WHOLE, "Freeze the discriminator's first N layers.", "retunable", recipe="frozen_layers", alias="--freezeD"
    )
    freezem: int | None = _nets(
        _WHOLE, "Freeze the generator's first N mapping layers.", "fixed", recipe="frozen_mapping", alias="--freezeM"
    )
    freezee: bool | None = _nets(
        bool, "Freeze the generator's embedding of labels.", "fixed", recipe="frozen_embedding", alias="--freezeE"
    )
    z_dim: int | None = _nets(IntRange(1, 1 << 13), "The size of z; 512 by default.", "fixed", recipe="latent_dim")
    w_dim: int | None = _nets(IntRange(1, 1 << 13), "The size of w; 512 by default.", "fixed", recipe="w_dim")
    cbase: int | None = _nets(
        IntRange(1, 1 << 20), "The width at resolution r is min(cbase / r, cmax).", "fixed", recipe="channel_base"
    )
    cmax: int | None = _nets(IntRange(1, 1 << 13), "The largest width.", "fixed", recipe="channel_max")
    glr: float | None = _nets(_NOT_NEGATIVE, "The generator's learning rate.", "retunable", recipe="g_lr")
    dlr: float | None = _nets(_NOT_NEGATIVE, "The discriminator's learning rate.", "retunable", recipe="d_lr")
    lrate: float | None = _nets(_NOT_NEGATIVE, "Both learning rates.", "not remembered")
    map_depth: int | None = _nets(IntRange(1, 64), "The mapping network's layers.", "fixed", recipe="mapping_layers")
    mbstd_group: int | None = _nets(_COUNT, "The largest minibatch-stddev group.", "fixed", recipe="group")
    ema_kimg: float | None = _nets(_NOT_NEGATIVE, "The half-life of G_ema.", "retunable", recipe="ema_kimg")
    ema_ramp: float | None = _nets(
        _POSITIVE, "Limit that half-life to this fraction of the images seen so far.", "retunable", recipe="ema_ramp"
    )
    fp32: bool | None = _nets(bool, "Train without mixed precision and its clamps.", "retunable")

    resume: str | None = _resume(
        str,
        "Continue a run folder, or latest. A snapshot, RUN@KIMG, RUN@best, a URL or a name (ffhq256) starts a new "
        "run from those weights.",
        "not remembered",
        metavar="SOURCE",
    )
    branch: bool | None = _resume(
        bool,
        "Go on from --resume RUN or RUN@KIMG in a new folder, and leave RUN as it is.",
        "not remembered",
        form="switch",
    )
    accept_data_change: bool | None = _resume(
        bool, "Continue although images have been added, removed or changed.", "not remembered", form="switch"
    )
    resume_kimg: float | None = _resume(
        Real(0, _MAX_KIMG), "Start a new run's count of images here.", "fixed", default=0, alias="--nkimg"
    )
    keep_checkpoints: int | None = _resume(
        IntRange(2, 10_000),
        "How many checkpoints to keep: the last two, and older ones at growing gaps; 8 by default.",
        "remembered",
        default=8,
    )
    state_minutes: float | None = _resume(
        _POSITIVE, "The longest time between checkpoints; 10 by default.", "remembered", default=10
    )
    restarts: int = _resume(
        _WHOLE, "How often in a day failed ranks are started again; 10 by default.", "not remembered", value=10
    )
    hang_seconds: float | None = _resume(
        _POSITIVE, "Restart after this long without progress. By default 300, or more on a slow rig.", "not remembered"
    )
    deterministic: bool | None = _resume(
        bool, "Be bit-exact on the same hardware, software and plan.", "remembered", form="on/off", default=False
    )
    invariant: bool | None = _resume(
        bool,
        "Be bit-exact on any number of cards of one model too, with any shares. Implies --deterministic.",
        "remembered",
        form="on/off",
        default=False,
    )
    reproduce: str | None = _resume(
        str,
        "Make that run again, up to --kimg, and compare weights. --resume gives its first snapshot, if that has moved.",
        "not remembered",
        metavar="RUN_FOLDER",
    )

    precision: str | None = _compute(
        ("auto", "fp16", "bf16", "fp32", "fp64"),
        "auto suits each card, and is fp32 on the CPU.",
        "remembered",
        default="auto",
    )
    kernels: str | None = _compute(
        ("auto", "on", "off"),
        "If the custom kernels fail, auto falls back to plain PyTorch, and on stops.",
        "remembered",
        default="auto",
    )
    nhwc: bool | None = _compute(bool, "Keep activations channels-last. By default, as suits the card.", "remembered")
    nobench: bool | None = _compute(
        bool, "Turn off cuDNN's autotuning, which saves memory.", "remembered", default=False
    )
    allow_tf32: bool | None = _compute(
        bool, "Let cards that have TF32 use it. By default they do under --precision auto, unless --fp32.", "remembered"
    )
    allow_winograd: bool | None = _compute(
        bool, "Use Winograd's convolutions where they are faster; on by default.", "remembered", default=True
    )
    graphs: bool | None = _compute(
        bool, "Replay each step as graphs, on a card or the CPU. By default, where that is faster.", "remembered"
    )
    workers: int | None = _compute(
        IntRange(1, 256), "The processes that decode images. By default, to suit the machine.", "not remembered"
    )
    in_process: bool | None = _compute(
        bool, "Run the only rank in this process, for a debugger or a profiler.", "not remembered", form="switch"
    )

    tick: float | None = _output(_KIMG, "The kimg between log lines; 4 by default.", "remembered")
    snap: int | None = _output(_COUNT, "The ticks between snapshots; 50 by default, and 1 for demo.", "remembered")
    img_snap: int | None = _output(
        _COUNT, "The ticks between sample grids; by default, half an hour. Every snapshot has one too.", "remembered"
    )
    snap_res: str | None = _output(("1080p", "4k", "8k"), "Fill a screen of that size with each grid.", "fixed")
    keep: int | None = _output(
        _WHOLE, "Keep only the last N snapshots, and the best by each metric. 0 keeps all.", "remembered"
    )
    desc: str | None = _output(
        functools.partial(_folder_word, "--desc"),
        "Text to end the run folder's name with.",
        "not remembered",
        metavar="TEXT",
    )
    wandb: str | None = _output(
        _wandb_project,
        "Also log to this project of Weights & Biases; none stops that.",
        "remembered",
        metavar="PROJECT",
    )

    metrics: str | None = _metrics(
        str,
        "A comma list, or none. With --data and a card, fid50k_full by default.",
        "remembered",
        metavar="LIST",
        form="list",
    )
    num_images: int | None = _metrics(INT, "Quick metrics on N images, under other names.", "remembered", metavar="N")
    patience: int | None = _metrics(
        _WHOLE,
        "Finish after N snapshots in a row without a better score by the first metric. 0 never does.",
        "remembered",
        metavar="N",
    )
    weights: str | None = _metrics(
        str, "Take the metrics' networks from here; download none.", "remembered", metavar="DIR"
    )

    dry_run: bool | None = _mode(
        bool, "Show the settings and the plan, and stop.", "not remembered", form="switch", alias="-n"
    )
    benchmark: bool | None = _mode(
        bool, "Time three 16-step cycles, or --kimg's worth, and write no files.", "not remembered", form="switch"
    )
    self_test: bool | None = _mode(
        bool, "Check this rig in a few minutes, and write a report in --outdir.", "not remembered", form="switch"
    )
    json: bool | None = _mode(
        bool, "Print only the plan (--dry-run) or the timings, as JSON.", "not remembered", form="switch"
    )

    def __new__(cls, **settings: Any) -> "RunConfig":
        check_names(cls, settings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "batch", request_of(self).settle_batch(self.batch))
        if self.lrate is not None:
            if {self.glr, self.dlr} - {None, self.lrate}:
                raise InputError("--lrate sets both --glr and --dlr. Drop it, or them.")
            for name, value in {"glr": self.lrate, "dlr": self.lrate, "lrate": None}.items():
                object.__setattr__(self, name, value)
        if self.invariant:
            if self.deterministic is False:
                raise InputError("--no-deterministic needs --no-invariant too, since --invariant is deterministic.")
            object.__setattr__(self, "deterministic", True)
        if self.rig_device and self.rig is None:
            raise InputError("--rig-device needs --rig.")
        if self.rig_device and self.gpus == "cpu":
            raise InputError("--rig-device has no effect with --gpus cpu. Drop one of them.")
        if self.in_process and self.hang_seconds:
            raise InputError("--hang-seconds has no effect with --in-process, where no launcher watches the rank.")
        if self.self_test:  # The self-test refuses the flags that it has no use for by itself.
            return
        if self.json and trains(self):
            raise InputError("--json needs --dry-run or --benchmark. A run writes its plan as plan.json.")
        if self.reproduce is not None and not trains(self):
            raise InputError("--reproduce runs on one machine, without --dry-run or --benchmark.")
        unused = [flag_of(name) for name in _ONLY_IN_A_RUN if getattr(self, name)]
        if unused and (self.benchmark or self.reproduce is not None):
            raise InputError(
                f"{'--benchmark' if self.benchmark else '--reproduce'} has no use for {', '.join(unused)}."
            )
        if self.benchmark and (self.resume_kimg or self.batch_start):
            raise InputError(f"--benchmark has no use for {'--resume-kimg' if self.resume_kimg else '--batch-start'}.")
        if self.branch and self.resume is None:
            raise InputError("--branch needs --resume RUN, or --resume RUN@KIMG.")
        if self.name and self.resume == "latest" and not self.branch:
            raise InputError("--name continues its own run. Drop --resume latest, or add --branch to start from there.")
        if self.resume is None and self.reproduce is None and self.name is None:  # No earlier run can supply the rest.
            if self.accept_data_change:
                raise InputError("--accept-data-change needs a run to continue: give --resume or --name.")
            check_augmentation(self)

    def __repr__(self) -> str:
        return f"RunConfig({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"


@dataclass(frozen=True)
class ComputeSettings:
    """The precision and kernel settings of a rank. They change the result by rounding only."""

    precision: str = "auto"
    kernels: str = "auto"
    nhwc: bool | None = None  # None means whichever layout suits the card.
    nobench: bool = False
    allow_tf32: bool = False
    deterministic: bool = False
    invariant: bool = False
    allow_winograd: bool = True
    graphs: bool | None = None  # None leaves it to the trial.

    @classmethod
    def of(cls, config: RunConfig, mixed_precision: bool) -> "ComputeSettings":
        names = [field.name for field in dataclasses.fields(cls)]
        usual: dict[str, Any] = {"allow_tf32": config.precision in (None, "auto") and mixed_precision}
        return cls(**usual | {name: value for name, value in given(config).items() if name in names})


def config_of(settings: dict[str, Any]) -> RunConfig:
    """Returns the RunConfig of settings that a user has typed.

    A setting counts as given only if it differs from its default. So a typed default outdir gets a leading "./".
    """
    typed_outdir: dict[str, Any] = (
        {"outdir": f"./{RunConfig.outdir}"} if settings.get("outdir") == RunConfig.outdir else {}
    )
    return RunConfig(**settings | typed_outdir)


def given(config: RunConfig) -> dict[str, Any]:
    """Returns the settings that differ from those of `RunConfig()`, by name."""
    values = {field: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {field.name: value for field, value in values.items() if value != field.default}


def names_that_are(*rules: Continuing) -> list[str]:
    """Returns the names of the settings whose rule for a continued run is one of `rules`."""
    return [name for name, setting in settings_of(RunConfig).items() if setting.continuing in rules]


def trains(config: RunConfig) -> bool:
    """Says whether the command writes a run folder."""
    return not (config.dry_run or config.benchmark or config.self_test)


def check_augmentation(config: RunConfig) -> None:
    if config.augpipe and config.aug == "noaug":
        raise InputError("--augpipe has no effect with --aug noaug. Drop one of them.")
    is_ada = config.aug in (None, "ada")
    if is_ada and config.max_p is not None and (config.initstrength or 0) > config.max_p:
        raise InputError(f"--initstrength {config.initstrength:g} is above --max-p {config.max_p:g}.")


def for_augmentation(config: RunConfig, mode: str) -> tuple[RunConfig, list[str]]:
    """Drops the settings that do not apply under that --aug, as the forks do. Returns a warning for each."""
    modes = {"p": ["fixed"], "target": ["ada"], "ada_kimg": ["ada"], "max_p": ["ada"], "initstrength": ["ada", "fixed"]}
    unused = [name for name in modes if mode not in modes[name] and getattr(config, name) is not None]
    warnings = [
        f"Warning: {flag_of(name)} has no effect with --aug {mode}. It needs --aug {modes[name][0]}." for name in unused
    ]
    changes: dict[str, Any] = dict.fromkeys(unused)
    if mode == "fixed" and config.initstrength is not None:
        if config.p not in (None, config.initstrength):
            warnings.append("Warning: --initstrength overrides --p.")
        changes |= {"p": config.initstrength, "initstrength": None}
    return dataclasses.replace(config, **changes), warnings
