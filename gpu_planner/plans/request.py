"""What the user asks of the planner, checked before any card is looked at.

`CardSettings` has the flags as they were given, and every command that plans includes them. `request_of` parses them
into a `Request`, which is what the planner works from.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import click

from dnnlib.errors import InputError
from dnnlib.settings import check_values, section
from gpu_planner.cards.card import Card, gib

# A card is named by its number, or by the start of its UUID.
CardName = int | str

MAX_BATCH = 1 << 16
BALANCES = ("vram", "speed", "even")

BATCH_RANGE = click.IntRange(1, MAX_BATCH)
CHOOSING = "Choosing cards"
SHARING = "Sharing the batch"

_MAX_WINDOW_SECONDS = 3600
_choosing = section(CHOOSING)
_sharing = section(SHARING)


@dataclass(frozen=True)
class Span:
    """A range of card counts, such as `--gpus 2:6`: at least so many, and more as they come free."""

    least: int
    most: int | None

    def __str__(self) -> str:
        return f"{self.least}:{self.most or ''}"


Choice = Literal["auto", "all", "cpu"] | int | Span | tuple[CardName, ...]


@dataclass(frozen=True)
class Request:
    """The parsed settings that choose the cards and share the batch."""

    # An int is a count of cards, and a tuple names them.
    gpus: Choice = "auto"
    # This limits the number of cards that "auto" takes.
    at_most: int | None = None
    master: CardName | None = None
    balance: str = "vram"
    # With None, `frees_fakes` chooses the default.
    balance_fakes: bool | None = None
    split: tuple[int, ...] | None = None
    # Together with `split`, this fixes the shares of the fakes too, as when an earlier run is reproduced.
    fakes_split: Mapping[str, tuple[int, ...]] | None = None
    max_micro_batch: int | None = None
    min_free_mib: int | None = None
    # This and `load_window` are in seconds.
    wait: float = 0
    share_gpus: bool = False
    load_window: float | None = None
    # A job may derive its batch from --gpus or --batch-split. Advice to change those must then add this --batch.
    derived_batch: int | None = None

    def __post_init__(self) -> None:
        if self.gpus == "cpu" and (self.master is not None or self.min_free_mib):
            raise InputError(
                f"--gpus cpu uses no card, so drop {'--min-free' if self.min_free_mib else '--master-gpu'}."
            )
        if isinstance(self.gpus, Span) and self.split:
            raise InputError(f"--batch-split fixes the number of cards, which --gpus {self.gpus} leaves open.")

    def obstacle(self, card: Card) -> str | None:
        """Returns why the card is not free for this request, or None if it is."""
        if card.problem or (card.claim and not self.share_gpus):
            return card.obstacle
        if card.waiters:
            return card.reservation
        if self.min_free_mib is None:
            return card.busyness
        if card.free_mib < self.min_free_mib:
            return f"short of memory: {gib(card.free_mib)} GiB free, and --min-free is {gib(self.min_free_mib)}"
        return None

    @property
    def card_flags(self) -> str:
        """The flags that say which cards will do."""
        master = "" if self.master is None else f" --master-gpu {self.master}"
        min_free = f" --min-free {gib(self.min_free_mib)}GiB" if self.min_free_mib else ""
        return f"--gpus {spell_gpus(self.gpus)}{master}{min_free}{' --share-gpus' if self.share_gpus else ''}"

    @property
    def frees_reals(self) -> bool:
        """Whether the reals are shared by speed."""
        return self.balance == "speed" and not self.split

    @property
    def frees_fakes(self) -> bool:
        """Whether each pass's fakes go where they shorten the step. Otherwise they are shared as the reals are."""
        if self.balance_fakes is None:
            return self.balance != "even" and not self.split
        return self.balance_fakes

    @property
    def same_batch(self) -> str:
        """The flag, after a space, that keeps the batch as it is when the cards change, or "" if none is needed."""
        return f" --batch {self.derived_batch}" if self.derived_batch else ""

    @property
    def stated_count(self) -> int | None:
        """The number of cards that `--gpus` counts or lists, or None for a word or a span."""
        if isinstance(self.gpus, tuple):
            return len(self.gpus)
        return self.gpus if isinstance(self.gpus, int) else None

    @property
    def least_cards(self) -> int:
        """How many cards the run must get. Only a count or a span insists on several."""
        return self.gpus.least if isinstance(self.gpus, Span) else self.gpus if isinstance(self.gpus, int) else 1

    @property
    def most_cards(self) -> int | None:
        if isinstance(self.gpus, Span):
            return self.gpus.most
        return self.gpus if isinstance(self.gpus, int) else self.at_most

    def settle_batch(self, batch: int | None) -> int | None:
        """Returns the batch that `--batch` gives or `--batch-split` implies, and refuses a contradiction."""
        if self.split is None:
            return batch
        if batch not in (None, sum(self.split)):
            raise InputError(f"--batch-split {spell(self.split)} sums to {sum(self.split)}, but --batch is {batch}.")
        return sum(self.split)


def spell(value: Choice) -> str:
    """Returns a flag's value as it is typed."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def spell_gpus(choice: Choice) -> str:
    """Like `spell`, with the comma that tells one card's number from a count."""
    is_one_number = isinstance(choice, tuple) and len(choice) == 1 and isinstance(choice[0], int)
    return f"{spell(choice)}," if is_one_number else spell(choice)


def parse_gpus(text: str) -> Choice:
    word = text.strip().lower()
    if word == "auto":
        return "auto"
    if word == "all":
        return "all"
    if word == "cpu":
        return "cpu"
    if span := re.fullmatch(r"([0-9]{1,9})\s*:\s*([0-9]{0,9})", word):
        least, most = int(span[1]), int(span[2]) if span[2] else None
        if least < 1 or (most is not None and most < least):
            raise InputError(f"--gpus {text}: expected the least and the most cards, from 1 up, as in 2:6 or 2:")
        return Span(least, most)
    names = [_card_name(entry) for entry in text.strip().removesuffix(",").split(",")]
    if None in names:
        raise InputError(
            f"--gpus {text}: expected auto, all, cpu, a count (3), a span (2:6 or 2:), card numbers (4,5 or 2,) "
            "or UUIDs (GPU-3f2a)."
        )
    if "," not in text and isinstance(names[0], int):
        if names[0] == 0:
            raise InputError("--gpus 0: a lone number counts cards. For card 0 add a comma: --gpus 0,")
        return names[0]
    return tuple(name for name in names if name is not None)


def parse_master(text: str) -> CardName | None:
    name = _card_name(text)
    if name is None and text.strip().lower() != "auto":
        raise InputError(f"--master-gpu {text}: expected auto, a card's number (2) or its UUID (GPU-3f2a).")
    return name


def parse_card(text: str) -> CardName:
    if (name := _card_name(text.removesuffix(","))) is None:
        raise InputError(f"'{text}': expected a card's number (2) or its UUID (GPU-3f2a).")
    return name


def parse_split(text: str) -> tuple[int, ...]:
    shares = tuple(_whole_number(entry) or 0 for entry in text.strip().removesuffix(",").split(","))
    if 0 in shares:
        raise InputError(f"--batch-split {text}: expected a whole number of at least 1 for each card, such as 14,9,9.")
    if sum(shares) > MAX_BATCH:
        raise InputError(f"--batch-split {text}: a batch may be {MAX_BATCH:,} at most.")
    return shares


def parse_size(text: str) -> int:
    """Parses a size such as 10GiB into MiB. GB is taken as GiB, as it is on a card's box."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*([mgt])(?:i?b)?", text.strip().lower())
    if not match:
        raise InputError(f"--min-free {text}: expected a size with its unit, such as 10GiB or 500MiB.")
    return round(float(match[1]) * 1024 ** "mgt".index(match[2]))


def parse_seconds(flag: str, text: str, limit: float) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= limit:
        bound = "" if limit == float("inf") else f", {limit:g} at most"
        raise InputError(f"{flag} {text}: expected a number of seconds{bound}.")
    return seconds


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text.strip()) else None


def _card_name(text: str) -> CardName | None:
    return text.strip() if re.fullmatch(r"(?i)GPU-[\w.-]+", text.strip()) else _whole_number(text)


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
        "not remembered",
        metavar="CARDS",
        form="list",
    )
    master_gpu: int | str | None = _choosing(
        _master, "Rank 0: auto (most memory; the default), a number or a UUID.", "not remembered", metavar="CARD"
    )
    min_free: str | None = _choosing(
        _size, "The free memory that makes a card usable, such as 10GiB.", "not remembered", metavar="SIZE"
    )
    wait: bool | float | None = _choosing(
        _wait,
        "Wait for the cards instead of failing; for ever, or for so long.",
        "not remembered",
        metavar="[SECONDS]",
        form="optional value",
    )
    share_gpus: bool | None = _choosing(
        bool, "Use cards that another run has claimed, too.", "not remembered", form="switch"
    )
    load_window: float | None = _choosing(
        _window,
        "Watch load and memory for so long. By default, take the driver's history of the last 10 s.",
        "not remembered",
        metavar="SECONDS",
    )
    rig: str | None = _choosing(
        str,
        "Simulated GPUs: p40,7xp100 or 2x24gb,16gb, a JSON file, or `nvidia-smi -q -x` output.",
        "not remembered",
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
        _split, "Shares by hand, in rank order. Implies --batch.", "not remembered", metavar="N,N,...", form="list"
    )
    batch_gpu: int | None = _sharing(
        BATCH_RANGE, "The largest micro-batch. A card with a larger share accumulates gradients.", "not remembered"
    )

    def __post_init__(self) -> None:
        check_values(self)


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
