"""The sample grids: reals.png, and fakes from the same latents throughout a run."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from dnnlib.files import atomic_write
from torch_utils.upload import upload
from training.config.sizes import ImageShape
from training.data.dataset import Dataset
from training.data.loader import Indices, shuffled
from training.draws import Draws
from training.engine.schedule import grid_micro_batch, in_micro_batches
from training.networks.generator import Generator
from training.networks.numerics import Numerics
from training.report.html import cells_shown

_SCREENS = {"1080p": (1920, 1080), "4k": (3840, 2160), "8k": (7680, 4320)}


@torch.no_grad()
def generate(G: Generator, z: torch.Tensor, labels: torch.Tensor, numerics: Numerics) -> torch.Tensor:
    """Returns generated images as uint8, with the constant noise."""
    return as_pixels(G.synthesis.draw(G.mapping(z, labels), lambda layer, _: layer.noise_const, numerics))


def as_pixels(images: torch.Tensor) -> torch.Tensor:
    return ((images + 1) * 127.5).nan_to_num().round().clamp(0, 255).byte()


def _layout(shape: ImageShape, screen: str | None) -> tuple[int, int]:
    """Returns a grid's columns and rows."""
    if screen:
        width, height = _SCREENS[screen]
        return min(max(width // shape.width, 3), 32), min(max(height // shape.height, 2), 32)
    columns = min(max(4096 // shape.width, 4), 24)
    return columns, min(max(columns * shape.width * 2 // (3 * shape.height), 2), 24)


class Grid:
    """The layout of a run's sample grids, with the real images and the labels of their cells."""

    def __init__(self, dataset: Dataset, seed: int, screen: str | None = None) -> None:
        self._dataset = dataset
        self._seed = seed
        self._columns, rows = _layout(dataset.shape, screen)
        order = shuffled(seed, 0, len(dataset))
        classes = dataset.labels.values[order]
        # With class labels, each row shows one class. If the classes come round again, they show their next images.
        if classes.ndim == 1:
            present = np.unique(classes)
            groups = [order[classes == present[row % len(present)]] for row in range(rows)]
            skips = [row // len(present) * self._columns for row in range(rows)]
            self.indices = np.concatenate(
                [np.resize(np.roll(group, -skip), self._columns) for group, skip in zip(groups, skips, strict=True)]
            )
        else:
            self.indices = np.resize(order, rows * self._columns)

    @property
    def corner(self) -> Indices:
        """The indices of the reals that the report shows, as [rows, columns]."""
        columns, rows = cells_shown((self._dataset.shape.width, self._dataset.shape.height))
        return self.indices.reshape(-1, self._columns)[:rows, :columns]

    def fakes(self, G: Generator, numerics: Numerics, micro_batch: int) -> NDArray[np.uint8]:
        return np.concatenate(list(self.draw(self.indices, G, numerics, micro_batch)))

    def draw(
        self, labelled_as: Indices, G: Generator, numerics: Numerics, micro_batch: int
    ) -> Iterator[NDArray[np.uint8]]:
        """Yields a fake with the label of each of those reals, a micro-batch at a time."""
        like = G.mapping.w_avg
        for part in in_micro_batches(range(len(labelled_as)), grid_micro_batch(self._dataset.shape, micro_batch)):
            z = Draws(self._seed, 0, "grid", part, like.device, like.dtype).normal("z", G.z_dim)
            c = upload(self._dataset.labels.rows(labelled_as[list(part)]), like.device, like.dtype)
            yield generate(G, z, c, numerics).cpu().numpy()

    def save(self, pixels: NDArray[np.uint8], path: Path, columns: int | None = None) -> None:
        columns = columns or self._columns
        _, channels, height, width = pixels.shape
        cells = pixels.reshape(-1, columns, channels, height, width)
        grid = cells.transpose(0, 3, 1, 4, 2).reshape(-1, columns * width, channels)
        with atomic_write(path) as file:
            # The other ranks wait meanwhile, so speed matters more than size.
            Image.fromarray(grid[:, :, 0] if channels == 1 else grid).save(file, "PNG", compress_level=1)
