"""The parts of `python -m tools.check_docs`."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
