"""What is learned. A recipe and a dataset determine the result; the cards determine only the speed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dnnlib.errors import InputError
from training.augment.transforms import PIPES

_RECIPE_CARDS = 8  # for `auto` when --gpus states no number: the cards that happen to be free must not matter


@dataclass(frozen=True)
class Recipe:
    cfg: str
    batch: int
    group: int
    channel_base: int
    mapping_layers: int
    g_rate: float
    d_rate: float
    gamma: float
    ema_kimg: float
    ema_ramp: float | None = None
    kimg: float = 25000
    channel_max: int = 512
    latent_dim: int = 512
    d_architecture: str = "resnet"
    pl_weight: float = 2
    mixing: float = 0.9
    conv_clamp: float | None = 256
    num_fp16_res: int = 4
    frozen_layers: int = 0
    transforms: tuple[str, ...] = PIPES["bgc"]
    augment_p: float = 0
    ada_target: float | None = 0.6  # None keeps p fixed
    ada_kimg: float = 500
    seed: int = 0
    # These differ only after a transfer from an unusual snapshot.
    w_dim: int | None = None  # None is `latent_dim`
    mapping_rate: float = 0.01
    d_mapping_layers: int = 8

    @property
    def steps(self) -> int:
        return max(1, -(-whole_images(self.kimg) // self.batch))


@dataclass(frozen=True)
class RecipeFlags:
    """The flags that shape a recipe, under their own names. None is 'not given'."""

    cfg: str = "auto"
    batch: int | None = None
    gamma: float | None = None
    kimg: float | None = None
    cbase: int | None = None
    cmax: int | None = None
    glr: float | None = None
    dlr: float | None = None
    map_depth: int | None = None
    mbstd_group: int | None = None
    ema_kimg: float | None = None
    freezed: int | None = None
    aug: str | None = None
    p: float | None = None
    target: float | None = None
    augpipe: str | None = None
    fp32: bool = False
    seed: int = 0


# The flags that simply set a field.
FIELDS = {
    **{name: name for name in ("cfg", "batch", "gamma", "kimg", "ema_kimg", "seed")},
    "cbase": "channel_base",
    "cmax": "channel_max",
    "glr": "g_rate",
    "dlr": "d_rate",
    "map_depth": "mapping_layers",
    "mbstd_group": "group",
    "freezed": "frozen_layers",
}
_UNSTYLED: dict[str, Any] = {"pl_weight": 0, "mixing": 0}
_PRESETS = {
    recipe.cfg: recipe
    for recipe in (
        # name, batch, group, channel_base, mapping layers, rates, gamma, EMA half-life, EMA ramp, kimg
        Recipe("stylegan2", 32, 4, 32768, 8, 0.002, 0.002, 10, 10),
        Recipe("paper256", 64, 8, 16384, 8, 0.0025, 0.0025, 1, 20),
        Recipe("paper512", 64, 8, 32768, 8, 0.0025, 0.0025, 0.5, 20),
        Recipe("paper1024", 32, 4, 32768, 8, 0.002, 0.002, 2, 10),
        Recipe("cifar", 64, 32, 32768, 2, 0.0025, 0.0025, 0.01, 500, 0.05, 100000, d_architecture="orig", **_UNSTYLED),
        Recipe("demo", 32, 4, 512, 2, 0.006, 0.006, 1, 10, 0.05, 80, channel_max=32, latent_dim=64, **_UNSTYLED),
    )
}
RECIPE_NAMES = ("auto", *_PRESETS)


def whole_images(kimg: float) -> int:
    return math.ceil(round(kimg * 1000, 6))  # 1.001 * 1000 is not quite 1001


def make_recipe(
    flags: RecipeFlags,
    resolution: int,
    stated_cards: int | None,
    transfer: bool,
    architecture: Callable[[int], dict[str, Any]] | None = None,
) -> Recipe:
    """`architecture` is given the usual channel base, and returns a snapshot's fields. Flags overrule those."""
    if flags.cfg == "auto":
        recipe = _auto(resolution, flags.batch or _auto_batch(resolution, stated_cards or _RECIPE_CARDS))
    else:
        recipe = _PRESETS[flags.cfg]
    adopted = architecture(recipe.channel_base) if architecture else {}
    overrides = {field: value for flag, field in FIELDS.items() if (value := getattr(flags, flag)) is not None}
    recipe = _with_augmentation(replace(recipe, **adopted | overrides), flags)
    if flags.fp32:
        recipe = replace(recipe, conv_clamp=None, num_fp16_res=0)
    if transfer:
        recipe = replace(recipe, ada_kimg=100, ema_ramp=None)
    if recipe.channel_base < resolution:
        raise InputError(
            f"A channel base of {recipe.channel_base} leaves no channel at {resolution} px. "
            f"Give --cbase {resolution} or more{'' if flags.cbase else ', or another --cfg'}."
        )
    return recipe


def recipe_from(document: dict[str, Any]) -> Recipe:
    return Recipe(**{**document, "transforms": tuple(document["transforms"])})


def flags_of(recipe: Recipe) -> dict[str, Any]:
    """The value of each of `RecipeFlags` that agrees with it. None where the flag does not apply."""
    mode = "noaug" if not recipe.transforms else "fixed" if recipe.ada_target is None else "ada"
    return {
        **{flag: getattr(recipe, field) for flag, field in FIELDS.items()},
        "aug": mode,
        "p": recipe.augment_p if mode == "fixed" else None,
        "target": recipe.ada_target,
        "augpipe": next((name for name, transforms in PIPES.items() if transforms == recipe.transforms), None),
        "fp32": not recipe.num_fp16_res,
    }


def upstream_difference(recipe: Recipe, flags: RecipeFlags, resolution: int, stated_cards: int | None) -> str | None:
    """Upstream's `auto` assumes one card unless told, and keeps that batch's gamma and EMA even under --batch."""
    if flags.cfg != "auto":
        return None
    theirs = _auto(resolution, _auto_batch(resolution, stated_cards or 1))
    candidates = (
        ("--batch", flags.batch, recipe.batch, theirs.batch),
        ("--gamma", flags.gamma, recipe.gamma, theirs.gamma),
        ("--ema-kimg", flags.ema_kimg, recipe.ema_kimg, theirs.ema_kimg),
    )
    needed = [f"{flag} {other:.10g}" for flag, given, ours, other in candidates if given is None and ours != other]
    if not needed:
        return None
    return f"NVIDIA's trainer derives other values from these flags. For those, add: {' '.join(needed)}"


def _auto_batch(resolution: int, cards: int) -> int:
    return max(min(cards * min(4096 // resolution, 32), 64), cards)


def _auto(resolution: int, batch: int) -> Recipe:
    rate = 0.002 if resolution >= 1024 else 0.0025
    return Recipe(
        cfg="auto",
        batch=batch,
        group=min(batch, 4),
        channel_base=32768 if resolution >= 512 else 16384,
        mapping_layers=2,
        g_rate=rate,
        d_rate=rate,
        gamma=0.0002 * resolution**2 / batch,
        ema_kimg=batch * 10 / 32,
        ema_ramp=0.05,
    )


def _with_augmentation(recipe: Recipe, flags: RecipeFlags) -> Recipe:
    mode = flags.aug or "ada"
    if (flags.p is not None) != (mode == "fixed"):
        raise InputError("--aug fixed needs --p." if flags.p is None else f"--p needs --aug fixed, not --aug {mode}.")
    if flags.target is not None and mode != "ada":
        raise InputError(f"--target needs --aug ada, not --aug {mode}.")
    if flags.augpipe and mode == "noaug":
        raise InputError("--augpipe has no effect with --aug noaug. Drop one of them.")
    return replace(
        recipe,
        transforms=() if mode == "noaug" else PIPES[flags.augpipe or "bgc"],
        augment_p=flags.p or 0,
        ada_target=(recipe.ada_target if flags.target is None else flags.target) if mode == "ada" else None,
    )
