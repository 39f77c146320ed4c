"""The images that metrics look at. Each is a function of its number, whichever rank asks and in whatever batch."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from metrics.catalogue import MetricError, Walk
from torch_utils.upload import upload
from training.config.sizes import ImageShape
from training.data.dataset import Dataset
from training.data.labels import LabelTable
from training.draws import Array, Draws
from training.engine.schedule import Samples
from training.networks.generator import Generator
from training.networks.numerics import Numerics

# For the path length, the two images of a pair are this fraction of their path apart.
STEP = 1e-4

READER_THREADS = 4


class RealImages:
    """The real images of a metric. Sample `len(dataset) + i` is image i flipped."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self._dataset = dataset
        self._device = device
        self._unreadable: dict[str, str] = {}

    def pixels(self, samples: Samples) -> Tensor:
        with ThreadPoolExecutor(READER_THREADS) as pool:
            images = list(pool.map(self._read, samples))
        self._dataset.tolerate(self._unreadable)
        return opaque(torch.from_numpy(np.concatenate(images)).to(self._device))

    def _read(self, sample: int) -> Array:
        flipped, index = divmod(sample, len(self._dataset))
        pixels, unreadable = self._dataset.read_or_replace([index])
        self._unreadable.update(unreadable)
        return pixels[..., :: -1 if flipped else 1]


class SavedImages:
    """Another model's pictures, in the place of a generator's. Each seed takes `count` that no other seed takes."""

    def __init__(self, dataset: Dataset, device: torch.device, count: int, seed: int) -> None:
        self._dataset = dataset
        self.device = device
        self.shape = dataset.shape
        # Pictures are often saved class by class. In that order the first few would not stand for the rest, and the
        # Inception score, whose splits are consecutive, would be far too low.
        self._places = np.random.RandomState(0).permutation(len(dataset))[seed * count : (seed + 1) * count]

    def pixels(self, samples: Samples) -> Tensor:
        """An unreadable picture is an error, because a copy of another in its place would change the score."""
        with ThreadPoolExecutor(READER_THREADS) as pool:
            images = list(pool.map(lambda sample: self._dataset.read([int(self._places[sample])]), samples))
        return opaque(torch.from_numpy(np.concatenate(images)).to(self.device))


@dataclass(frozen=True)
class FakeImages:
    G: Generator
    # If G is conditional, each fake gets a label that is drawn from this table.
    labels: LabelTable | None
    numerics: Numerics
    # The seed of the generator's run, and the seed that tells one scoring of it from another.
    run_seed: int
    seed: int = 0

    @property
    def device(self) -> torch.device:
        return self.G.mapping.w_avg.device

    @property
    def shape(self) -> ImageShape:
        return self.G.image_shape

    def pixels(self, samples: Samples) -> Tensor:
        draws = self._draws(samples)
        w = self.G.mapping.to_w(draws.normal("z", self.G.z_dim), self._labels(draws))
        return opaque((self._synthesise(w, draws, self.numerics) * 127.5 + 128).clamp(0, 255).byte())

    def pairs(self, walk: Walk, samples: Samples) -> tuple[Tensor, Tensor]:
        """Returns pairs of images that are `STEP` apart, with the same label and noise, as LPIPS is to see them."""
        draws = self._draws(samples)
        start = draws.normal("z", self.G.z_dim)
        end = draws.normal("end", self.G.z_dim)
        labels = self._labels(draws)
        along = draws.host_uniform("place", 1)
        place = upload(np.zeros_like(along) if walk.from_end else along, start.device, torch.float64)
        to_w = self.G.mapping.to_w
        _, height, width = self.G.image_shape

        def images_at(t: Tensor) -> Tensor:
            if walk.space == "z":
                w = to_w(_along_arc(start.double(), end.double(), t), labels)
            else:
                w = to_w(start, labels).double().lerp(to_w(end, labels).double(), t)
            # Half precision is turned off, because 16 bits cannot tell the two images apart.
            images = self._synthesise(w.to(start.dtype), draws, replace(self.numerics, half=None))
            if walk.crop:
                images = images[:, :, height * 3 // 8 : height * 7 // 8, width // 4 : width * 3 // 4]
            return F.avg_pool2d(on_white(images), max(self.G.img_resolution // 256, 1))

        return images_at(place), images_at(place + STEP)

    def _draws(self, samples: Samples) -> Draws:
        like = self.G.mapping.w_avg
        # Scoring has no steps, so its own seed takes the step's place in the key.
        return Draws(self.run_seed, self.seed, "metrics", samples, like.device, like.dtype)

    def _labels(self, draws: Draws) -> Tensor | None:
        if self.labels is None:
            return None
        return upload(self.labels.rows(draws.host_integers("label", len(self.labels))), draws.device, draws.dtype)

    def _synthesise(self, w: Tensor, draws: Draws, numerics: Numerics) -> Tensor:
        images = self.G.synthesis.draw(
            w[:, None].expand(-1, self.G.num_ws, -1),
            lambda layer, place: draws.normal(f"noise{place}", 1, *layer.noise_const.shape),
            numerics,
        )
        if images.isnan().any():
            raise MetricError("the generator's images hold NaN")
        return images


def on_white(images: Tensor) -> Tensor:
    """Lays RGBA images in -1..1 on white, since the metrics' networks know no alpha. Others stay as they are."""
    if images.shape[1] != 4:
        return images
    return 1 + (images[:, :3] - 1) * (images[:, 3:].clamp(-1, 1) + 1) / 2


def opaque(pixels: Tensor) -> Tensor:
    return pixels if pixels.shape[1] != 4 else ((on_white(pixels / 127.5 - 1) + 1) * 127.5).round().byte()


def _along_arc(start: Tensor, end: Tensor, t: Tensor) -> Tensor:
    """Interpolates spherically between two directions. The mapping network ignores the length."""
    start, end = F.normalize(start), F.normalize(end)
    angle = (start * end).sum(1, keepdim=True).clamp(-1, 1).acos()
    return (((1 - t) * angle).sin() * start + (t * angle).sin() * end) / angle.sin()
