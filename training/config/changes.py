"""Changes of settings in the course of a run: applies those allowed, refuses the rest, and describes them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dnnlib.errors import InputError
from dnnlib.settings import flag_of
from training.config.augpipe import parse_augpipe
from training.config.derivation import RECIPE_FIELDS, WITHOUT_16_BITS, settings_for
from training.config.recipe import Recipe
from training.config.run_config import RunConfig, check_augmentation, given, names_that_are


class Setup(NamedTuple):
    """All that determines what a run learns: its recipe, and its images. `digest` and `images` are the dataset's."""

    recipe: Recipe
    mirror: bool
    digest: str
    images: int


def retuned(recipe: Recipe, config: RunConfig, step: int, present_p: float) -> Recipe:
    """Returns the recipe with the settings that were given, to hold from `step` on. Nothing is derived anew."""
    own = settings_for(recipe)
    mode = config.aug or own["aug"]
    held_p = present_p if mode == "fixed" and config.p is None else config.p
    check_augmentation(replace(config, aug=mode))

    simple = set(names_that_are("retunable")) & RECIPE_FIELDS.keys() - {"batch"}
    changes: dict[str, Any] = {RECIPE_FIELDS[name]: value for name, value in given(config).items() if name in simple}
    transforms = parse_augpipe(config.augpipe) if config.augpipe else recipe.transforms
    changes["transforms"] = transforms or Recipe.transforms
    if mode == "noaug":
        changes |= {"transforms": (), "ada_target": None, "augment_p": 0}
    elif mode == "fixed":
        changes |= {"ada_target": None, "augment_p": held_p}
    elif own["aug"] != "ada":
        changes.setdefault("ada_target", Recipe.ada_target)
    if config.fp32 not in (None, own["fp32"]):
        changes |= WITHOUT_16_BITS if config.fp32 else {name: getattr(Recipe, name) for name in WITHOUT_16_BITS}
    # A gamma or an EMA that is given anew holds as it is, even while the batch is still growing.
    for field, follows in (("gamma", "gamma_follows"), ("ema_kimg", "ema_follows")):
        if changes.get(field) not in (None, getattr(recipe, field)):
            changes[follows] = False
    return replace(recipe.with_batch(config.batch or recipe.batch, step), **changes)


def departures(config: RunConfig, recipe: Recipe, options: Mapping[str, Any]) -> dict[str, str]:
    """Returns the given settings that differ from those of a run, each in words.

    A flag may repeat what the run has, so that the run's first command works again with `--resume` added.
    """
    own = {**options, **settings_for(recipe)}
    return {
        name: f"{_flag(name, value)} (the run has {'none' if own.get(name) is None else _flag(name, own[name])})"
        for name, value in given(config).items()
        if name in names_that_are("fixed", "retunable") and value != own.get(name)
    }


def refuse_changes(
    command: str, config: RunConfig, recipe: Recipe, options: Mapping[str, Any], allowed: Collection[str]
) -> None:
    """Refuses settings that would change the run, apart from those in `allowed`."""
    if changed := [words for name, words in departures(config, recipe, options).items() if name not in allowed]:
        raise InputError(
            f"{command}: that would change the run: {', '.join(changed)}. Only {', '.join(map(flag_of, allowed))} "
            "may change. To start a new run from its weights, give --resume one of its snapshots."
        )


def describe_changes(before: Setup, after: Setup) -> dict[str, str]:
    """Returns a sentence under the name of each setting that has changed, and one under "data" if the images have."""
    if before == after:
        return {}
    then, now = (settings_for(side.recipe) | {"mirror": side.mirror} for side in (before, after))
    changes = {
        name: f"{flag_of(name)} is {spell(now[name])}."
        if then[name] is None
        else f"{flag_of(name)} changes from {spell(then[name])} to {spell(now[name])}."
        for name in names_that_are("retunable")
        if now[name] not in (None, then[name])
    }
    if before.digest != after.digest and before.images == after.images:
        changes["data"] = "The dataset changes. Some images or labels differ."
    elif before.digest != after.digest:
        changes["data"] = f"The dataset changes. It goes from {before.images:,} to {after.images:,} images."
    return changes


def spell(value: object) -> str:
    """Returns a setting's value as it is typed."""
    return format(value, "g" if isinstance(value, float | bool) else "")


def _flag(name: str, value: object) -> str:
    return f"{flag_of(name)} {spell(value)}"
