"""The augmentation pipeline, which draws and applies the transforms of `transforms.py`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_utils.ops.warp import has_kernels
from torch_utils.upload import Arrays
from training.augment.transforms import Batch, Parameters, draw_parameters, stages_of
from training.config.augpipe import TRANSFORMS
from training.draws import Draws


class AugmentPipe(nn.Module):
    """Applies each of its transforms to each sample with probability `p`. In training it stays on the host."""

    p: Tensor

    def __init__(self, transforms: Iterable[str], p: float = 0.0) -> None:
        super().__init__()
        self.transforms = list(transforms)
        self.init_kwargs = {"transforms": self.transforms}
        # Snapshots record each transform as an attribute that is 1 or 0, as NVIDIA's do.
        vars(self).update(self.portable_kwargs)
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
    """Applies the parameters that `parameters_of` gives for the draws. A CUDA graph calls it again for every step."""
    kernels = has_kernels(images)
    samples, channels, height, width = images.shape
    # Skipping a sample that does not move changes its eighth digit, which would show in float64.
    batch = Batch(samples, channels, height, width, skips_still_samples=kernels and images.dtype != torch.float64)

    def prepare(parameters: Parameters) -> Arrays:
        return {name: a for stage in stages_of(parameters) for name, a in stage.prepare(parameters, batch).items()}

    parameters = parameters_of(draws)
    on_host = prepare(parameters)
    uploading = replace(draws, dtype=images.dtype)
    values: dict[str, Any] = uploading.upload(lambda drawn: prepare(parameters_of(drawn)) if draws.table else on_host)
    if not kernels and "maps" in on_host:
        # The plain warp sizes its tensors by the maps, and so needs them on the host. It is never part of a graph.
        values["maps"] = on_host["maps"]
    for stage in stages_of(parameters):
        images = stage.apply(images, values, draws)
    return images
