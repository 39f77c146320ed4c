"""Writes a snapshot's networks to a file of another format."""

from pathlib import Path
from typing import Any

import click

from dnnlib.errors import InputError
from dnnlib.text import printable
from training.inference.outputs import output_file, writing_in
from training.snapshots.export import export, generator_alone
from training.snapshots.reader import load_file


def convert(source: Path, dest: Path, force_fp16: bool, only: str | None) -> None:
    """`only` is the key of the one generator to keep, or None to keep everything."""
    contents = load_file(source, force_fp16)
    if only:
        if contents.get(only) is None:
            advice = "Its only generator is G_ema." if contents.get("G_ema") else "It has no generator at all."
            raise InputError(f"--only {only}: {source} has no {only}. {advice}")
        contents = generator_alone(contents, only)
    save_as(dest, contents)
    report_written(dest, contents)


def report_written(path: Path, contents: dict[str, Any]) -> None:
    click.echo(f"Wrote {printable(str(path))}")
    if contents.get("D") is None and path.suffix.lower() != ".onnx":
        click.echo("It has no discriminator, so training from it would start with a new one.")


def save_as(path: Path, contents: dict[str, Any]) -> None:
    """Writes the networks in the format that the extension names, and keeps any other file of that name."""
    with writing_in(path.parent), output_file(path) as file:
        export(file, path, contents)
