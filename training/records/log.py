"""A run's lines of text: on the screen, under a progress bar if that is a terminal, and in log.txt."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dnnlib.files import append
from dnnlib.text import duration, printable_lines, tell
from training.jobs.job import Job
from training.records.run_folder import LOG_NAME


class Log:
    """Neither a full disk nor a closed pipe ends the run."""

    def __init__(self, job: Job) -> None:
        assert job.folder is not None
        self._path, self._failing = job.folder / LOG_NAME, set[str]()
        self._record(job.summary)  # it is on the screen already
        columns = (
            TextColumn("Training (simulated)" if job.plan.simulated else "Training"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
        )
        self._total = job.recipe.steps * job.recipe.batch
        self._console = Console(force_terminal=sys.stdout.isatty())
        self._bar = Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,  # long enough to take in the lazy phases of a slow rig
            disable=not sys.stdout.isatty(),
        )
        self._bar.add_task("", total=self._total, completed=job.saved.step * job.recipe.batch if job.saved else 0)
        self._bar.start()

    def say(self, text: str) -> None:
        text = printable_lines(text)
        self._record(text)
        if self._bar.disable:
            tell(sys.stdout, text)
        else:
            with suppress(OSError):
                self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextmanager
    def writing(self, what: str, comfort: str = "", errors: type[Exception] = OSError) -> Iterator[None]:
        """A failure is told once, until that has been written again."""
        try:
            yield
        except errors as error:
            if what not in self._failing:
                self.say(f"Warning: cannot write {what}: {getattr(error, 'strerror', None) or error}.{comfort}")
            self._failing.add(what)
        else:
            self._failing.discard(what)

    def advance(self, images: int) -> None:
        task = self._bar.tasks[0]
        estimate = "" if task.time_remaining is None else f", about {duration(task.time_remaining)} left"
        self._bar.update(
            task.id, completed=images, description=f"{images / 1000:.1f} of {self._total / 1000:.1f} kimg{estimate}"
        )

    def show(self, text: str) -> None:
        """Beside the bar, until it next advances."""
        self._bar.update(self._bar.tasks[0].id, description=text)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _record(self, text: str) -> None:
        with suppress(OSError):
            append(self._path, f"{text}\n".encode())
