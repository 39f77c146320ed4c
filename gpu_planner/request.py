"""What the user asks of the planner, checked before any card is looked at."""

import re
from dataclasses import dataclass
from typing import Literal

from dnnlib.errors import InputError

CardName = int | str  # a number, or the start of a UUID
Choice = Literal["auto", "all"] | int | tuple[CardName, ...]

MAX_BATCH = 1 << 16


@dataclass(frozen=True)
class Request:
    gpus: Choice = "auto"  # an int is a count
    master: CardName | None = None
    balance: str = "vram"
    split: tuple[int, ...] | None = None
    max_micro_batch: int | None = None

    @property
    def stated_count(self) -> int | None:
        """How many cards `--gpus` counts or lists."""
        if isinstance(self.gpus, tuple):
            return len(self.gpus)
        return self.gpus if isinstance(self.gpus, int) else None

    def settle_batch(self, batch: int | None) -> int | None:
        """The batch that `--batch` gives or `--batch-split` implies."""
        if self.split is None:
            return batch
        if batch not in (None, sum(self.split)):
            raise InputError(f"--batch-split {spell(self.split)} sums to {sum(self.split)}, but --batch is {batch}.")
        return sum(self.split)


def spell(value: Choice) -> str:
    """A flag's value as it is typed."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def parse_gpus(text: str) -> Choice:
    word = text.strip().lower()
    if word == "auto":
        return "auto"
    if word == "all":
        return "all"
    names = [_card_name(entry) for entry in text.strip().removesuffix(",").split(",")]
    if None in names:
        raise InputError(
            f"--gpus {text}: expected auto, all, a count (3), card numbers (4,5 or 2,) or UUIDs (GPU-3f2a)."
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


def parse_split(text: str) -> tuple[int, ...]:
    shares = tuple(_whole_number(entry) or 0 for entry in text.strip().removesuffix(",").split(","))
    if 0 in shares:
        raise InputError(f"--batch-split {text}: expected a whole number of at least 1 for each card, such as 14,9,9.")
    if sum(shares) > MAX_BATCH:
        raise InputError(f"--batch-split {text}: a batch may be {MAX_BATCH:,} at most.")
    return shares


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text.strip()) else None


def _card_name(text: str) -> CardName | None:
    return text.strip() if re.fullmatch(r"(?i)GPU-[\w.-]+", text.strip()) else _whole_number(text)
