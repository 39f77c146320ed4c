"""Groups the runs that differ only in the seed, so that each is one sample of the same experiment.

What counts is all that determines what a run learns: its recipe, its images, its first weights, its precision, and any
changes on the way. Its cards, its name, its paths and its length do not.
"""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnlib.text import first_few
from training.config.recipe import Recipe
from training.config.run_config import names_that_are
from training.report.overview import Overview, compared_settings
from training.rundir.record import CardPlan, Settings, changes_along

# Runs can be kept apart by these settings, since their folders have them.
KEPT_SETTINGS = ("gpus", "desc", *names_that_are("fixed", "retunable", "remembered"))

# The parts of a run's name that are its own: the number that it begins with, and its seed.
_OWN_PARTS = re.compile(r"^[0-9]{5}-|(?:^|[-_. ])seed[-_=]?[0-9]+(?![^-_. ])")


class Sample(NamedTuple):
    """The mean of n values and their sample standard deviation. Each is None if there are too few values for it."""

    mean: float | None
    std: float | None
    n: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Sample":
        known = [value for value in values if value is not None and math.isfinite(value)]
        mean = statistics.mean(known) if known else None
        return cls(mean, statistics.stdev(known) if len(known) > 1 else None, len(known))


@dataclass(frozen=True)
class Group:
    """Runs with different seeds, in the order of those. `repeats` have one of the same seeds, and so add no sample."""

    runs: tuple[Overview, ...]
    repeats: tuple[Overview, ...] = ()

    @property
    def first(self) -> Overview:
        return self.runs[0]


def experiment_of(stored: Settings) -> dict[str, Any]:
    """Returns the settings that runs of one experiment share. Its images and first weights go by their contents."""
    options, dataset = stored.options, stored.dataset
    settings = compared_settings(stored) | {
        # Where the seed chooses the images, only their path says what they were chosen from.
        "data": options.data if options.seed_chooses_images else dataset.digest,
        "resolution": dataset.resolution,
        "resume": options.transfer.sha256 if options.transfer else None,
    }
    return {name: value for name, value in settings.items() if name not in ("seed", "kimg", "desc")}


def history_of(run: Overview) -> tuple[str, ...]:
    """Returns, in words, how the settings changed while the run trained, or while those that it branched from did."""
    changes = changes_along(run.manifest.plans_from_the_beginning)
    # --blur-percent is a part of the first --kimg, so the same percentage can mean different schedules.
    blur = run.stored.recipe.blur_kimg if run.stored else 0
    return (
        *(_fixed_while_growing(run.stored.recipe) if run.stored else []),
        *(f"At {change.kimg:g} kimg: {change.text}" for change in changes),
        *([f"The blur ends at {blur:g} kimg."] if blur else []),
    )


def cards_of(run: Overview) -> list[str]:
    """Returns each set of cards that the run has trained on, in words."""
    return list(dict.fromkeys(_describe(entry.plan) for entry in run.manifest.plans))


def setting_of(run: Overview, name: str) -> Any:
    """Returns a setting that the run remembers, or for "gpus" the cards that it has had."""
    if name == "gpus":
        return "; ".join(cards_of(run))
    return run.settings.get(name, run.stored.options.settings.get(name) if run.stored else None)


def grouped(runs: Sequence[Overview], by: Sequence[str] = ()) -> list[Group]:
    """Returns the groups, in the order of their first runs. Runs that differ in a setting of `by` are kept apart too.

    Of the runs with one seed, the one that has come furthest is the sample. A run without settings stands alone.
    """
    # A setting that another program has stored may be a list, so the keys are compared and not hashed.
    keys: list[Any] = []
    members: list[list[Overview]] = []
    for run in runs:
        key = run.stored and (experiment_of(run.stored), history_of(run), [setting_of(run, name) for name in by])
        if not key or key not in keys:
            keys.append(key)
            members.append([run])
        else:
            members[keys.index(key)].append(run)
    return list(map(_one_for_each_seed, members))


def names_of(groups: Sequence[Group]) -> list[str]:
    """Returns a name for each group, and no two alike: what its runs' names have in common, where that will do."""
    names = list(map(_common_name, groups))
    for spelled in (lambda run: run.name, lambda run: str(run.folder)):
        counts = Counter(names)
        names = [
            name if counts[name] == 1 else first_few(list(map(spelled, group.runs)), 1)
            for name, group in zip(names, groups, strict=True)
        ]
    return names


def _fixed_while_growing(recipe: Recipe) -> list[str]:
    """A given gamma or EMA may equal the one that `auto` ends with, and still mean another run under --batch-start."""
    if recipe.cfg != "auto" or not recipe.doublings:
        return []
    follows = {"--gamma": recipe.gamma_follows, "--ema-kimg": recipe.ema_follows}
    return [f"{flag} does not follow the batch." for flag in follows if not follows[flag]]


def _common_name(group: Group) -> str:
    names = [run.name for run in group.runs]
    stems = {_OWN_PARTS.sub("", name).lstrip("-_. ") for name in names}
    if len(names) == 1 or len(stems) > 1:
        return first_few(names, 1)
    return stems.pop() or os.path.basename(os.path.dirname(os.path.abspath(group.first.folder)))


def _one_for_each_seed(runs: list[Overview]) -> Group:
    # Scores and then age break a tie, so that a run is preferred to its reproduction.
    def preference(run: Overview) -> tuple[float, bool, str]:
        return -run.kimg, not run.best, run.manifest.plans[0].started if run.manifest.plans else ""

    samples: dict[int, Overview] = {}
    repeats = [
        run for run in sorted(runs, key=preference) if samples.setdefault(run.settings.get("seed", 0), run) is not run
    ]
    return Group(tuple(samples[seed] for seed in sorted(samples)), tuple(repeats))


def _describe(plan: CardPlan) -> str:
    counts = sorted(Counter(rank.name for rank in plan.ranks).items())
    cards = " + ".join(name if count == 1 else f"{count} x {name}" for name, count in counts)
    return f"{cards} (simulated)" if plan.simulated else cards
