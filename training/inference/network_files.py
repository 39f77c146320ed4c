"""Snapshots as the commands read them."""

import logging
from pathlib import Path
from typing import Any, BinaryIO

from dnnlib.errors import InputError
from torch_utils.snapshots.reader import read_snapshot
from training.networks.generator import Generator
from training.snapshots.restore import with_fp16

_log = logging.getLogger(__name__)


def load_snapshot(file: BinaryIO, name: str, force_fp16: bool = False) -> dict[str, Any]:
    contents = read_snapshot(file, name, _log.warning)
    changed = [key for key in ("G", "D", "G_ema") if force_fp16 and contents.get(key) is not None]
    return contents | {key: with_fp16(contents[key]) for key in changed}


def load_file(path: Path, force_fp16: bool = False) -> dict[str, Any]:
    """Loads only a snapshot's networks, `labels` and `training_set_kwargs`, since all else in it is unchecked."""
    try:
        with path.open("rb") as file:
            contents = load_snapshot(file, str(path), force_fp16)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return {
        key: contents[key]
        for key in ("training_set_kwargs", "G", "D", "G_ema", "augment_pipe", "labels")
        if key in contents
    }


def generator_of(contents: dict[str, Any], name: object) -> Generator:
    """Returns the generator to draw with."""
    if (G := contents.get("G_ema")) is None:
        raise InputError(f"{name} holds no generator.")
    return G
