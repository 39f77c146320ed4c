"""The table of ADA's transforms: for each, how a sample's values are drawn, and the stage that applies them.

The values are drawn on the host, in float64. So they are the same for every card, and cost no kernel launch. A stage
applies all its transforms in one pass over the images: the seven that move pixels, for example, become a single warp.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_utils.upload import Arrays
from training.augment.colour import colour_maps, recolour
from training.augment.corruptions import band_taps, cut_out, cutout_lines, filter_bands
from training.augment.geometry import move, position_matrices, warp_maps, without_still_samples
from training.config.augpipe import TRANSFORMS
from training.draws import Array, Draws

# Each transform's values, as [samples, values], by its name. They are neutral for a sample to which it does not apply.
Parameters = dict[str, Array]


class Batch(NamedTuple):
    """What the host knows of the images that are to be augmented."""

    samples: int
    channels: int
    height: int
    width: int
    skips_still_samples: bool  # The warp may leave out the samples that it would not move.


class Stage(NamedTuple):
    """One pass over the images. `prepare` turns parameters into arrays on the host, and `apply` gets those uploaded."""

    prepare: Callable[[Parameters, Batch], Arrays]
    apply: Callable[[Tensor, Mapping[str, Any], Draws], Tensor]


def _prepare_warp(parameters: Parameters, batch: Batch) -> Arrays:
    maps = warp_maps(position_matrices(parameters, batch.samples))
    if not batch.skips_still_samples:
        return {"maps": maps}
    maps, still = without_still_samples(maps, max(batch.height, batch.width))
    return {"maps": maps, "still": still}


def _add_noise(images: Tensor, values: Mapping[str, Any], draws: Draws) -> Tensor:
    return torch.addcmul(images, draws.normal("augment/noise", *images.shape[1:]), values["noise"][:, :, None, None])


_WARP = Stage(_prepare_warp, lambda images, values, draws: move(images, values["maps"], values.get("still")))
_RECOLOUR = Stage(
    lambda parameters, batch: {"colour": colour_maps(parameters, batch.samples, batch.channels)},
    lambda images, values, draws: recolour(images, values["colour"]),
)
_FILTER = Stage(
    lambda parameters, batch: {"taps": band_taps(parameters["imgfilter"], batch.channels)},
    lambda images, values, draws: filter_bands(images, values["taps"]),
)
_ADD_NOISE = Stage(lambda parameters, batch: {"noise": parameters["noise"]}, _add_noise)
_CUT_OUT = Stage(
    lambda parameters, batch: {"cutout": cutout_lines(parameters["cutout"], batch.width, batch.height)},
    lambda images, values, draws: cut_out(images, values["cutout"]),
)


class _Transform(NamedTuple):
    stage: Stage
    # Returns the values, from uniform draws, normal draws, and the image's width and height.
    draw: Callable[[Array, Array, Array | int], Array]
    values: int = 1
    # The value that leaves an image as it is.
    neutral: float = 0
    # Whether each of a sample's values is switched on by itself, rather than all together.
    independent: bool = False
    # Returns the probability of being switched on, for ADA's p.
    chance: Callable[[float], float] = lambda p: p


def _angle(uniform: Array) -> Array:
    return (2 * uniform - 1) * math.pi


def _chance_of_each_of_two(p: float) -> float:
    """Returns the probability for each of two independent events, so that at least one happens with probability p."""
    return 1 - math.sqrt(1 - p)


# The stages run in the order in which they first appear here.
_TABLE = {
    "xflip": _Transform(_WARP, lambda u, n, size: np.floor(2 * u)),
    "rotate90": _Transform(_WARP, lambda u, n, size: np.floor(4 * u)),
    "xint": _Transform(_WARP, lambda u, n, size: np.round((2 * u - 1) / 8 * size), values=2),
    "scale": _Transform(_WARP, lambda u, n, size: np.exp2(0.2 * n), neutral=1),
    # There is one angle before the anisotropic scaling, and another after it.
    "rotate": _Transform(
        _WARP, lambda u, n, size: _angle(u), values=2, independent=True, chance=_chance_of_each_of_two
    ),
    "aniso": _Transform(_WARP, lambda u, n, size: np.exp2(0.2 * n), neutral=1),
    "xfrac": _Transform(_WARP, lambda u, n, size: n / 8 * size, values=2),
    "brightness": _Transform(_RECOLOUR, lambda u, n, size: 0.2 * n),
    "contrast": _Transform(_RECOLOUR, lambda u, n, size: np.exp2(0.5 * n), neutral=1),
    "lumaflip": _Transform(_RECOLOUR, lambda u, n, size: np.floor(2 * u)),
    "hue": _Transform(_RECOLOUR, lambda u, n, size: _angle(u)),
    "saturation": _Transform(_RECOLOUR, lambda u, n, size: np.exp2(n), neutral=1),
    # These are the gains of four frequency bands.
    "imgfilter": _Transform(_FILTER, lambda u, n, size: np.exp2(n), values=4, neutral=1, independent=True),
    "noise": _Transform(_ADD_NOISE, lambda u, n, size: np.abs(0.1 * n)),
    # The values are the hole's centre, and the neutral one lies outside the image.
    "cutout": _Transform(_CUT_OUT, lambda u, n, size: u, values=2, neutral=-1),
}
_MAX_VALUES = 4


def draw_parameters(transforms: Iterable[str], p: float, size: Array | int, draws: Draws) -> Parameters:
    """Draws the samples' parameters. Every transform has draws of its own, so leaving one out changes no other."""
    # Each of these is [transform, sample, value].
    gates, uniform = draws.host_uniform("augment/uniform", len(TRANSFORMS), 2, _MAX_VALUES).transpose(2, 1, 0, 3)
    normal = draws.host_normal("augment/normal", len(TRANSFORMS), _MAX_VALUES).transpose(1, 0, 2)
    parameters = {}
    for name in transforms:
        place = TRANSFORMS.index(name)
        transform = _TABLE[name]
        count = transform.values
        applies = gates[place, :, : count if transform.independent else 1] < transform.chance(p)
        values = transform.draw(uniform[place, :, :count], normal[place, :, :count], size)
        parameters[name] = np.where(applies, values, transform.neutral)
    return parameters


def stages_of(parameters: Parameters) -> list[Stage]:
    """Returns the stages that apply those parameters, in order."""
    return list(dict.fromkeys(transform.stage for name, transform in _TABLE.items() if name in parameters))
