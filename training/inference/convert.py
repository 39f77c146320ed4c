"""Converts a snapshot to another format."""

from pathlib import Path
from typing import Any

from training.inference.outputs import output_file, writing_in
from training.snapshots.export import export


def save_as(path: Path, contents: dict[str, Any]) -> None:
    """Writes the networks in the format that the extension names, and keeps any other file of that name."""
    with writing_in(path.parent), output_file(path) as file:
        export(file, path, contents)
