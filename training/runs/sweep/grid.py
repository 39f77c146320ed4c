"""Reads a sweep's flags into the settings of its runs, and names those."""

import csv
import hashlib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from dnnlib.errors import InputError
from dnnlib.settings import flag_of, read_value, setting_named, settings_of, whole_numbers
from training.config.command_line import parse_train_flags
from training.config.config_file import overlaid
from training.config.run_config import RunConfig

MAX_RUNS = 1000

_MAX_SEED = 2**32 - 1
# A run's name may have 100 bytes, of which the seed takes up to 15.
_MAX_STEM_BYTES = 85
_MAX_VALUE_CHARACTERS = 24
_OWN_FLAGS = ("--vary", "--seeds", "--jobs")
_PATHS = ("data", "extend", "resume", "weights")
_NOT_IN_A_SWEEP = ("benchmark", "self_test", "reproduce", "json", "in_process")
_THE_SAME_FOR_ALL = ("outdir", "name", "max_time", "wait", "dry_run", "branch", *_NOT_IN_A_SWEEP)


@dataclass(frozen=True)
class Grid:
    """The settings that all runs share, the values of those that vary, and the seeds, which are empty unless given."""

    shared: dict[str, Any]
    varied: dict[str, list[Any]]
    seeds: list[int]

    def combinations(self) -> list[dict[str, Any]]:
        return [dict(zip(self.varied, values, strict=True)) for values in itertools.product(*self.varied.values())]

    def name(self, combination: Mapping[str, Any], seed: int) -> str:
        """Returns a run's name, such as aug_ada-gamma1-seed0.

        It depends on the run's own values alone, and neither on how they were spelled nor on the order of the flags, so
        that a command with more values finds the runs of an earlier one.
        """
        prefix = [self.shared["name"]] if self.shared.get("name") else []
        stem = "-".join([*prefix, *(_word(name, combination[name]) for name in sorted(combination))])
        if len(stem.encode()) > _MAX_STEM_BYTES:
            stem = f"{stem.encode()[: _MAX_STEM_BYTES - 9].decode(errors='ignore')}_{_digest(stem)}"
        return f"{stem}-seed{seed}" if stem else f"seed{seed}"


def read_grid(outdir: str | None, vary: Sequence[str], seeds: str | None, flags: Sequence[str]) -> Grid:
    """Reads the sweep's flags and those of train.py. As flags do, a varied setting overrules a file of settings."""
    if misplaced := [word for word in flags if word.partition("=")[0] in _OWN_FLAGS]:
        raise InputError(f"{misplaced[0]} is a flag of the sweep, so it goes before the --.")
    if flags and not flags[0].startswith("-"):
        raise InputError(
            f"Unexpected '{flags[0]}'. Lists have commas and no spaces, as in --seeds 0,1,2, each setting has a --vary "
            "of its own, and only the flags of train.py follow the --."
        )
    typed = parse_train_flags(flags)
    varied: dict[str, list[Any]] = {}
    for text in vary:
        name, values = _read_vary(text)
        if name in varied:
            raise InputError(f"--vary {name} is given twice. List all its values in one.")
        if name in typed:
            raise InputError(f"{flag_of(name)} is varied, and is among the train flags too. Drop it there.")
        varied[name] = values
    if outdir is not None:
        typed["outdir"] = outdir
    if typed.get("outdir") == "":
        raise InputError("--outdir is empty.")
    if seeds is not None and "seed" in typed:
        raise InputError("--seeds gives each run its seed, so drop --seed.")
    file = typed.pop("config", None)
    shared = overlaid(file, typed | varied) if file else typed
    shared = {name: value for name, value in shared.items() if name not in varied}
    if refused := [name for name in _NOT_IN_A_SWEEP if shared.get(name)]:
        raise InputError(f"A sweep cannot take {flag_of(refused[0])}. Run train.py with it.")
    # A run's own config.toml may have any --wait, and that is overruled.
    if typed.get("wait", "true") != "true":
        raise InputError("A sweep's runs wait for their cards for as long as it takes. --max-time limits the sweep.")
    if "latest" in varied.get("resume", [shared.get("resume")]):
        raise InputError("--resume latest has no use in a sweep, since the same command continues its runs.")
    if seeds is not None and shared.get("branch"):
        raise InputError("A branch keeps the seed of its parent, so drop --seeds.")
    grid = Grid(shared, varied, [] if seeds is None else _read_seeds(seeds))
    if (count := math.prod(map(len, varied.values())) * max(len(grid.seeds), 1)) > MAX_RUNS:
        raise InputError(f"A sweep may have {MAX_RUNS:,} runs at most, and this one would have {count:,}.")
    return grid


def _read_vary(text: str) -> tuple[str, list[Any]]:
    word, _, listed = text.partition("=")
    if not word or not listed.strip():
        raise InputError(f"--vary {text}: expected a setting and its values, as in --vary gamma=1,5.")
    try:
        name = setting_named(RunConfig, word)
        if name == "seed":
            raise InputError("Give the seeds with --seeds.")
        if name in _THE_SAME_FOR_ALL:
            raise InputError(f"{flag_of(name)} cannot be varied.")
        texts = [each.strip() for each in next(csv.reader([listed], skipinitialspace=True, strict=True))]
        # A last comma is harmless, except in --gpus, where it makes a count into a card's number.
        if not texts[-1] and name != "gpus":
            texts.pop()
        if "" in texts:
            raise InputError(
                'A value is empty. One that has a comma goes in double quotes, as in \'gpus="0,1","2,3"\'.'
            )
        values = [read_value(name, settings_of(RunConfig)[name], each) for each in texts]
        if repeated := _repeated([_word(name, value) for value in values]):
            raise InputError(f"Two of the values mean the same run, {repeated}.")
    except csv.Error as error:
        raise InputError(f"--vary {word}: the values cannot be read as a comma list: {error}.") from None
    except InputError as error:
        raise InputError(f"--vary {word}: {error}") from None
    return name, values


def _read_seeds(text: str) -> list[int]:
    try:
        seeds = whole_numbers(text, _MAX_SEED, MAX_RUNS)
    except click.BadParameter as error:
        raise InputError(f"Invalid value for '--seeds': {error.message}") from None
    if repeated := _repeated(list(map(str, seeds))):
        raise InputError(f"--seeds has {repeated} twice.")
    return seeds


def _repeated(words: Sequence[str]) -> str | None:
    return next((word for word, count in Counter(words).items() if count > 1), None)


def _word(name: str, value: Any) -> str:
    """Returns a setting's part of a name, in characters that no shell or file system minds.

    Where that loses something of the value, a digest of it is added, so that different values keep different names.
    """
    if isinstance(value, int | float):
        # Adding 0 turns True into 1, and -0.0 into 0.0.
        return name + repr(value + 0).removesuffix(".0").replace("+", "")
    text = os.path.normpath(value) if name in _PATHS else value
    safe = re.sub(r"[^a-z0-9._-]+", "_", os.path.basename(text).lower())[:_MAX_VALUE_CHARACTERS]
    return f"{name}_{safe}" if safe == text else f"{name}_{safe}_{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]
