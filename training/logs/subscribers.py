"""The subscribers of a run's events that write its folder's text files, and show its progress."""

import functools
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dnnlib.files import append, write_text
from dnnlib.terminal import console_on, showing, terminal_is_subscribed
from dnnlib.text import duration
from gpu_planner.plans.json_output import plan_json
from training.events import TRAINING, Event, HealthChecked, MetricComputed, ProgressUpdate, Started, Subscriber, Tick
from training.inputs import Inputs
from training.launch.task import Attempt, Placement
from training.logs.health import HealthLog
from training.logs.live_report import live_report
from training.logs.saved_config import write_config
from training.logs.tensorboard import TensorBoard
from training.logs.ticks import TickLog
from training.logs.weights_and_biases import weights_and_biases
from training.rundir.folder import OpenFolder, RunFolder, writing
from training.rundir.health import HEALTH_NAME
from training.rundir.logs import STATS_NAME, metric_line, record_metric, rewind
from training.rundir.options import OPTIONS_NAME, PLAN_NAME
from training.rundir.progress import Progress


@contextmanager
def usual_subscribers(
    inputs: Inputs, placement: Placement, attempt: Attempt, folder: OpenFolder
) -> Iterator[list[Subscriber]]:
    """Yields the subscribers of one attempt, in the order in which they must hear of an event."""
    recipe = inputs.recipe
    progress = attempt.checkpoint.progress_for(recipe) if attempt.checkpoint else Progress()
    step = attempt.checkpoint.step if attempt.checkpoint else 0

    def rewind_logs(event: Event | ProgressUpdate) -> None:
        if isinstance(event, Started):
            with writing("the logs"):
                rewind(folder.handle, step, progress.tick, event.kimg)

    # This is the kimg of the last tick before the checkpoint. TensorBoard must drop the points after it.
    logged_kimg = (recipe.images_at(step) - progress.tick_images(step, recipe)) // 1000
    with _progress_bar(placement.plan.simulated, attempt.end) as advance_bar:
        yield [
            rewind_logs,
            TickLog(recipe, placement, attempt),
            HealthLog(),
            functools.partial(_write_records, inputs, placement, folder.handle),
            TensorBoard(folder.handle, purge_step=logged_kimg + 1 if step else 0),
            advance_bar,
        ]


@contextmanager
def lasting_subscribers(inputs: Inputs, folder: RunFolder) -> Iterator[list[Subscriber]]:
    """Yields the subscribers that outlast restarts, and see how the run ends. They come after the usual ones."""
    if not folder.opened:
        yield []
        return
    with weights_and_biases(inputs, folder.opened) as log_to_wandb, live_report(folder.opened.handle) as update_report:
        yield [update_report, log_to_wandb]


def _write_records(inputs: Inputs, placement: Placement, folder: Path, event: Event | ProgressUpdate) -> None:
    match event:
        case Started():
            with writing("the settings"):
                write_text(folder / PLAN_NAME, plan_json(placement.plan))
                write_text(folder / OPTIONS_NAME, json.dumps(_training_options(inputs, placement), indent=2))
            with writing("config.toml", errors=(OSError, UnicodeError)):
                write_config(inputs, folder)
        case Tick():
            with writing("the statistics"):
                append(folder / STATS_NAME, f"{json.dumps(event.stats)}\n".encode())
        case HealthChecked():
            with writing("the snapshot's health"):
                append(folder / HEALTH_NAME, f"{json.dumps(event.health)}\n".encode())
        case MetricComputed():
            with writing(event.metric):
                record_metric(folder, event.metric, metric_line(event, event.snapshot.name, len(placement.plan.cards)))


def _training_options(inputs: Inputs, placement: Placement) -> dict[str, object]:
    return {
        "recipe": inputs.recipe.to_document(),
        "training_set_kwargs": inputs.training_set_kwargs,
        "computing": placement.compute_document,
        "precisions": placement.precisions,
        "num_gpus": len(placement.plan.cards),
        "simulated": placement.plan.simulated,
        "tick_kimg": inputs.tick_kimg,
        "snapshot_ticks": inputs.snapshot_ticks,
        "desc": inputs.config.desc,
        "resume": inputs.transfer.path if inputs.transfer else None,
    }


@contextmanager
def _progress_bar(simulated: bool, end: float) -> Iterator[Subscriber]:
    """Yields a subscriber that shows a progress bar, but only under a command whose messages go to a terminal."""
    if not (terminal_is_subscribed() and sys.stdout.isatty()):
        yield lambda event: None
        return
    import rich.progress
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn

    bar = rich.progress.Progress(
        TextColumn("Training (simulated)" if simulated else "Training"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}"),
        console=console_on(sys.stdout),
        transient=True,
        refresh_per_second=2,
        # Even on a slow rig, ten minutes include the steps that run the lazy regularisers.
        speed_estimate_period=600,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def advance(event: Event | ProgressUpdate) -> None:
        if not isinstance(event, ProgressUpdate):
            return
        if not bar.tasks:
            # The bar starts at the first count, so that a continued run's earlier images do not inflate its speed.
            if event.work != TRAINING:
                return
            bar.add_task("", total=event.total, completed=event.images)
        task = bar.tasks[0]
        if event.work != TRAINING:
            bar.update(task.id, description=f"{event.work}: {event.images:,} of {event.total:,} images")
            return
        bar.update(task.id, completed=event.images)
        seconds = min(task.time_remaining or 0, max(end - time.monotonic(), 0))
        left = "" if task.time_remaining is None else f", about {duration(seconds)} left"
        bar.update(task.id, description=f"{event.images / 1000:.1f} of {event.total / 1000:.1f} kimg{left}")

    with showing(bar):
        yield advance
