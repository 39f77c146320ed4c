"""A snapshot's generator on a device: from seeds to w, and from w to pictures."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from dnnlib.errors import InputError, ReportedError
from dnnlib.micro_batches import ShrinkingMicroBatches
from dnnlib.terminal import tracked
from training.inference.labels import Labels
from training.inference.latents import Floats
from training.snapshots.reader import generator_of, load_file

# A card needs a large batch to be kept busy, whereas a CPU is fastest while the batch fits in its cache.
_BATCH_PIXELS = {"cuda": 1 << 23, "cpu": 1 << 16}
_MAX_BATCH = 256
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageGenerator:
    """Takes and returns NumPy arrays and PIL images, and halves its batches until they fit in memory."""

    def __init__(self, snapshot: Path, device: torch.device, batch: int | None) -> None:
        contents = load_file(snapshot)
        G = generator_of(contents, snapshot)
        if G.img_channels not in _PILLOW_MODES:
            raise InputError(f"{snapshot} draws {G.img_channels} channels, and only grey, RGB and RGBA can be saved.")
        self.G = G.to(device, torch.float32)
        self.device = device
        self.size = G.image_shape.width, G.image_shape.height
        self.mode = _PILLOW_MODES[G.img_channels]
        self.labels = Labels(G.c_dim, contents)
        # What the snapshot says of its training: the dataset, and ADA's probability and transforms.
        self.training_set: dict[str, Any] = contents.get("training_set_kwargs") or {}
        pipe = contents.get("augment_pipe")
        self.p = float(pipe.p) if pipe else None
        self.transforms: tuple[str, ...] = tuple(pipe.transforms) if pipe else ()
        self._micro_batches = ShrinkingMicroBatches(
            batch or max(1, min(_BATCH_PIXELS[device.type] // G.image_shape.pixels, _MAX_BATCH))
        )

    def z(self, seeds: Sequence[int]) -> Floats:
        """Returns z [N, z_dim]. It is drawn as NVIDIA's tools draw it, so that a seed gives the same picture."""
        return np.concatenate([np.random.RandomState(seed).randn(1, self.G.z_dim) for seed in seeds], dtype=np.float32)

    def mapped(self, z: Floats, labels: Floats) -> Floats:
        """Returns ws [N, num_ws, w_dim]. `labels` has one row for each z, or is one vector for all."""
        labels = np.broadcast_to(labels, (len(z), self.G.c_dim))
        inputs = (torch.tensor(one, dtype=torch.float32, device=self.device) for one in (z, labels))
        return self.G.mapping(*inputs).cpu().numpy()

    def truncated(self, ws: Floats, psi: float | Floats) -> Floats:
        """Moves the ws towards their mean. `psi` is one number, or one for each sample."""
        if np.all(psi == 1):
            return ws
        mean = self.G.mapping.w_avg.cpu().numpy()
        return mean + np.reshape(psi, (-1, 1, 1)).astype(np.float32) * (ws - mean)

    def ws(self, seeds: Sequence[int], labels: Floats, psi: float) -> Floats:
        return self.truncated(self.mapped(self.z(seeds), labels), psi)

    def as_input(self, picture: Image.Image) -> torch.Tensor:
        """Converts a picture to [1, channels, height, width] in -1..1, like the generator's output."""
        pixels = torch.from_numpy(np.atleast_3d(np.array(picture))).to(self.device)
        return pixels.permute(2, 0, 1)[None] / 127.5 - 1

    def generate_images(
        self, count: int, ws_of: Callable[[range], Floats], noise_mode: str = "const", title: str = "Images"
    ) -> Iterator[Image.Image]:
        """Yields `count` pictures. `ws_of` gives the ws of a range of them, so that only a batch is held at a time."""

        def draw(part: range) -> list[Image.Image]:
            images = self.G.synthesis(torch.from_numpy(ws_of(part)).to(self.device), noise_mode=noise_mode)
            if images.isnan().any():
                raise ReportedError(
                    "The network draws values that are not numbers. It has diverged, or a w is too large."
                )
            pixels = (images * 127.5 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()
            return [as_picture(one) for one in pixels.cpu().numpy()]

        batches = self._micro_batches.over(range(count), draw)
        return tracked((picture for _, pictures in batches for picture in pictures), count, title)


def as_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """Converts pixels [height, width, channels] to a PIL image."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
