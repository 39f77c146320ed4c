"""What a run stores about itself, as types: the manifest with its entries, and the document in each checkpoint.

The fields are named as the keys in the files: see docs/reference/formats.md. A field has a default only if some files
lack its key. The manifest is decoded entry by entry, so that one damaged entry costs neither the report nor the run.
"""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from dnnlib.errors import InputError
from dnnlib.files import write_text
from training.config.changes import Setup, describe_changes
from training.config.recipe import Recipe
from training.data.contents import Contents
from training.rundir.codec import MISMATCH, Count, Json, Record, decode, encode, salvage
from training.rundir.progress import Progress

MANIFEST_NAME = "manifest.json"
_MANIFEST_FORMAT = 1

_Kimg = Annotated[float, msgspec.Meta(ge=0, lt=1e100)]
_R = TypeVar("_R", bound=Record)


class Transfer(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The snapshot that a run's first weights come from. Only a branch takes over ADA's p with them."""

    path: str
    sha256: str
    augment_p: float | None = None


class Options(Record, frozen=True, kw_only=True):
    """The settings that a run remembers besides its recipe. Those that nothing reads by name are in `extra`."""

    data: str | None = None
    cond: bool = False
    mirror: bool = False
    mirror_y: bool = False
    alpha: bool = False
    subset: int | None = None
    resolution: int | str | None = None
    resume_kimg: float = 0
    desc: str | None = None
    transfer: Transfer | None = None
    # The --resume that the run began with, as it was typed.
    source: str | None = None

    @property
    def seed_chooses_images(self) -> bool:
        return bool(self.subset or self.holdout)

    @property
    def holdout(self) -> int | None:
        return self._later_count("holdout") or None

    @property
    def patience(self) -> int:
        return self._later_count("patience")

    def _later_count(self, name: str) -> int:
        """Reads an option from `extra`. As a field, it would be added to the files of earlier releases."""
        value = self.extra.get(name)
        return value if isinstance(value, int) else 0

    @property
    def settings(self) -> dict[str, Any]:
        """The values, under the names of RunConfig's fields."""
        return {name: value for name, value in encode(self).items() if name not in ("transfer", "source")}


class DatasetRecord(Record, frozen=True, kw_only=True):
    """Identifies a run's dataset by its contents. `labels` is a digest too."""

    digest: str
    images: Count
    resolution: int | str
    channels: Count
    labels: str
    # The dataset's path relative to the run folder, which finds it again after both have been moved.
    from_run_folder: str | None

    @classmethod
    def of(cls, contents: Contents, from_run_folder: str | None = None) -> "DatasetRecord":
        return cls(
            digest=contents.digest,
            images=len(contents.checksums),
            resolution=contents.shape.size,
            channels=contents.shape.channels,
            labels=contents.labels,
            from_run_folder=from_run_folder,
        )


class DataEntry(Record, frozen=True, kw_only=True):
    """The images that a run trained on under one plan. `path` is None for the built-in sample."""

    path: str | None
    mirror: bool
    digest: str
    images: Count


class _WithRecipe(Record, frozen=True, kw_only=True):
    """A record with a recipe, which is kept exactly as `Recipe.to_document` wrote it, and checked when it is read."""

    recipe_document: Json = msgspec.field(name="recipe")

    def __post_init__(self) -> None:
        _parse_recipe(json.dumps(self.recipe_document))

    @property
    def recipe(self) -> Recipe:
        return _parse_recipe(json.dumps(self.recipe_document))


@functools.lru_cache
def _parse_recipe(text: str) -> Recipe:
    """Cached because checking a recipe is slow, and a manifest repeats the same one in most of its plans."""
    return Recipe.from_document(json.loads(text))


class Settings(_WithRecipe, frozen=True, kw_only=True):
    """What a run trains, and on what. The manifest and every checkpoint begin with these three keys."""

    options: Options
    dataset: DatasetRecord

    @property
    def data(self) -> DataEntry:
        options, dataset = self.options, self.dataset
        return DataEntry(path=options.data, mirror=options.mirror, digest=dataset.digest, images=dataset.images)

    def is_same_as(self, other: "Settings") -> bool:
        return (self.recipe, self.options, self.dataset) == (other.recipe, other.options, other.dataset)


class Counters(Record, frozen=True, kw_only=True):
    """The integers of the training state: its step, the logits in ADA's sum, and each optimiser's updates."""

    step: Count
    sign_count: Count
    g_updates: Count
    d_updates: Count


class CheckpointDocument(Settings, frozen=True, kw_only=True):
    counters: Counters
    progress: Progress

    @property
    def early_ending(self) -> str:
        """Why the run has finished at this step whatever its --kimg, or "" if it has not."""
        standing = self.progress.standing
        return standing.summary if standing and standing.exhausts(self.options.patience) else ""

    @property
    def is_finished(self) -> bool:
        return self.counters.step >= self.recipe.steps or bool(self.early_ending)


class CardEntry(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A card of a plan. The CPU has only a name."""

    node: int | None = None
    index: int | None
    uuid: str | None
    name: str
    memory_mib: Count | None


class RankEntry(CardEntry, frozen=True, kw_only=True):
    batch: Count
    # The rank's generated samples in each phase. Without them, they were shared in proportion to `batch`.
    fakes: dict[str, Count] = msgspec.field(default_factory=dict)
    micro_batch: Count
    predicted_mib: Count | None = None


class SkippedCard(CardEntry, frozen=True, kw_only=True):
    reason: str


class CardPlan(Record, frozen=True, kw_only=True):
    """Which card does what, as gpu_planner writes it. This is also what plan.json holds."""

    simulated: bool
    ranks: Annotated[list[RankEntry], msgspec.Meta(min_length=1)]
    skipped: list[SkippedCard]
    notes: list[str]


class Computing(Record, frozen=True, kw_only=True):
    """The number of loader workers, and the fields of ComputeSettings. Most of those are in `extra`."""

    deterministic: bool
    workers: Count

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that can change how the result rounds, under the names of RunConfig's fields."""
        return {"invariant": False, **self.extra, "deterministic": self.deterministic}


class SourceCode(Record, frozen=True, kw_only=True):
    revision: str | None
    digest: str


class PlanEntry(_WithRecipe, frozen=True, kw_only=True, omit_defaults=True):
    """How a run worked from `step` on. There is one for each start of the ranks and each rebalancing."""

    step: Count
    kimg: _Kimg
    started: str
    reason: str
    data: DataEntry
    computing: Computing
    plan: CardPlan
    rig_device: str | None
    transport: str
    numerics: list[str]
    kernels: bool
    threads: Count
    cpu: str
    cpu_instructions: str | None = None
    versions: dict[str, Any]
    source: SourceCode
    # Under --invariant this has, for each rank, a digest of the bits that it gave for a trial unit.
    unit_digests: list[str] | None = None

    @property
    def setup(self) -> Setup:
        return Setup(self.recipe, self.data.mirror, self.data.digest, self.data.images)


class SnapshotEntry(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A snapshot that the run has written. Of several entries with the same `file`, the file holds the last.

    `file` is None if it has been overwritten by work that was later undone.
    """

    step: Count
    kimg: _Kimg
    file: str | None
    size: Count | None = msgspec.field(default=None, name="bytes")
    digest: str


class Parent(Record, frozen=True, kw_only=True):
    """The point that a branch began at. It has the parent's plans up to there, so a branch can be reproduced alone."""

    run: str
    step: Count
    kimg: _Kimg
    file: str | None
    plans: list[PlanEntry]


class Change(Record, frozen=True, kw_only=True):
    """A change in what a run learns, in words."""

    kimg: float
    text: str


class _DamagedEntry(NamedTuple):
    """An entry that could not be decoded. It is written back as it was, so that someone can still repair it."""

    key: str
    place: int
    stored: Any


@dataclass(kw_only=True)
class Manifest:
    """All that could be read of manifest.json. `problem` is a message about the first thing that could not."""

    settings: Settings | None = None
    parent: Parent | None = None
    plans: list[PlanEntry] = field(default_factory=list)
    snapshots: list[SnapshotEntry] = field(default_factory=list)
    damaged: list[_DamagedEntry] = field(default_factory=list)
    problem: str | None = None

    @property
    def plans_from_the_beginning(self) -> list[PlanEntry]:
        """The plans of the runs that this one has branched from, followed by its own."""
        return [*self.parent.plans, *self.plans] if self.parent else self.plans

    @property
    def has_damaged_plans(self) -> bool:
        return any(entry.key != "snapshots" for entry in self.damaged)

    def check_intact(self) -> Settings:
        """Returns the settings, or raises InputError if any part of the manifest could not be read."""
        if self.problem or not self.settings:
            raise InputError(self.problem)
        return self.settings

    def changes(self) -> list[Change]:
        """Returns where the run branched off, and where its settings or images changed. A new --kimg does not count."""
        if not self.parent:
            return changes_along(self.plans)
        branching = Change(kimg=self.parent.kimg, text=f"Branched from {PurePath(self.parent.run).name}.")
        return [branching, *changes_along([*self.parent.plans[-1:], *self.plans])]


def changes_along(plans: Sequence[PlanEntry]) -> list[Change]:
    """Returns where the settings or the images changed from one plan to the next. A new --kimg does not count."""
    changes = []
    for before, after in itertools.pairwise(plans):
        if words := [text for name, text in describe_changes(before.setup, after.setup).items() if name != "kimg"]:
            changes.append(Change(kimg=after.kimg, text=" ".join(words)))
    return changes


class _Sections(Record, frozen=True, kw_only=True):
    """The top level of manifest.json, with its entries not yet decoded."""

    format: int | None = None
    parent: Any = None
    plans: list[Any] | None = None
    snapshots: list[Any] | None = None


class _Step(Record, frozen=True, kw_only=True):
    step: int = -1


def read_manifest(folder: Path) -> Manifest:
    """Returns whatever can be read of a run's manifest. Use `Manifest.check_intact` where all of it is needed."""
    path = folder / MANIFEST_NAME
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        return Manifest(problem=f"Cannot read {path}: {error.strerror}.")
    except (ValueError, RecursionError) as error:
        return Manifest(problem=f"{path} is not valid JSON: {error}.")
    sections = salvage(document, _Sections) if isinstance(document, dict) else _Sections()
    problems = []
    damaged = []
    if sections.format is None:
        problems.append(f"{path} is not the manifest of a training run.")
    elif sections.format > _MANIFEST_FORMAT:
        problems.append(f"{path} has format {sections.format}, and needs a newer stylegan2-hetero.")
    elif sections.plans is None or sections.snapshots is None:
        problems.append(f'{path} is damaged: "plans" and "snapshots" must be lists.')

    def entries(key: str, stored: Sequence[Any] | None, kind: type[_R], defaults: Json | None = None) -> list[_R]:
        decoded = []
        for place, entry in enumerate(stored or ()):
            try:
                decoded.append(decode(defaults | entry if defaults and isinstance(entry, dict) else entry, kind))
            except MISMATCH as error:
                problems.append(f'{path} is damaged in entry {place + 1} of "{key}": {error}.')
                damaged.append(_DamagedEntry(key, place, entry))
        return decoded

    try:
        settings = decode(sections.extra, Settings)
    except MISMATCH as error:
        problems.append(f"{path} is damaged: {error}.")
        settings = None
    # The first release could not change a run's images, so its plans do not say which they were.
    plans = entries("plans", sections.plans, PlanEntry, {"data": encode(settings.data)} if settings else None)
    snapshots = entries("snapshots", sections.snapshots, SnapshotEntry)
    parents = entries("parent", [] if sections.parent is None else [sections.parent], Parent)
    return Manifest(
        settings=settings,
        parent=parents[0] if parents else None,
        plans=plans,
        snapshots=snapshots,
        damaged=damaged,
        problem=problems[0] if problems else None,
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    assert manifest.settings is not None
    document: Json = {
        "format": _MANIFEST_FORMAT,
        "seed": manifest.settings.recipe.seed,
        **encode(manifest.settings),
        "parent": encode(manifest.parent) if manifest.parent else None,
        "plans": list(map(encode, manifest.plans)),
        "snapshots": list(map(encode, manifest.snapshots)),
    }
    for key, place, stored in manifest.damaged:
        if key == "parent":
            document[key] = document[key] or stored
        else:
            document[key].insert(place, stored)
    write_text(folder / MANIFEST_NAME, json.dumps(document, indent=2))


def history(folder: Path, step: int) -> Manifest:
    """Returns the part of a run's manifest that led up to `step`. If the manifest is lost, the history is empty.

    The snapshot of that very step is left out unless its file is there and whole, so that it is written again.
    """
    manifest = read_manifest(folder)
    entries = manifest.snapshots
    overwritten = {entry.file for entry in entries if entry.step > step}
    present = [entry for entry in entries if entry.step == step]
    whole = [entry for entry in present if _is_whole(folder, entry) and entry.file not in overwritten]
    if not whole:
        overwritten |= {entry.file for entry in present}
    # The entries that are dropped here were the only sign that these files hold later weights by now.
    earlier = [replace(entry, file=None) if entry.file in overwritten else entry for entry in entries]

    def is_undone(entry: _DamagedEntry) -> bool:
        return entry.key != "parent" and isinstance(entry.stored, dict) and salvage(entry.stored, _Step).step >= step

    return dataclasses.replace(
        manifest,
        plans=[plan for plan in manifest.plans if plan.step < step],
        snapshots=[*(entry for entry in earlier if entry.step < step), *whole],
        damaged=[entry for entry in manifest.damaged if not is_undone(entry)],
    )


def steps_of_changes(plans: Sequence[PlanEntry], kimg_counts: bool = False) -> set[int]:
    """Returns the steps at which the recipe or the images changed. A new --kimg counts only if `kimg_counts`."""

    def learned(plan: PlanEntry) -> Setup:
        return plan.setup if kimg_counts else plan.setup._replace(recipe=dataclasses.replace(plan.recipe, kimg=1))

    return {
        after.step
        for before, after in itertools.pairwise(plans)
        if before.setup != after.setup and learned(before) != learned(after)
    }


def _is_whole(folder: Path, snapshot: SnapshotEntry) -> bool:
    try:
        return snapshot.file is not None and os.path.getsize(folder / snapshot.file) >= (snapshot.size or 1)
    except OSError:
        return False
