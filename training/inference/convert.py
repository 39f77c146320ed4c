"""Writes a snapshot's networks to a file of another format."""

from pathlib import Path
from typing import Any

import click

from dnnlib.text import printable
from training.inference.outputs import output_file, writing_in
from training.snapshots.export import export
from training.snapshots.reader import load_file


def convert(source: Path, dest: Path, force_fp16: bool) -> None:
    save_as(dest, load_file(source, force_fp16))
    click.echo(f"Wrote {printable(str(dest))}")


def save_as(path: Path, contents: dict[str, Any]) -> None:
    """Writes the networks in the format that the extension names, and keeps any other file of that name."""
    with writing_in(path.parent), output_file(path) as file:
        export(file, path, contents)
