"""Cuts a run folder's logs back to a state, so that the ticks that are trained again appear once."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnlib.files import atomic_write, remove_unfinished
from training.records.run_folder import LOG_NAME
from training.records.state_file import STATE_NAME, state_files

STATS_NAME = "stats.jsonl"

_TICK = re.compile(rb"^tick ([0-9]+)  .*\n(?:  by rank .*\n)?", re.MULTILINE)


def rewind(folder: Path, step: int, tick: int, kimg: float) -> None:
    """`tick` is the next to be logged. Warnings stay in the log, and later snapshots until they are replaced."""
    remove_unfinished(folder)
    for path in state_files(folder):
        if (match := STATE_NAME.fullmatch(path.name)) and int(match[1]) > step:
            path.replace(path.with_suffix(".damaged"))  # or it would count as one of the last two
    _rewrite(folder / LOG_NAME, lambda text: _TICK.sub(lambda found: found[0] * (int(found[1]) < tick), text))
    _rewrite(folder / STATS_NAME, _keeping(lambda record: record["Progress/tick"]["mean"] < tick))
    for path in folder.glob("metric-*.jsonl"):
        _rewrite(path, _keeping(lambda record: record.get("kimg", 0) <= kimg))


def records(text: bytes) -> list[tuple[bytes, dict[str, Any]]]:
    """The whole lines of a .jsonl file, each with what it says. A power cut may leave a broken one."""
    found = []
    for line in text.splitlines():
        with suppress(ValueError, TypeError):
            found.append((line, dict(json.loads(line))))
    return found


def _keeping(wanted: Callable[[dict[str, Any]], bool]) -> Callable[[bytes], bytes]:
    return lambda text: b"".join(line + b"\n" for line, record in records(text) if wanted(record))


def _rewrite(path: Path, change: Callable[[bytes], bytes]) -> None:
    if path.exists() and (new := change(old := path.read_bytes())) != old:
        with atomic_write(path) as file:
            file.write(new)
