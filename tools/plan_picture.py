"""Draws the README's picture of a plan, from the output of a dry run."""

import html
import io
import re
import subprocess
import sys
from collections.abc import Mapping

import click
from rich.console import Console
from rich.text import Text

from dnnlib.files import write_text
from dnnlib.version import SOURCE_ROOT

PICTURE = SOURCE_ROOT / "docs/pictures/plan.svg"

_FLAGS = "--batch 32 --master-gpu auto --resolution 1024 --dry-run --rig p100,p40,p100"
_STYLES = {r"^\$.*|^Plan.*": "bold", r"\(simulated\)": "yellow", r"#+": "green", r"^-+$|\.{2,}": "#777777"}


def is_current(environment: Mapping[str, str]) -> bool:
    """Says whether the picture shows today's output. Only text is compared: the drawing varies with rich's version."""
    return _description(_transcript(environment)) in PICTURE.read_text(encoding="utf-8")


def _transcript(environment: Mapping[str, str] | None = None) -> str:
    command = [sys.executable, str(SOURCE_ROOT / "train.py"), *_FLAGS.split()]
    output = subprocess.check_output(command, env=environment, text=True)
    return f"$ python train.py {_FLAGS}\n\n{output[output.index('Plan for') :].strip()}"


def _description(transcript: str) -> str:
    return f"<desc>{html.escape(transcript)}</desc>"


def _draw(transcript: str) -> str:
    text = Text(transcript)
    for pattern, style in _STYLES.items():
        text.highlight_regex(f"(?m){pattern}", style)
    console = Console(record=True, width=max(map(len, transcript.splitlines())), file=io.StringIO())
    console.print(text)
    svg = console.export_svg(title="A plan for simulated cards", unique_id="plan")
    # Those fonts would be loaded from the network.
    svg = re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    return svg.replace("<style>", f"{_description(transcript)}\n<style>", 1).strip()


@click.command(help=__doc__)
def main() -> None:
    write_text(PICTURE, _draw(_transcript()))


if __name__ == "__main__":
    main()
