"""The rules for going on from a point of a run: what is remembered, what may change, and where."""

import dataclasses
import os
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import user_path
from metrics.catalogue import DEFAULT, METRICS
from training.config.changes import Setup, describe_changes, refuse_changes, retuned
from training.config.recipe import Recipe
from training.config.run_config import RunConfig, names_that_are
from training.data.contents import Contents
from training.data.dataset import Dataset
from training.inputs import asked_metrics
from training.rundir.logs import scored_kimgs
from training.rundir.progress import Standing
from training.rundir.record import DatasetRecord, Settings, history
from training.runs.datasets import differences, places_of_dataset, shape_differences
from training.runs.start import Point, Start, has_description


def continued(config: RunConfig, point: Point) -> tuple[RunConfig, Recipe, float]:
    """Returns the config with all that the run remembers, the run's recipe with any changes, and the next p."""
    if config.benchmark:
        raise InputError("--benchmark cannot continue a run. Give --resume one of its snapshots.")
    command = f"--name {config.name}" if config.name and not config.branch else f"--resume {point.folder}"
    refuse_changes(command, config, point.recipe, point.options.settings, names_that_are("retunable"))
    if point.checkpoint:
        present_p = point.checkpoint.augment_p
    else:
        # This is imported late because it imports torch, which a launcher needs only to read a snapshot.
        from training.snapshots.transfer import stored_augment_p

        assert point.snapshot is not None
        present_p = stored_augment_p(point.snapshot)
    recipe = retuned(point.recipe, config, point.step, present_p)
    if recipe.steps < point.step:
        raise InputError(f"--kimg {recipe.kimg:g}: {point.folder} is at {point.kimg:g} kimg already.")
    if point.snapshot:
        # A snapshot has no optimiser state, so the steps count from 0 again, while the count of images goes on.
        if recipe.steps == point.step:
            raise InputError(f"{point.folder} has finished at {point.kimg:g} kimg. Give the branch a higher --kimg.")
        recipe = dataclasses.replace(recipe, image_offset=recipe.images_at(point.step))
    p = recipe.p_after(point.recipe, present_p)
    return with_remembered(config, point.settings, point.folder), recipe, p


def with_remembered(config: RunConfig, settings: Settings, folder: Path) -> RunConfig:
    """Fills in the run's options for the settings not given. Its dataset may have moved along with its folder."""
    names = [name for name in names_that_are("fixed", "retunable", "remembered") if getattr(config, name) is None]
    options = settings.options.settings
    remembered = {name: options[name] for name in names if name in options}
    if data := remembered.get("data"):
        remembered["data"] = next(filter(os.path.exists, places_of_dataset(folder, settings)), None)
        if not remembered["data"]:
            raise InputError(f"The dataset of {folder} is no longer at {data}. Give its place with --data.")
    return dataclasses.replace(config, **remembered)


def changes_from(
    point: Point, config: RunConfig, recipe: Recipe, dataset: Dataset, contents: Contents
) -> dict[str, str]:
    """Returns what changes from that point on, in words. Another dataset is refused, unless that has been accepted."""
    another = f"{dataset.archive.path} is not the dataset of {point.folder}. It differs in"
    label_width = point.checkpoint.label_width if point.checkpoint else None
    if misfits := shape_differences(point.dataset, label_width, dataset):
        raise InputError(
            f"{another} {', '.join(misfits)}. To train those weights on it, give --resume one of the run's snapshots."
        )
    found = differences(point.dataset, point.checkpoint, dataset, contents)
    if found and config.holdout:
        raise InputError(
            f"{another} {', '.join(found)}. --holdout would then hold out images that the run has trained on. "
            "To train its weights on these images, give --resume one of its snapshots."
        )
    if found and not config.accept_data_change:
        raise InputError(f"{another} {', '.join(found)}. To go on with it all the same, add --accept-data-change.")
    then = point.dataset
    now = DatasetRecord.of(contents) if found else then
    before = Setup(point.recipe, point.options.mirror, then.digest, then.images)
    changes = describe_changes(before, Setup(recipe, dataset.mirror, now.digest, now.images))
    if config.initstrength is None:
        # ADA goes on from its present p, so the value that it started from is not a change to report.
        changes.pop("initstrength", None)
    return changes


def check_steps_remain(point: Point, recipe: Recipe, changes: dict[str, str]) -> None:
    """Refuses to change a run that has no steps left, since its results would then seem to come from the changes."""
    if recipe.steps == point.step and (words := [text for name, text in changes.items() if name != "kimg"]):
        raise InputError(
            f"{point.folder} has finished at {point.kimg:g} kimg with other settings, so these would train nothing: "
            f"{' '.join(words)} Choose another --name to start afresh, or go on from its weights with "
            f"--resume {point.folder} --branch and a higher --kimg."
        )


def spent_patience(point: Point, config: RunConfig) -> Standing | None:
    """Returns the run's standing at that point if it leaves none of the command's --patience, or else of its own."""
    standing = point.checkpoint.document.progress.standing if point.checkpoint else None
    patience = point.options.patience if config.patience is None else config.patience
    asked = asked_metrics(config)
    deciding = [DEFAULT] if asked is None else [metric.name for metric in asked[:1]]
    return standing if standing and standing.exhausts(patience) and standing.metric in deciding else None


def check_patience_remains(start: Start, point: Point, config: RunConfig, changes: dict[str, str]) -> None:
    """Refuses a branch or a change where --patience would end the run before its first step."""
    if (standing := spent_patience(point, config)) and (changes.keys() - {"kimg"} or not start.continues):
        raise InputError(
            f"Going on from {point.folder} at {point.kimg:g} kimg would train nothing. {standing.summary} "
            f"Give --patience {standing.waited + 1} or more, or --patience 0, or branch from an earlier point."
        )


def check_place(config: RunConfig, point: Point, changes: dict[str, str]) -> list[str]:
    """Refuses to change a run in place if --outdir or --desc suggests a new one. Returns notes on unused flags."""
    folder = point.folder
    if config.name:
        _check_source(config, point)
        return []
    flags = []
    outdir = os.path.realpath(user_path(config.outdir))
    homes = os.path.realpath(os.path.dirname(os.path.abspath(folder))), str(folder.resolve().parent)
    if config.outdir != RunConfig.outdir and outdir not in homes:
        flags.append(f"--outdir {config.outdir}")
    if config.desc and not has_description(folder, point.options, config.desc):
        flags.append(f"--desc {config.desc}")
    if flags and changes.keys() - {"kimg"}:
        raise InputError(
            f"--resume {folder} would change that run in its own folder, in spite of {' and '.join(flags)}. "
            f"{' '.join(changes.values())} Add --branch for a new run there, or drop {' and '.join(flags)}."
        )
    return [
        f"Warning: a run is continued in its own folder, so {flag} has no effect without --branch." for flag in flags
    ]


def has_finished(start: Start, recipe: Recipe, config: RunConfig) -> bool:
    """Says whether the command continues a run that has made its last step, with that step's snapshot and metrics."""
    point = start.point
    if not (point and point.checkpoint and start.continues):
        return False
    # Under a newly lowered --patience the ranks still start, to record in the checkpoint that the run has ended.
    if point.step < recipe.steps and not (point.checkpoint.document.early_ending and spent_patience(point, config)):
        return False
    metrics = asked_metrics(config)
    if metrics is None:
        # Without --metrics, the default metric is due only if the run has been computing it.
        metrics = (METRICS[DEFAULT],) if scored_kimgs(point.folder, METRICS[DEFAULT]) else ()
    unscored = any(point.kimg not in scored_kimgs(point.folder, metric) for metric in metrics)
    if point.checkpoint.document.progress.metrics_due and unscored:
        return False
    return any(entry.step == point.step for entry in history(point.folder, point.step).snapshots)


def _check_source(config: RunConfig, point: Point) -> None:
    """Refuses a --resume beside --name that is not the one with which the named run began."""
    source = point.options.source
    known = [os.path.realpath(user_path(each)) for each in (source, not config.branch and point.folder) if each]
    if config.resume is not None and os.path.realpath(user_path(config.resume)) not in known:
        began = f"began with --resume {source}" if source else "began without --resume"
        raise InputError(f"--resume {config.resume}: {point.folder} exists, and {began}. Choose another --name.")
