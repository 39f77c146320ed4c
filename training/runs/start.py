"""Finds where a command starts from: nowhere, a run that it continues, or a point of a run that it branches from."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from dnnlib.downloads import is_remote
from dnnlib.errors import InputError, ReportedError
from dnnlib.files import user_path
from dnnlib.text import first_few
from training.config.changes import departures
from training.config.extension_file import ExtensionFile
from training.config.recipe import Recipe
from training.config.run_config import RunConfig
from training.launch.nodes import Nodes
from training.launch.task import OUT_OF_TIME
from training.rundir.checkpoint import (
    CHECKPOINT_NAME,
    Checkpoint,
    checkpoint_at,
    newest_checkpoint,
    unchecked_checkpoints,
)
from training.rundir.folder import LOCK_NAME, TIME_RAN_OUT, RunFolder, last_holder, run_state, torchrun_agent
from training.rundir.outdir import check_outdir, folders_in, latest_of, number_of, without_copies
from training.rundir.points import SNAPSHOT_NAME, has_checkpoint, snapshots_of, split_point, state_at
from training.rundir.record import DatasetRecord, Options, Parent, Settings, read_manifest
from training.runs.datasets import holds_images_of, places_of_dataset

# The name of a folder that --reproduce makes ends in this word, so that `--resume latest` can skip it.
REPRODUCTION = "reproduction"

# A scheduler may have put files with these endings in a named run's folder before the run starts.
_JOB_LOGS = (".out", ".err", ".log")

_Runs = dict[Path, Checkpoint]


@dataclass(frozen=True)
class Point:
    """A run as it was at one step. It has a checkpoint of that step, or else a snapshot."""

    folder: Path
    step: int
    settings: Settings
    checkpoint: Checkpoint | None = None
    snapshot: Path | None = None

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @property
    def options(self) -> Options:
        return self.settings.options

    @property
    def dataset(self) -> DatasetRecord:
        return self.settings.dataset

    @property
    def kimg(self) -> float:
        return self.recipe.kimg_at(self.step)


@dataclass(frozen=True)
class Start:
    """Where a command starts. A new run has no `point`, and only a branch has a `parent`.

    `home_node` is the machine that has the point's folder, and so must have rank 0.
    """

    point: Point | None = None
    parent: Parent | None = None
    home_node: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def continues(self) -> bool:
        return self.point is not None and self.parent is None


class _Place(NamedTuple):
    folder: Path
    branches: bool = False
    # This is a point as it is typed after the @ of RUN@POINT, or a checkpoint or snapshot in the folder.
    where: str | Path = "latest"
    notes: tuple[str, ...] = ()


def find_start(config: RunConfig, nodes: Nodes, folder: RunFolder | None) -> Start:
    """Returns the same Start on every machine. One that continues a run locks it in `folder`, unless that is None."""
    restarted = _restarted_run(config)
    if config.name:
        check_named(named := user_path(config.outdir) / config.name)
        # Locking the folder now means that a second such command is refused before it waits for cards.
        if folder and nodes.count == 1:
            folder.make_named(named, None)
    place = None
    problem = None
    try:
        place = restarted or _locate(config)
    except InputError as error:
        # Another machine may have the folder, so this is raised only if none has.
        problem = str(error)
    claim = None
    if place:
        # Several machines may see the folder. The one that had it last keeps it, or else the newest copy wins.
        had_it = last_holder(place.folder).node == nodes.number
        claim = (not place.branches, had_it, place.folder.stat().st_mtime)
    claims, problems = zip(*nodes.gather((claim, problem)), strict=True)
    candidates = [node for node in range(nodes.count) if claims[node]]
    if not candidates:
        if problem := next(filter(None, problems), None):
            raise InputError(problem)
        return Start()
    home_node = max(candidates, key=claims.__getitem__)
    start = Start()
    if place and home_node == (nodes.number or 0):
        if folder and not folder.path and not place.branches:
            folder.take(place.folder, nodes.number)
        start = _start_at(place, nodes.number)
    return nodes.gather(start)[home_node]


def check_named(path: Path) -> None:
    """Refuses a --name whose folder holds something that a new run would overwrite or pass for its own."""
    if has_checkpoint(path):
        return
    check_outdir(path)
    names = os.listdir(path) if path.exists() else []
    if any(map(SNAPSHOT_NAME.fullmatch, names)):
        raise InputError(f"--name: {path} has snapshots but no checkpoint, so it cannot continue. Choose another name.")
    if LOCK_NAME not in names and not all(name.endswith(_JOB_LOGS) for name in names):
        raise InputError(f"--name: {path} is no run folder, and is not empty. Choose another name.")


def _restarted_run(config: RunConfig) -> _Place | None:
    """Returns the run that this same torchrun agent ran before. torchrun restarts after any status but 0, even 124."""
    agent = torchrun_agent()
    for run in folders_in(user_path(config.outdir)) if agent else ():
        if last_holder(run).torchrun == agent and has_checkpoint(run):
            if run_state(run).reason == TIME_RAN_OUT:
                error = ReportedError(f"{run} has had its --max-time, so this restart by torchrun ends at once.")
                error.exit_status = OUT_OF_TIME
                raise error
            return _Place(run, notes=("torchrun has restarted this run.",))
    return None


def _locate(config: RunConfig) -> _Place | None:
    outdir = user_path(config.outdir)
    if config.name and has_checkpoint(outdir / config.name):
        return _Place(outdir / config.name)
    if config.resume == "latest":
        run, notes = _find_latest(config)
        return _Place(run, bool(config.branch), notes=notes)
    if not config.resume:
        return None
    path, point = split_point(config.resume)
    flag = f"--resume {config.resume}"
    if config.branch:
        return _branching_place(path, point, flag)
    if is_remote(config.resume) or point is not None:
        return None
    if CHECKPOINT_NAME.fullmatch(path.name):
        raise InputError(f"{flag}: give its folder to continue the run, or add --branch to go on from this checkpoint.")
    if not os.path.isdir(path):
        if os.path.exists(path) or path.suffix == ".pkl" or "/" not in config.resume:
            return None
        raise InputError(f"{flag}: there is no such file or folder.")
    if not has_checkpoint(path):
        raise InputError(
            f"{flag}: that is no run folder with a checkpoint. "
            "To start a new run from a snapshot's weights, give the snapshot."
        )
    if config.name:
        raise InputError(f"{flag} continues that run in its own folder. To go on under --name, add --branch.")
    return _Place(path)


def _branching_place(path: Path, point: str | None, flag: str) -> _Place:
    if os.path.isdir(path):
        return _Place(path, True, "latest" if point is None else point)
    if not os.path.exists(path):
        raise InputError(f"{flag} --branch: there is no such run folder. To start from weights alone, drop --branch.")
    if not (CHECKPOINT_NAME.fullmatch(path.name) or SNAPSHOT_NAME.fullmatch(path.name)):
        raise InputError(f"{flag}: --branch needs a run. To start from weights alone, drop --branch.")
    return _Place(path.parent, True, path)


def _start_at(place: _Place, node: int | None) -> Start:
    folder = place.folder
    warnings: list[str] = []
    state: Checkpoint | Path | None
    if place.where == "latest" and has_checkpoint(folder):
        state, warnings = newest_checkpoint(folder)
    elif isinstance(place.where, str):
        state = state_at(folder, place.where)
    elif CHECKPOINT_NAME.fullmatch(place.where.name):
        state = checkpoint_at(place.where)
    else:
        kimg = next(kimg for kimg, path in snapshots_of(folder).items() if path.name == place.where.name)
        state = state_at(folder, f"{kimg:.3f}")
    assert state is not None
    point = Point(folder, state.step, state.document, state) if isinstance(state, Checkpoint) else _at_snapshot(state)
    return Start(point, _as_parent(point) if place.branches else None, node, (*place.notes, *warnings))


def _at_snapshot(snapshot: Path) -> Point:
    """Returns the point of a snapshot, with the settings that the manifest has for that step."""
    folder = snapshot.parent
    manifest = read_manifest(folder)
    advice = "To start from its weights, drop --branch."
    steps = [entry.step for entry in manifest.snapshots if entry.file == snapshot.name]
    if manifest.problem:
        raise InputError(f"{manifest.problem} So the settings of {snapshot.name} are unknown. {advice}")
    if not (manifest.settings and manifest.plans and steps):
        raise InputError(f"The manifest of {folder} lacks the settings of {snapshot.name}. {advice}")
    step = max(steps)
    plan = [manifest.plans[0], *(plan for plan in manifest.plans if plan.step < step)][-1]
    latest = manifest.settings
    data = latest.options.data if plan.data.digest == latest.dataset.digest else plan.data.path
    settings = Settings(
        recipe_document=plan.recipe_document,
        options=replace(latest.options, data=data, mirror=plan.data.mirror),
        dataset=replace(latest.dataset, digest=plan.data.digest, images=plan.data.images),
    )
    return Point(folder, step, settings, snapshot=snapshot.absolute())


def _as_parent(point: Point) -> Parent:
    """Returns what a branch's manifest says of its parent."""
    manifest = read_manifest(point.folder)
    # --reproduce would replay a history with a gap wrongly, whereas it refuses one that lacks its beginning.
    plans = manifest.plans_from_the_beginning if point.checkpoint and not manifest.has_damaged_plans else []
    file = point.checkpoint.path if point.checkpoint else point.snapshot
    return Parent(
        run=os.path.abspath(point.folder),
        step=point.step,
        kimg=point.kimg,
        file=file.name if file else None,
        plans=[plan for plan in plans if plan.step < point.step],
    )


def _find_latest(config: RunConfig) -> tuple[Path, tuple[str, ...]]:
    """Returns the latest run that has whichever of --data, --desc and --extend the command gives, and notes."""
    outdir = user_path(config.outdir)
    folders = [folder for folder in folders_in(outdir) if not folder.name.endswith(f"-{REPRODUCTION}")]
    runs = without_copies(list(filter(has_checkpoint, folders)))
    if not runs:
        raise InputError(f"--resume latest: no run in {outdir} has a checkpoint. Is --outdir right?")
    if asked := {name: text for name in ("data", "desc", "extend") if (text := getattr(config, name))}:
        own = _own_runs(config, {run: saved for run in runs if (saved := next(unchecked_checkpoints(run), None))})
        if not own:
            flags = " and ".join(f"--{name} {text}" for name, text in asked.items())
            there = first_few([run.name for run in reversed(runs)])
            raise InputError(f"--resume latest: no run in {outdir} has {flags}. Give --resume one of these: {there}.")
        return latest_of(own), ()
    run = latest_of(runs)
    later = [other.name for other in reversed(folders) if number_of(other.name) > number_of(run.name) >= 0]
    return run, (f"Passing over {first_few(later)}, for lack of a checkpoint.",) if later else ()


def has_description(folder: Path, options: Options, desc: str) -> bool:
    """Says whether the run was given that --desc. A checkpoint that does not record one leaves it to the name."""
    return options.desc == desc if options.desc else folder.name.endswith(f"-{desc}")


def _own_runs(config: RunConfig, runs: _Runs) -> _Runs:
    """Narrows the runs down to those that this very command may have started."""

    def those(test: Callable[[Path, Checkpoint], bool]) -> _Runs:
        return {run: saved for run, saved in runs.items() if test(run, saved)}

    if desc := config.desc:
        runs = those(lambda run, saved: has_description(run, saved.document.options, desc))
    if config.extend:
        extension = ExtensionFile.read(config.extend)
        # If the file has been edited, no run has it. The refusal of the latest one then explains that.
        runs = those(lambda run, saved: saved.recipe.extension == extension) or runs
    if data := config.data:
        by_place = those(lambda run, saved: _lies_at(user_path(data), saved))
        # A lone run is taken as it is. If its dataset is another, the check of that says how they differ.
        runs = by_place or (runs if len(runs) == 1 else those(lambda run, saved: holds_images_of(data, saved.document)))
    if not desc:
        runs = those(lambda run, saved: not saved.document.options.desc) or runs
    unchanged = those(
        lambda _, saved: departures(config, saved.recipe, saved.document.options.settings).keys() <= {"kimg"}
    )
    return unchanged or runs


def _lies_at(data: Path, saved: Checkpoint) -> bool:
    places = places_of_dataset(saved.path.parent, saved.document)
    return os.path.realpath(data) in map(os.path.realpath, places)
