"""Finds the w whose image is nearest to a picture, by gradient descent on their perceptual distance (LPIPS).

The method is that of Karras et al., "Analyzing and Improving the Image Quality of StyleGAN" (2020).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from dnnlib.errors import ReportedError
from dnnlib.terminal import tracked
from dnnlib.text import printable
from metrics.lpips import load_lpips
from torch_utils.snapshots.portable_networks import SynthesisLayer
from training.inference.generator import ImageGenerator, as_picture
from training.inference.latents import Floats, write_ws
from training.inference.media import ImageGrid, save_png, write_video
from training.inference.outputs import writing_in
from training.inference.targets import read_target
from training.networks.numerics import Numerics
from training.scoring.sampling import on_white

_MEAN_W_SAMPLES = 10_000
_PEAK_LR = 0.1
# At first, noise of this size is added to w, as a fraction of w's spread. That helps the search out of local minima.
_INITIAL_W_NOISE = 0.05
# Without this penalty on their autocorrelation, the noise planes would take over the picture's content from w.
_NOISE_PENALTY_WEIGHT = 1e5
_COMPARED_SIDE = 256
_MAX_VIDEO_FRAMES = 1000


@dataclass(frozen=True)
class Search:
    steps: int
    seed: int
    # Whether each layer has a w of its own.
    per_layer: bool
    # Whether new noise planes are optimised beside w, and dropped at the end. Otherwise the network's own are used.
    optimises_noise: bool


class Projector:
    def __init__(self, generator: ImageGenerator, label: Floats, search: Search, lpips_folder: Path | None) -> None:
        self._generator = generator
        self._label = torch.tensor(label, device=generator.device)[None]
        self._search = search
        self._lpips = load_lpips(lpips_folder).to(generator.device)

    def write(self, targets: Mapping[str, Path], outdir: Path, save_video: bool) -> None:
        """Writes each picture's results in its folder. If those lie below `outdir`, that gets all the ws together."""
        results = []
        for target, folder in targets.items():
            with writing_in(folder):
                results.append(self._write_one(target, folder, save_video))
        if outdir not in targets.values():
            with writing_in(outdir):
                write_ws(outdir / "projected_w.npz", np.stack(results))
            click.echo(f"Wrote {printable(str(outdir / 'projected_w.npz'))}, with all {len(results):,} in that order.")

    def _write_one(self, name: str, folder: Path, save_video: bool) -> Floats:
        """Projects one picture, and returns its ws [num_ws, w_dim]."""
        generator, steps = self._generator, self._search.steps
        target = as_picture(read_target(name, generator.G.image_shape))
        # Only the steps that the video has room for are kept. They are counted from the end, to include the last.
        stride = math.ceil(steps / _MAX_VIDEO_FRAMES)
        numbered = enumerate(tracked(self._optimise(target), steps, "Steps"), 1)
        history = np.stack([ws.cpu().numpy() for step, ws in numbered if (steps - step) % stride == 0])
        if not np.isfinite(history[-1]).all():
            raise ReportedError("The search ended at values that are not finite. The network may have diverged.")
        write_ws(folder / "projected_w.npz", history[-1:])
        (result,) = generator.generate_images(1, lambda _: history[-1:])
        save_png(result, folder / "proj.png")
        save_png(target, folder / "target.png")
        found, wanted = (self._features(generator.as_input(picture)) for picture in (result, target))
        click.echo(f"Wrote projected_w.npz, proj.png and target.png in {printable(str(folder))}")
        click.echo(f"LPIPS to the target: {float((found - wanted).square().sum()):.4f}")
        if save_video:
            self._write_video(target, history, folder / "proj.mp4")
        return history[-1].copy()

    def _optimise(self, target: Image.Image) -> Iterator[Tensor]:
        """Yields ws [num_ws, w_dim] after each step."""
        G, search = self._generator.G, self._search
        # These numerics keep every block in float32. The gradient of a mean over all pixels would vanish in 16 bits.
        numerics = Numerics()
        # Random numbers are drawn on the CPU, so that a seed means the same on every device.
        source = torch.Generator().manual_seed(search.seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=source).to(self._generator.device)

        samples = G.mapping.to_w(normal(_MEAN_W_SAMPLES, G.z_dim), self._label.expand(_MEAN_W_SAMPLES, -1))
        spread = samples.var(0, correction=0).sum().sqrt()
        w = samples.mean(0).repeat(G.num_ws if search.per_layer else 1, 1).requires_grad_()
        noisy_layers = G.synthesis.convs if search.optimises_noise else []
        planes = [normal(*layer.noise_const.shape).requires_grad_() for layer in noisy_layers]
        optimiser = torch.optim.Adam([w, *planes])
        wanted = self._features(self._generator.as_input(target))

        def noise(layer: SynthesisLayer, index: int) -> Tensor:
            return planes[index] if search.optimises_noise else layer.noise_const

        for step in range(search.steps):
            progress = step / search.steps
            optimiser.param_groups[0]["lr"] = learning_rate(progress)
            jittered = w + normal(*w.shape) * (_INITIAL_W_NOISE * spread * max(0, 1 - progress / 0.75) ** 2)
            image = G.synthesis.draw(jittered.expand(1, G.num_ws, -1), noise, numerics)
            distance = (self._features(image) - wanted).square().sum()
            loss = distance + _NOISE_PENALTY_WEIGHT * sum(map(autocorrelation, planes))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            with torch.no_grad():
                for plane in planes:
                    plane.sub_(plane.mean()).mul_(plane.square().mean().rsqrt())
            yield w.detach().expand(G.num_ws, -1).clone()

    def _features(self, images: Tensor) -> Tensor:
        """Returns vectors whose squared distance is the images' LPIPS."""
        return self._lpips.embed(compared(images))

    def _write_video(self, target: Image.Image, history: Floats, path: Path) -> None:
        """Writes a video of the search, with the target beside it."""

        def beside_target(picture: Image.Image) -> Image.Image:
            grid = ImageGrid(1, 2, self._generator.size, self._generator.mode)
            grid.put(target, 0, 0)
            grid.put(picture, 0, 1)
            return grid.image

        pictures = self._generator.generate_images(len(history), lambda part: history[part], title="Frames")
        write_video(path, map(beside_target, pictures))
        click.echo(f"Wrote {printable(str(path))}")


def compared(images: Tensor) -> Tensor:
    """Shrinks images to the size at which their distance is measured."""
    images = on_white(images)
    factor = math.isqrt(math.prod(images.shape[2:])) // _COMPARED_SIDE
    return functional.avg_pool2d(images, factor) if factor > 1 else images


def learning_rate(progress: float) -> float:
    """Returns the learning rate at `progress` in 0..1: a linear warm-up, a plateau and a cosine decay."""
    return _PEAK_LR * min(1, progress / 0.05) * (1 - math.cos(math.pi * min(1, (1 - progress) / 0.25))) / 2


def autocorrelation(plane: Tensor) -> Tensor:
    """Returns the squared autocorrelation at a shift of one pixel on each axis, summed over scales down to 8 px."""
    here = (plane * plane.roll(1, 0)).mean().square() + (plane * plane.roll(1, 1)).mean().square()
    return here if min(plane.shape) <= 8 else here + autocorrelation(functional.avg_pool2d(plane[None], 2)[0])
