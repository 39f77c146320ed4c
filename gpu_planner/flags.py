"""The settings that choose cards and share a batch, as fields and as flags. Every command that plans has them."""

import math
from dataclasses import dataclass
from typing import Any

import click

from dnnlib.settings import check_values, option, options, section, settings_of
from gpu_planner.request import (
    BALANCES,
    MAX_BATCH,
    Request,
    parse_gpus,
    parse_master,
    parse_seconds,
    parse_size,
    parse_split,
    spell,
    spell_gpus,
)

BATCH_RANGE = click.IntRange(1, MAX_BATCH)
CHOOSING = "Choosing cards"
SHARING = "Sharing the batch"

_MAX_WINDOW_SECONDS = 3600
_choosing = section(CHOOSING)
_sharing = section(SHARING)


def _gpus(text: str) -> int | str:
    choice = parse_gpus(text)
    return choice if isinstance(choice, int) else spell_gpus(choice)


def _master(text: str) -> int | str:
    name = parse_master(text)
    return "auto" if name is None else name


def _size(text: str) -> str:
    parse_size(text)
    return text


def _wait(text: str) -> bool | float:
    """Parses --wait into seconds or a bool. True means waiting for ever."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    seconds = parse_seconds("--wait", text, math.inf)
    return True if seconds == math.inf else seconds


def _window(text: str) -> float:
    return parse_seconds("--load-window", text, _MAX_WINDOW_SECONDS)


def _split(text: str) -> str:
    return spell(parse_split(text))


@dataclass(frozen=True, kw_only=True)
class CardSettings:
    """The settings that choose cards and share the batch. Each is None unless given, and is checked on creation."""

    gpus: int | str | None = _choosing(
        _gpus,
        "auto (every free card; the default), all, cpu, a count (3), card numbers (4,5 or 2,) or UUIDs (GPU-3f2a). "
        "With 2:6 or 2:, training takes more as they come free.",
        "afresh",
        metavar="CARDS",
        form="list",
    )
    master_gpu: int | str | None = _choosing(
        _master, "Rank 0: auto (most memory; the default), a number or a UUID.", "afresh", metavar="CARD"
    )
    min_free: str | None = _choosing(
        _size, "The free memory that makes a card usable, such as 10GiB.", "afresh", metavar="SIZE"
    )
    wait: bool | float | None = _choosing(
        _wait,
        "Wait for the cards instead of failing; for ever, or for so long.",
        "afresh",
        metavar="[SECONDS]",
        form="optional value",
    )
    share_gpus: bool | None = _choosing(bool, "Use cards that another run has claimed, too.", "afresh", form="switch")
    load_window: float | None = _choosing(
        _window,
        "Watch load and memory for so long. By default, take the driver's history of the last 10 s.",
        "afresh",
        metavar="SECONDS",
    )
    rig: str | None = _choosing(
        str,
        "Simulated GPUs: p40,7xp100 or 2x24gb,16gb, a JSON file, or `nvidia-smi -q -x` output.",
        "afresh",
        metavar="SPEC",
        form="list",
    )

    balance: str | None = _sharing(
        BALANCES, "Share the real images by memory (the default), by speed, or equally.", "remembered"
    )
    balance_fakes: bool | None = _sharing(
        bool,
        "Generate each pass's fakes on the cards that would otherwise wait. On by default, except under "
        "--balance even or --batch-split.",
        "remembered",
    )
    batch_split: str | None = _sharing(
        _split, "Shares by hand, in rank order. Implies --batch.", "afresh", metavar="N,N,...", form="list"
    )
    batch_gpu: int | None = _sharing(
        BATCH_RANGE, "The largest micro-batch. A card with a larger share accumulates gradients.", "afresh"
    )

    def __post_init__(self) -> None:
        check_values(self)


choosing_options = options(CardSettings, CHOOSING)
sharing_options = options(CardSettings, SHARING)
rig_option = option(CardSettings, "rig")
window_option = option(
    CardSettings, "load_window", callback=lambda _, __, text: None if text is None else _window(text)
)


def request_of(settings: CardSettings) -> Request:
    return Request(
        gpus=parse_gpus(str(settings.gpus or "auto")),
        master=None if settings.master_gpu is None else parse_master(str(settings.master_gpu)),
        balance=settings.balance or "vram",
        balance_fakes=settings.balance_fakes,
        split=parse_split(settings.batch_split) if settings.batch_split else None,
        max_micro_batch=settings.batch_gpu,
        min_free_mib=parse_size(settings.min_free) if settings.min_free else None,
        wait=math.inf if settings.wait is True else settings.wait or 0,
        share_gpus=bool(settings.share_gpus),
        load_window=settings.load_window,
    )


def take_request(flags: dict[str, Any]) -> Request:
    """Removes the flags of CardSettings, all but `--rig`, from `flags`, and returns the Request that they make."""
    names = [name for name in settings_of(CardSettings) if name != "rig" and name in flags]
    return request_of(CardSettings(**{name: flags.pop(name) for name in names}))
