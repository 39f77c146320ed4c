"""A run's lines of text: on the screen, under a progress bar if that is a terminal, and in log.txt."""

import sys
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dnnlib.text import duration, printable_lines


class Log:
    def __init__(self, path: Path, preamble: str, total_images: int, simulated: bool) -> None:
        """`preamble` is on the screen already."""
        self._file = path.open("a", encoding="utf-8", buffering=1)
        print(preamble, file=self._file)
        columns = (
            TextColumn("Training (simulated)" if simulated else "Training"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
        )
        self._total = total_images
        self._console = Console(force_terminal=sys.stdout.isatty())
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,  # long enough to take in the lazy phases of a slow rig
            disable=not sys.stdout.isatty(),
        )
        self._bar.add_task("", total=total_images)
        self._bar.start()

    def say(self, text: str) -> None:
        text = printable_lines(text)
        print(text, file=self._file)
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, images: int) -> None:
        task = self._bar.tasks[0]
        estimate = "" if task.time_remaining is None else f", about {duration(task.time_remaining)} left"
        self._bar.update(
            task.id, completed=images, description=f"{images / 1000:.1f} of {self._total / 1000:.1f} kimg{estimate}"
        )

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._file.close()
