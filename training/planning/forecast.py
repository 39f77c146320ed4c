"""Estimates how far a run gets within --max-time, with its snapshots and its metrics.

`forecast_of` gathers what each kind of work costs, and `play` follows the rules of training/worker/deadline.py.
"""

import bisect
import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from dnnlib.text import counted, rough_duration
from gpu_planner.plans.plan import Forecast, Plan
from metrics.catalogue import Metric
from training.config.recipe import whole_images
from training.config.run_config import trains
from training.inputs import Inputs, asked_metrics
from training.launch.task import Placement
from training.planning.scoring_time import ScoringTime, scoring_time
from training.planning.step_work import weight_count
from training.planning.workload import TrainingWorkload, expected_metrics
from training.rundir.logs import last_ticks, scoring_seconds
from training.rundir.progress import Progress
from training.rundir.record import PlanEntry, read_manifest
from training.worker.deadline import TimeLimit, reserve_for_scoring

# These are allowances. The ranks take this long to start and to tune, on cards and on the CPU.
_START_SECONDS_ON_CARDS = 30
_START_SECONDS_ON_CPU = 5
# A checkpoint and a snapshot have about so many bytes for each weight, and are hashed and written at this rate.
_CHECKPOINT_BYTES = 13
_SNAPSHOT_BYTES = 8
_BYTES_PER_SECOND = 200e6
_GRID_SECONDS = 0.3

# Above this share of the time, the plan says how to spend less on metrics.
_NOTABLE_METRICS_SHARE = 0.2


class Course(NamedTuple):
    """What lies ahead of a run, in its own count of images."""

    start: int
    end: int
    # This is the batch of the next step.
    batch: int
    # The next snapshot that --snap calls for and that is scored, and the images from one to the next.
    next_snapshot: int
    snapshot_period: int
    # A new run has a snapshot after its first step too, which is not scored.
    is_new: bool
    # At these counts the batch grows, which takes a snapshot that is not scored, and new ranks.
    doublings: tuple[int, ...] = ()


class Costs(NamedTuple):
    """The seconds that each kind of work takes."""

    start: float
    # This gives the time of training from the start up to a count of images.
    training: Callable[[int], float]
    save: float
    scoring: ScoringTime
    # Whether the run has timed its metrics before, and so can keep time back for them from the start.
    has_timed_scoring: bool


def play(course: Course, costs: Costs, seconds: float) -> Forecast:
    """Returns what a run does if its work must be over within so many seconds."""
    each, reals = costs.scoring

    def snapshots_before(images: int) -> int:
        return len(range(course.next_snapshot, images, course.snapshot_period))

    def starts_before(images: int) -> int:
        return 1 + bisect.bisect_left(course.doublings, images)

    def scoring(count: int) -> float:
        return count * each + (reals if count else 0)

    def time_when_saved(images: int) -> float:
        count = snapshots_before(images)
        starts = starts_before(images)
        saves = course.is_new + count + starts
        return starts * costs.start + costs.training(images) + saves * costs.save + scoring(count)

    def reserve(images: int) -> float:
        count = snapshots_before(images)
        last = scoring(count) - scoring(count - 1) if count else each if costs.has_timed_scoring else math.nan
        return reserve_for_scoring(last, seconds)

    # However short the time is, a run makes one step.
    stops = range(min(course.start + course.batch, course.end), course.end + 1)
    fitting = bisect.bisect(stops, seconds, key=lambda images: time_when_saved(images) + reserve(images))
    images = stops[max(fitting - 1, 0)]

    count = snapshots_before(images)
    is_due = images == course.end or snapshots_before(images + 1) > count
    wanted = scoring(count + 1) - scoring(count) if is_due or reserve(images) else 0
    # The deadline cuts short a scoring that does not fit.
    spent = min(wanted, max(seconds - time_when_saved(images), 0))
    return Forecast(
        kimg=images / 1000,
        finishes=images == course.end,
        seconds=time_when_saved(images) + spent,
        snapshots=count + starts_before(images) + (course.is_new and images > stops[0]),
        scored=count + (0 < wanted == spent) if each else 0,
        scoring_seconds=each,
        metrics_seconds=scoring(count) + spent,
    )


def forecast_of(
    inputs: Inputs,
    placement: Placement,
    workload: TrainingWorkload,
    paces: Mapping[int, float],
    limit: TimeLimit,
    spent: float,
) -> Forecast | None:
    """Returns the run's forecast once `spent` seconds of the limit have gone, or None if it has nothing to train.

    `paces` has the plan's seconds per kimg for each batch.
    """
    plan = placement.plan
    recipe = inputs.recipe
    if not (stages := workload.stages):
        return None
    course = _course_of(inputs)
    folder, pace = _own_timings(inputs, plan, course.batch)
    weights = weight_count(recipe, inputs.dataset.shape)
    checkpoint = weights * _CHECKPOINT_BYTES / _BYTES_PER_SECOND
    # Where the estimate is off for the present batch, it is taken to be as far off for the later ones.
    factor = (pace / paces[course.batch] if pace else 1) * (1 + checkpoint / inputs.checkpoint_seconds)

    def training(images: int) -> float:
        return factor * sum(len(span[: max(images - span.start, 0)]) / 1000 * paces[batch] for batch, span in stages)

    metrics = _metrics_of(inputs, plan)
    timed = {metric: scoring_seconds(folder, metric, len(plan.cards)) for metric in metrics if folder}
    timed = {metric: seconds for metric, seconds in timed.items() if not math.isnan(seconds)}
    images = len((inputs.scoring.reals or inputs.dataset).names)
    times = [
        ScoringTime(timed[metric])
        if metric in timed
        else scoring_time(metric, inputs.dataset.shape, images, plan.ranks, placement.threads, workload)
        for metric in metrics
    ]
    costs = Costs(
        start=_START_SECONDS_ON_CARDS if plan.cards else _START_SECONDS_ON_CPU,
        training=training,
        save=checkpoint + weights * _SNAPSHOT_BYTES / _BYTES_PER_SECOND + _GRID_SECONDS,
        scoring=ScoringTime(sum(time.each for time in times), sum(time.reals for time in times)),
        has_timed_scoring=len(timed) == len(metrics) and not inputs.parent,
    )
    forecast = play(course, costs, limit.seconds - limit.margin - spent)
    return forecast._replace(metrics=tuple(metric.name for metric in metrics), from_own_times=bool(pace or timed))


def describe_forecast(forecast: Forecast, inputs: Inputs, plan: Plan) -> str:
    source = "estimated for real cards" if plan.simulated and plan.cards else "estimated"
    if forecast.from_own_times:
        source = "estimated from the run's own times"
    total = f"{inputs.recipe.kimg:,.10g} kimg"
    if forecast.finishes:
        reach = f"the run reaches its {total} first, in {rough_duration(forecast.seconds)}"
    else:
        reach = f"the run gets to about {float(f'{forecast.kimg:.3g}'):,.10g} of its {total}"
    limit = " ".join(str(inputs.config.max_time).split())
    lines = [f"Within --max-time {limit} ({source}): {reach}, with {counted(forecast.snapshots, 'snapshot')}."]
    if not forecast.metrics:
        return f"{lines[0]} It computes no metrics."
    share = forecast.metrics_share
    each = f"{rough_duration(forecast.scoring_seconds)} for a snapshot"
    lines.append(
        f"Metrics ({', '.join(forecast.metrics)}) take {each}, and {share:.0%} of the time. "
        f"They score {forecast.scored or 'none'} of the snapshots."
    )
    if not forecast.scored:
        lines.append("For a score within that time, give a lower --snap, or --num-images for a quick metric.")
    elif share > _NOTABLE_METRICS_SHARE:
        lines.append("A higher --snap, or --num-images, would leave more of the time for training.")
    return "\n".join(lines)


def _course_of(inputs: Inputs) -> Course:
    recipe = inputs.recipe
    step = inputs.checkpoint.step if inputs.checkpoint else 0
    progress = inputs.checkpoint.progress_for(recipe) if inputs.checkpoint else Progress()
    start = recipe.images_at(step)

    batch = recipe.stage_at(step).batch

    def in_whole_steps(images: int, batch: int = recipe.batch) -> int:
        return max(math.ceil(images / batch), 1) * batch

    # Tick 0 is a single step, and the snapshots come at the ticks whose number --snap divides.
    tick = whole_images(inputs.tick_kimg)
    rest_of_tick = in_whole_steps(tick - progress.tick_images(step, recipe) if progress.tick else 1, batch)
    further_ticks = -progress.tick % inputs.snapshot_ticks if progress.tick else inputs.snapshot_ticks
    return Course(
        start=start,
        end=recipe.images_at(recipe.steps),
        batch=batch,
        next_snapshot=start + rest_of_tick + further_ticks * in_whole_steps(tick),
        snapshot_period=inputs.snapshot_ticks * in_whole_steps(tick),
        is_new=not progress.tick,
        doublings=tuple(stage.images for stage in recipe.stages if stage.step > step),
    )


def _metrics_of(inputs: Inputs, plan: Plan) -> tuple[Metric, ...]:
    """A dry run has looked for no weights, so it expects the default metric wherever the plan has a card."""
    if trains(inputs.config):
        return tuple(inputs.scoring.weights)
    return expected_metrics(inputs.config) if plan.cards else asked_metrics(inputs.config) or ()


def _own_timings(inputs: Inputs, plan: Plan, batch: int) -> tuple[Path | None, float | None]:
    """Returns the folder that the run goes on from, and its recent seconds per kimg, if those apply to this plan.

    They do if the run last trained with the next step's batch on cards of these models.
    """
    if not inputs.checkpoint:
        return None, None
    folder = inputs.checkpoint.path.parent
    models = Counter(rank.card.name if rank.card else "CPU" for rank in plan.ranks)

    def is_alike(entry: PlanEntry) -> bool:
        then = Counter(rank.name for rank in entry.plan.ranks)
        # Some of the plan's cards may sit out a smaller batch.
        has_same_cards = then == models if batch == plan.batch else then <= models
        has_same_batch = sum(rank.batch for rank in entry.plan.ranks) == batch
        return has_same_cards and has_same_batch and entry.plan.simulated == plan.simulated

    alike = list(itertools.takewhile(is_alike, reversed(read_manifest(folder).plans)))
    if not alike:
        return None, None
    # Tick 0 is spent on building and tuning.
    ticks = [line for line in last_ticks(folder) if line.tick and line.kimg > alike[-1].kimg]
    paces = [line.sec_per_kimg for line in ticks if line.sec_per_kimg > 0]
    return folder, statistics.median(paces) if paces else None
