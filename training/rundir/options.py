"""Reads training_options.json and plan.json, which the launcher writes for people and for the report."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from dnnlib.errors import InputError
from training.config.sizes import parse_size
from training.rundir.codec import MISMATCH, Count, Finite, Json, Record, decode, read_object, salvage
from training.rundir.record import CardPlan

OPTIONS_NAME = "training_options.json"
PLAN_NAME = "plan.json"


class RecipeOutline(Record, frozen=True, kw_only=True):
    """The parts of a recipe that a report shows. They can be read even if the rest of the recipe cannot."""

    cfg: str | None = None
    batch: Count | None = None
    kimg: Finite | None = None
    ada_target: Finite | None = None


class TrainingSet(Record, frozen=True, kw_only=True):
    """The dataset as NVIDIA's tools describe it, under "training_set_kwargs". `max_size` is its number of images."""

    path: str | None = None
    resolution: int | str | None = None
    max_size: Count | None = None
    use_labels: bool = False
    xflip: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """The images' width and height, or zeros if they are unknown."""
        try:
            return parse_size(str(self.resolution))
        except InputError:
            return 0, 0


class TrainingOptions(NamedTuple):
    recipe: RecipeOutline
    training_set: TrainingSet
    desc: str | None
    simulated: bool
    # The whole file, for the report's table of all settings.
    document: Json


class _Sections(Record, frozen=True, kw_only=True):
    recipe: Json = msgspec.field(default_factory=dict)
    training_set_kwargs: Json = msgspec.field(default_factory=dict)
    desc: str | None = None
    simulated: bool = False


def read_training_options(folder: Path) -> TrainingOptions:
    """Returns whatever can be read of the file. A value that is missing or damaged is left at its default."""
    document = read_object(folder / OPTIONS_NAME)
    sections = salvage(document, _Sections)
    recipe = salvage(sections.recipe, RecipeOutline)
    training_set = salvage(sections.training_set_kwargs, TrainingSet)
    return TrainingOptions(recipe, training_set, sections.desc, sections.simulated, document)


def read_plan(folder: Path) -> CardPlan:
    """Returns the plan that the ranks last started with, or one without cards if the file is missing or damaged."""
    try:
        return decode(read_object(folder / PLAN_NAME), CardPlan)
    except MISMATCH:
        return CardPlan(simulated=False, ranks=[], skipped=[], notes=[])
