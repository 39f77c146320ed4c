"""Derives a recipe from settings, and settings from a recipe."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from dnnlib.errors import InputError
from dnnlib.settings import settings_of
from dnnlib.text import counted
from training.config.augpipe import parse_augpipe, spell_augpipe
from training.config.recipe import FORKS_PRESETS, PRESETS, Recipe, whole_images
from training.config.run_config import RunConfig, check_augmentation, given
from training.config.sizes import ImageShape

# The settings that simply set a field of the recipe, with that field.
RECIPE_FIELDS = {name: setting.recipe for name, setting in settings_of(RunConfig).items() if setting.recipe}
# What --fp32 does to a recipe.
WITHOUT_16_BITS = {"conv_clamp": None, "num_fp16_res": 0}

# `auto` assumes this many cards unless --gpus states a number: which cards happen to be free must not matter.
_RECIPE_CARDS = 8
_FIXED_P = 0.2
# Under --batch-start, each of the smaller batches lasts for this many steps. See docs/internals/learning.md.
_STAGE_STEPS = 2000
_ONLY_IN_STYLEGAN3 = ("batch_gpu", "cbase", "cmax", "glr", "dlr", "map_depth", "mbstd_group", "tick", "desc")


def make_recipe(
    config: RunConfig,
    shape: ImageShape,
    stated_cards: int | None = None,
    architecture: Callable[[int], dict[str, Any]] | None = None,
) -> Recipe:
    """Returns the recipe that --cfg stands for, with the other settings applied.

    For transfer learning, `architecture` takes the usual channel base, and returns the snapshot's fields of a recipe.
    """
    check_augmentation(config)
    recipe = base_recipe(config.cfg or "auto", shape, config.batch or _auto_batch(shape, stated_cards or _RECIPE_CARDS))
    changes: dict[str, Any] = (
        {**architecture(recipe.channel_base), "ada_kimg": 100, "ema_ramp": None} if architecture else {}
    )
    changes |= {RECIPE_FIELDS[name]: value for name, value in given(config).items() if name in RECIPE_FIELDS}
    changes["transforms"] = () if config.aug == "noaug" else parse_augpipe(config.augpipe or "bgc")
    changes["image_offset"] = whole_images(config.resume_kimg or 0)
    if config.aug in ("noaug", "fixed"):
        changes["ada_target"] = None
    if config.aug == "fixed":
        changes.setdefault("augment_p", _FIXED_P)
    # By default w is as wide as z, but --z-dim alone must not change it.
    if config.z_dim:
        changes.setdefault("w_dim", recipe.latent_dim)
    if config.blur_percent and not architecture:
        changes["blur_kimg"] = changes.get("kimg", recipe.kimg) * config.blur_percent / 100
    if config.fp32:
        changes |= WITHOUT_16_BITS
    recipe = replace(recipe, **changes)
    if recipe.kimg <= recipe.kimg_at(0):
        raise InputError(f"--kimg is the total, so it must be above --resume-kimg {recipe.kimg_at(0):g}.")
    if recipe.channel_base < (side := recipe.resolution_for(shape)):
        raise InputError(
            f"A channel base of {recipe.channel_base} leaves no channel at {side} px. "
            f"Give --cbase {side} or more{'' if config.cbase else ', or another --cfg'}."
        )
    if recipe.frozen_mapping > recipe.mapping_layers:
        raise InputError(
            f"--freezeM {recipe.frozen_mapping}: the mapping has {counted(recipe.mapping_layers, 'layer')}."
        )
    return _with_doublings(recipe, config, config.batch_start) if config.batch_start else recipe


def _with_doublings(recipe: Recipe, config: RunConfig, start: int) -> Recipe:
    if start > recipe.batch:
        raise InputError(f"--batch-start {start} is above the batch of {recipe.batch}. Lower it, or raise --batch.")
    if start < min(recipe.group, recipe.batch):
        raise InputError(
            f"--batch-start {start} is below the minibatch-stddev group of {recipe.group}. "
            f"Raise it, or give --mbstd-group {start}."
        )
    count = ((recipe.batch - 1) // start).bit_length()
    lengths = (_STAGE_STEPS * start * 2**number for number in range(count))
    follows = recipe.cfg == "auto"
    return replace(
        recipe,
        doublings=tuple(recipe.image_offset + images for images in accumulate(lengths)),
        gamma_follows=follows and config.gamma is None,
        ema_follows=follows and config.ema_kimg is None,
    )


def check_shares_can_grow(config: RunConfig, recipe: Recipe, step: int, advice: str) -> None:
    """Refuses shares by hand if the batch is still to grow after that step."""
    if config.batch_split and recipe.grows_after(step):
        raise InputError(
            f"--batch-split gives the shares of one batch, but under --batch-start {recipe.batch_start} the batch "
            f"grows until {recipe.stages[-1].images / 1000:g} kimg. {advice}"
        )


def base_recipe(cfg: str, shape: ImageShape, batch: int) -> Recipe:
    """Returns what --cfg stands for. `auto` depends on the images and the batch, and `demo` leaves no block empty."""
    if cfg == "demo":
        return replace(PRESETS[cfg], channel_base=max(PRESETS[cfg].channel_base, shape.resolution))
    return _auto(shape, batch) if cfg == "auto" else (PRESETS | FORKS_PRESETS)[cfg]


def settings_for(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that agree with that recipe. A setting that does not apply to it is None."""
    mode = "noaug" if not recipe.transforms else "fixed" if recipe.ada_target is None else "ada"
    return {
        **{name: getattr(recipe, field) for name, field in RECIPE_FIELDS.items()},
        "w_dim": recipe.w_dim or recipe.latent_dim,
        "aug": mode,
        "p": recipe.augment_p if mode == "fixed" else None,
        "initstrength": recipe.augment_p if mode == "ada" else None,
        "augpipe": spell_augpipe(recipe.transforms) or None,
        "ada_kimg": recipe.ada_kimg if mode == "ada" else None,
        "max_p": recipe.max_p if mode == "ada" else None,
        "fp32": not recipe.num_fp16_res,
    }


def upstream_difference(recipe: Recipe, config: RunConfig, shape: ImageShape, stated_cards: int | None) -> str | None:
    """Returns a note with the flags that would give NVIDIA's values, or None if no flag is needed.

    NVIDIA's `auto` assumes one card unless told, and keeps that batch's gamma and EMA even under --batch. Flags
    that only NVlabs/stylegan3 has give away that its `stylegan2` may be meant.
    """
    if recipe.cfg == "stylegan2" and config.ema_kimg is None and given(config).keys() & set(_ONLY_IN_STYLEGAN3):
        ema = recipe.batch * 10 / 32
        flags = [] if ema == recipe.ema_kimg else [f"--ema-kimg {ema:g}"]
        if config.ema_ramp is None and config.resume is None:
            flags.append("--ema-ramp 0.05")
        return (
            f"In NVlabs/stylegan3, --cfg stylegan2 has another EMA. For that, add: {' '.join(flags)}" if flags else None
        )
    if recipe.cfg != "auto":
        return None
    theirs = _auto(shape, _auto_batch(shape, stated_cards or 1))
    candidates = (
        ("--batch", config.batch, recipe.batch, theirs.batch),
        ("--gamma", config.gamma, recipe.gamma, theirs.gamma),
        ("--ema-kimg", config.ema_kimg, recipe.ema_kimg, theirs.ema_kimg),
    )
    needed = [f"{flag} {other:.10g}" for flag, asked, ours, other in candidates if asked is None and ours != other]
    if not needed:
        return None
    where = f"On {counted(stated_cards, 'card')}" if stated_cards else "On one card, which is its default"
    return f"{where}, NVIDIA's trainer derives other values from these flags. For those, add: {' '.join(needed)}"


def _auto_batch(shape: ImageShape, cards: int) -> int:
    return max(min(cards * min(4096 // shape.resolution, 32), 64), cards)


def _auto(shape: ImageShape, batch: int) -> Recipe:
    lr = 0.002 if shape.resolution >= 1024 else 0.0025
    return Recipe(
        cfg="auto",
        batch=batch,
        group=min(batch, 4),
        channel_base=32768 if shape.resolution >= 512 else 16384,
        mapping_layers=2,
        g_lr=lr,
        d_lr=lr,
        gamma=0.0002 * shape.pixels / batch,
        ema_kimg=batch * 10 / 32,
        ema_ramp=0.05,
    )
