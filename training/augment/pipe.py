"""The augmentation pipeline."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from torch_utils.ops.warp import has_kernels
from torch_utils.upload import Arrays
from training.augment.colour import colour_maps, recolour
from training.augment.corruptions import band_taps, cut_out, cutout_lines, filter_bands
from training.augment.geometry import move, position_matrices, warp_maps, without_still_samples
from training.augment.parameters import Parameters, draw_parameters
from training.config.transforms import BLIT, COLOUR, GEOMETRY, TRANSFORMS
from training.draws import Draws


class AugmentPipe(nn.Module):
    """Applies each of its transforms to each sample with probability `p`. In training it stays on the host."""

    p: Tensor

    def __init__(self, transforms: Iterable[str], p: float = 0.0) -> None:
        super().__init__()
        self.transforms = list(transforms)
        self.init_kwargs = {"transforms": self.transforms}
        vars(self).update(self.portable_kwargs)  # as snapshots record them
        self.register_buffer("p", torch.tensor(p, dtype=torch.float64))

    @property
    def portable_kwargs(self) -> dict[str, float]:
        return {name: float(name in self.transforms) for name in TRANSFORMS}

    def forward(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        """Augments the images. Without `draws`, torch's global generator picks a seed."""
        if draws is None:
            seed = int(torch.randint(1 << 62, ()))
            draws = Draws(seed, 0, "", tuple(range(len(images))), images.device, images.dtype)
        size = np.array(images.shape[:1:-1])
        return augment(images, lambda drawn: draw_parameters(self.transforms, float(self.p), size, drawn), draws)


def augment(images: Tensor, parameters_of: Callable[[Draws], Parameters], draws: Draws) -> Tensor:
    """Applies the parameters that `parameters_of` gives for the draws."""
    count, channels, height, width = images.shape
    kernels = has_kernels(images)
    skipping = kernels and images.dtype != torch.float64  # which would show the low-pass's eighth digit

    def host_values(drawn: Draws) -> Arrays:
        parameters = parameters_of(drawn)
        values = {}
        if parameters.keys() & {*BLIT, *GEOMETRY}:
            values["maps"] = warp_maps(position_matrices(parameters, count))
            if skipping:
                values["maps"], values["still"] = without_still_samples(values["maps"], max(height, width))
        if parameters.keys() & set(COLOUR):
            values["colour"] = colour_maps(parameters, count, channels)
        if "imgfilter" in parameters:
            values["taps"] = band_taps(parameters["imgfilter"], channels)
        if "noise" in parameters:
            values["noise"] = parameters["noise"]
        if "cutout" in parameters:
            values["cutout"] = cutout_lines(parameters["cutout"], width, height)
        return values

    # The plain warp sizes its tensors by the maps, and so needs them on the host. It is never part of a graph.
    on_host = None if kernels else host_values(draws)
    values = replace(draws, dtype=images.dtype).upload(lambda drawn: on_host or host_values(drawn))
    if "maps" in values:
        images = move(images, (on_host or values)["maps"], values.get("still"))
    if "colour" in values:
        images = recolour(images, values["colour"])
    if "taps" in values:
        images = filter_bands(images, values["taps"])
    if "noise" in values:
        noise = draws.normal("augment/noise", *images.shape[1:])
        images = torch.addcmul(images, noise, values["noise"][:, :, None, None])
    if "cutout" in values:
        images = cut_out(images, values["cutout"])
    return images
