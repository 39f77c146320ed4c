"""The runs of a sweep, each checked before any starts: as train.py would, and against what its folder holds."""

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError, NoCardError
from dnnlib.files import user_path
from dnnlib.settings import flag_of
from dnnlib.terminal import AS_IT_IS, tracked
from dnnlib.text import first_few
from gpu_planner.cards.card import Inventory
from gpu_planner.cards.discovery import discover
from gpu_planner.plans.request import Span, request_of
from gpu_planner.plans.selection import shortlist
from gpu_planner.plans.workload import Workload
from training.config.changes import spell
from training.config.run_config import RunConfig, config_of
from training.data.contents import read_contents
from training.inputs import Inputs
from training.launch.nodes import Nodes
from training.report.groups import experiment_of
from training.report.overview import branch_point
from training.rundir.checkpoint import unchecked_checkpoints
from training.rundir.record import DatasetRecord, Settings, read_manifest
from training.runs.continuation import has_finished
from training.runs.preparation import find_inputs
from training.runs.start import Point, Start, check_named, find_start
from training.runs.sweep.grid import Grid

# These settings decide which images are read and which metrics are computed. Finding those is slow, so it is done only
# once for the combinations that agree in them all.
_SLOW_TO_CHECK = (
    *("data", "cond", "alpha", "subset", "holdout", "resolution", "extend", "resume"),
    *("metrics", "num_images", "weights", "wandb"),
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepRun:
    """A run that the sweep is to have, whether or not it has begun."""

    config: RunConfig
    # These are the settings that the run would have if it began now, and for a branch its RUN@KIMG.
    settings: Settings
    parent: str | None
    # The run takes this part of the machine's cards. It is 1 on the CPU, where a run uses every core.
    share: Fraction

    @property
    def name(self) -> str:
        return str(self.config.name)

    @property
    def folder(self) -> Path:
        return user_path(self.config.outdir) / self.name

    @property
    def kimg(self) -> float:
        return self.settings.recipe.kimg

    def is_finished(self) -> bool:
        """Says whether nothing is left to do, without reading any weights. It refuses a folder that holds another run.

        train.py would continue that run with changed or remembered settings, and it would pass for one of the sweep's.
        """
        check_named(self.folder)
        if not (self.folder.is_dir() and (saved := next(unchecked_checkpoints(self.folder), None))):
            return False
        manifest = read_manifest(self.folder)
        wanted = experiment_of(self.settings) | {"branch": self.parent}
        found = experiment_of(saved.document) | {"branch": branch_point(manifest.parent)}
        # These promise that a whole run can be repeated, so they cannot be added to one that has trained without them.
        for name in ("invariant", "deterministic"):
            if getattr(self.config, name):
                wanted[name] = True
                found[name] = all(plan.computing.settings[name] for plan in manifest.plans if plan.step < saved.step)
        if self.config.accept_data_change:
            found["data"] = wanted["data"]
        if differences := [_difference(name, found[name], new) for name, new in wanted.items() if found[name] != new]:
            raise InputError(
                f"{self.folder} has other settings than this sweep would give it: {first_few(differences)}. "
                "Repeat the flags that it began with, or start other runs with another --outdir or --name."
            )
        recipe = dataclasses.replace(saved.recipe, kimg=self.kimg)
        start = Start(Point(self.folder, saved.step, saved.document, saved))
        return saved.step > recipe.steps or has_finished(start, recipe, self.config)


def checked_runs(grid: Grid, dry_run: bool) -> list[SweepRun]:
    """Returns the runs seed by seed, so that every combination has a result before any has a second."""
    checker = _Checker(dry_run)
    combinations = grid.combinations()
    with closing(tracked(combinations, len(combinations), "Checking the runs")) as each:
        firsts = [checker.first_run(grid, combination) for combination in each]
    for warning in checker.warnings:
        _log.warning(warning, extra=AS_IT_IS)
    if not grid.seeds:
        return firsts
    return [
        dataclasses.replace(run, config=dataclasses.replace(run.config, seed=seed, name=grid.name(combination, seed)))
        for seed in grid.seeds
        for combination, run in zip(combinations, firsts, strict=True)
    ]


class _Checker:
    """Checks one combination after another, and remembers what was slow to find."""

    def __init__(self, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._datasets: dict[tuple[Any, ...], DatasetRecord] = {}
        self._inventories: dict[str | None, Inventory] = {}
        self.warnings: dict[str, None] = {}

    def first_run(self, grid: Grid, combination: Mapping[str, Any]) -> SweepRun:
        """Returns the combination's run with the first seed. Its other runs differ in nothing that could be wrong."""
        seed = {"seed": grid.seeds[0]} if grid.seeds else {}
        try:
            own = {"name": grid.name(combination, 0), "dry_run": None, "wait": None}
            asked = config_of(grid.shared | dict(combination) | seed | own)
            inputs, dataset = self._find_inputs(asked)
            gpus, share = self._find_cards(asked)
        except InputError as error:
            flags = " ".join(f"{flag_of(name)} {spell(value)}" for name, value in combination.items())
            raise InputError(f"With {flags}: {error}" if flags else str(error)) from None
        recipe = inputs.recipe
        name = grid.name(combination, recipe.seed)
        # The batch is stated, since --cfg auto would derive another from the --gpus that a sweep adds. So is the
        # length, since a run that has begun would otherwise keep its own.
        config = dataclasses.replace(asked, name=name, gpus=gpus, wait=True, batch=recipe.batch, kimg=recipe.kimg)
        settings = Settings(recipe_document=recipe.to_document(), options=inputs.stored_options, dataset=dataset)
        return SweepRun(config, settings, branch_point(inputs.parent), share)

    def _find_inputs(self, named: RunConfig) -> tuple[Inputs, DatasetRecord]:
        """Returns what the run would begin with. Without its name, nothing is taken from a folder that it has."""
        config = dataclasses.replace(named, name=None, accept_data_change=named.branch and named.accept_data_change)
        start = find_start(config, Nodes(), None)
        if start.continues:
            raise InputError(
                f"--resume {config.resume} would continue that one run. Add --branch to go on from it in each of the "
                "sweep's runs, or give one of its snapshots to start them from its weights."
            )
        key = tuple(getattr(config, name) for name in _SLOW_TO_CHECK)
        is_quick = self._dry_run or key in self._datasets
        inputs = find_inputs(dataclasses.replace(config, dry_run=is_quick or None), Nodes(), start)
        if key not in self._datasets:
            self._datasets[key] = DatasetRecord.of(inputs.contents or read_contents(inputs.dataset))
        self.warnings |= dict.fromkeys(note for note in inputs.notes if note.startswith(("Warning:", "No metrics:")))
        return inputs, self._datasets[key]

    def _find_cards(self, config: RunConfig) -> tuple[int | str | None, Fraction]:
        """Returns the run's --gpus, and its part of the machine. It refuses cards that waiting could not bring."""
        if config.gpus == "cpu":
            return config.gpus, Fraction(1)
        if config.rig not in self._inventories:
            self._inventories[config.rig] = discover(config.rig, window=0)
        inventory = self._inventories[config.rig]
        request = request_of(config)
        models = list(dict.fromkeys(card.name for card in inventory.visible))
        if config.invariant and len(models) > 1 and not isinstance(request.gpus, tuple):
            warning = (
                f"Warning: each run takes whichever card is free, and {first_few(models)} may give different bits in "
                "spite of --invariant. CUDA_VISIBLE_DEVICES confines the sweep to one model."
            )
            self.warnings[warning] = None
        if config.gpus is None and inventory.visible:
            config = dataclasses.replace(config, gpus=len(request.split) if request.split else 1)
            request = request_of(config)
        try:
            shortlist(inventory, request, Workload())
        except NoCardError as error:
            if not error.transient:
                raise
        # Runs that name their cards, or take every free one, cannot go side by side.
        is_counted = isinstance(request.gpus, int | Span) and request.master is None
        return config.gpus, Fraction(request.least_cards, len(inventory.visible)) if is_counted else Fraction(1)


def _difference(name: str, found: Any, wanted: Any) -> str:
    if name in ("data", "resume", "extend"):
        return f"{flag_of(name)} differs"
    there, here = ("none" if value is None else spell(value) for value in (found, wanted))
    return f"{flag_of(name)} is {there}, not {here}"
