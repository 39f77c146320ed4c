"""Finds the run that a command continues, and turns its state and the flags given into a job."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.text import counted, first_few
from metrics.catalogue import DEFAULT, METRICS
from training.data.contents import read_contents
from training.data.dataset import Dataset
from training.jobs.job import Job
from training.jobs.preparation import DATASET_FLAGS, prepare_job
from training.launch.nodes import Nodes
from training.recipe import FIELDS, Recipe, flags_of
from training.records.manifest import history
from training.records.metric_files import scored_kimgs
from training.records.run_folder import RunFolder, last_holder, numbered_runs, torchrun_agent
from training.records.state_file import STATE_NAME, SavedState, newest_state, state_files

REPRODUCTION = "reproduction"  # ends the name of a folder that only checks another run

_RETUNABLE = {**{name: FIELDS[name] for name in ("kimg", "gamma", "glr", "dlr")}, "target": "ada_target"}


@dataclasses.dataclass(frozen=True)
class Found:
    saved: SavedState | None = None  # None starts from the beginning
    keeper: int | None = None  # the machine that has the folder, and so must have rank 0
    notes: tuple[str, ...] = ()


class _Offer(NamedTuple):
    """Of a machine that sees the run's folder, as several may on a shared disk. The greatest keeps the folder."""

    had_it_last: bool
    modified: float


def find_run(resume: str | None, outdir: Path, nodes: Nodes, folder: RunFolder | None) -> Found:
    """Takes `folder` on the machine that keeps the run. A dry run has none to take."""
    path, problem = None, None
    try:
        path, notes = _folder_named(resume, outdir)
    except InputError as error:
        problem = str(error)  # which counts only if no machine has the folder
    offer = _Offer(last_holder(path).get("node") == nodes.number, path.stat().st_mtime) if path else None
    offers, problems = zip(*nodes.gather((offer, problem)), strict=True)
    candidates = [node for node in range(nodes.count) if offers[node]]
    if not candidates:
        if problem := next(filter(None, problems), None):
            raise InputError(problem)
        return Found()
    keeper, found = max(candidates, key=offers.__getitem__), Found()
    if path and keeper == (nodes.number or 0):
        if folder:
            folder.take(path, nodes.number)
        saved, warnings = newest_state(path)
        found = Found(saved, nodes.number, (*notes, *warnings))
    return nodes.gather(found)[keeper]


def continued_job(saved: SavedState, flags: dict[str, Any], given: Collection[str], notes: Collection[str]) -> Job:
    options, recipe = saved.document["options"], saved.recipe
    refuse_changes(f"--resume {saved.path.parent}", recipe, options, flags, given, _RETUNABLE.keys())
    changes = {name: flags[name] for name in _RETUNABLE if name in given and flags[name] != flags_of(recipe)[name]}
    retuned = dataclasses.replace(recipe, **{_RETUNABLE[name]: value for name, value in changes.items()})
    if retuned.steps < saved.step:
        raise InputError(f"--kimg {retuned.kimg:g}: {saved.path.parent} is at {saved.kimg:g} kimg already.")

    settings = remembered(flags, given, options, saved.path.parent, saved.document["dataset"])
    job = prepare_job(settings, recipe=retuned)
    job = dataclasses.replace(job, contents=read_contents(job.dataset))
    _check_dataset(saved, job)
    said = [f"--{name} changes from {flags_of(recipe)[name]:g} to {value:g}." for name, value in changes.items()]
    lead = f"Continuing {saved.path.parent} from {saved.kimg:g} kimg."
    return dataclasses.replace(
        job, saved=saved, reason=" ".join(["Continued.", *said]), notes=(*notes, lead, *said, *job.notes)
    )


def has_finished(job: Job) -> bool:
    """With the last snapshot, and its metrics."""
    saved = job.saved
    if saved is None or saved.step < job.recipe.steps:
        return False
    folder, metrics = saved.path.parent, job.asked_metrics
    if metrics is None:  # the default, if the run has been computing it
        metrics = (METRICS[DEFAULT],) if scored_kimgs(folder, METRICS[DEFAULT]) else ()
    if saved.document["progress"]["metrics_due"] and any(saved.kimg not in scored_kimgs(folder, m) for m in metrics):
        return False
    return any(entry["step"] == saved.step for entry in history(folder, saved.step)["snapshots"])


def refuse_changes(
    command: str,
    recipe: Recipe,
    options: dict[str, Any],
    flags: dict[str, Any],
    given: Collection[str],
    allowed: Collection[str],
) -> None:
    """A flag may repeat what the run has, so that the first command works again with `--resume` added."""
    own = flags_of(recipe) | {name: options[name] for name in DATASET_FLAGS}
    changed = [
        f"{_spell(name, flags[name])} (the run has {_spell(name, own[name]) if own[name] is not None else 'none'})"
        for name in own
        if name in given and flags[name] != own[name] and (name not in allowed or own[name] is None)
    ]
    if changed:
        raise InputError(
            f"{command}: that would change the run: {', '.join(changed)}. Only {', '.join(f'--{n}' for n in allowed)} "
            "may change. To start a new run from its weights, give --resume one of its snapshots."
        )


def remembered(
    flags: dict[str, Any], given: Collection[str], options: dict[str, Any], folder: Path, dataset: dict[str, Any]
) -> dict[str, Any]:
    """The flags, with the run's options for those not given. Its dataset may have moved along with its folder."""
    settings = flags | {name: value for name, value in options.items() if name not in given}
    if "data" not in given and options["data"] and not os.path.exists(options["data"]):
        settings["data"] = os.path.normpath(folder.resolve() / dataset["from_run_folder"])
        if not os.path.exists(settings["data"]):
            raise InputError(f"The dataset of {folder} is no longer at {options['data']}. Give its place with --data.")
    return settings


def _folder_named(resume: str | None, outdir: Path) -> tuple[Path | None, list[str]]:
    if agent := torchrun_agent():
        for run in numbered_runs(outdir):
            if last_holder(run).get("torchrun") == agent:
                return run, ["torchrun has restarted this run."]
    if resume == "latest":
        runs = [run for run in numbered_runs(outdir) if not run.name.endswith(f"-{REPRODUCTION}")]
        for place, run in enumerate(runs):
            if _states(run):
                later = first_few([other.name for other in runs[:place]])
                return run, [f"Passing over {later}, for lack of a state file."] if later else []
        raise InputError(f"--resume latest: no run in {outdir} has a state file. Is --outdir right?")
    if not resume or "://" in resume:
        return None, []
    path = user_path(resume)
    if STATE_NAME.fullmatch(path.name):
        raise InputError(f"--resume {resume}: give its folder. To go back to this state, first move newer ones away.")
    if not os.path.isdir(path):
        if os.path.exists(path) or path.suffix == ".pkl" or "/" not in resume:
            return None, []
        raise InputError(f"--resume {resume}: there is no such file or folder.")
    if not _states(path):
        raise InputError(
            f"--resume {resume}: that is no run folder with a state file. "
            "To start a new run from a snapshot's weights, give the snapshot."
        )
    return path, []


def _states(folder: Path) -> list[Path]:
    try:
        return state_files(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None


def _check_dataset(saved: SavedState, job: Job) -> None:
    """A few images may have become unreadable, and those that were may have been mended."""
    assert job.contents is not None
    dataset, then, now = job.dataset, saved.contents.document, job.contents.document
    differences = [
        f"{name} ({now[name]}, and {then[name]} before)"
        for name in ("images", "resolution", "channels")
        if now[name] != then[name]
    ]
    if not differences:
        if now["labels"] != then["labels"]:
            differences.append("its labels")
        places = np.flatnonzero(job.contents.checksums != saved.contents.checksums).tolist()
        places = [place for place in places if dataset.names[place] not in saved.document["progress"]["unreadable"]]
        if any(_is_readable(dataset, place) for place in places):
            differences.append(f"{counted(len(places), 'image')}: {first_few([dataset.names[n] for n in places])}")
    if differences:
        raise InputError(
            f"{dataset.archive.path} is not the dataset of {saved.path.parent}. "
            f"It differs in {', '.join(differences)}. "
            "To train those weights on other data, give --resume one of the run's snapshots."
        )


def _is_readable(dataset: Dataset, place: int) -> bool:
    _, unreadable = dataset.read_or_replace([place])
    return not unreadable


def _spell(name: str, value: object) -> str:
    return f"--{name.replace('_', '-')} {format(value, 'g' if isinstance(value, float | bool) else '')}"
