"""Gives a job its metrics: those that the flags ask for, or the default where that can be had."""

import dataclasses
from collections.abc import Sequence

from dnnlib.errors import InputError
from metrics.catalogue import DEFAULT, METRICS, Metric
from training.data.dataset import Dataset
from training.jobs.job import Job
from training.jobs.preparation import open_data
from training.launch.nodes import Nodes
from training.scoring.settings import prepare_scoring


def with_metrics(job: Job, metrics: Sequence[Metric]) -> Job:
    """Their weights are found now, and downloaded if need be."""
    scoring = prepare_scoring(
        metrics, job.options["weights"], lambda: _whole_dataset(job), job.dataset.mirror, job.recipe.seed
    )
    note = f"Metrics: {', '.join(metric.name for metric in metrics)}"
    return dataclasses.replace(job, scoring=scoring, notes=(*job.notes, note))


def with_default_metric(job: Job, nodes: Nodes) -> Job:
    """For a planned job that asks for none. Nothing that is missing is an error then."""
    if job.options["data"] is None:
        return job
    scored, problem = job, None
    if job.plan.simulated or not job.plan.cards:
        problem = f"{DEFAULT} takes hours without a card. --num-images N gives a quick figure."
    else:
        try:
            scored = with_metrics(job, [METRICS[DEFAULT]])
        except InputError as error:
            problem = f"{error} --metrics none silences this."
    if problem := next(filter(None, nodes.gather(problem)), None):
        return dataclasses.replace(job, notes=(*job.notes, f"No metrics: {problem}"))
    return scored


def _whole_dataset(job: Job) -> Dataset:
    """Without --subset and --mirror."""
    if job.options["subset"] is None:
        return job.dataset.unmirrored()
    return open_data(job.options | {"mirror": False, "subset": None, "seed": job.recipe.seed})
