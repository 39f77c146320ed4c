"""What generate.py and gen_video.py draw: the key images, and the frames that lead through them.

Closed curves through latent space. Each takes positions, at which key i lies at i, and returns a point for each.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.text import printable
from training.inference.generator import ImageGenerator
from training.inference.labels import Label
from training.inference.latents import MAX_IMAGES, Floats
from training.inference.media import ImageGrid, check_video, tiled, write_video
from training.inference.outputs import writing_in

Keys = Callable[[Sequence[int]], Floats]  # Takes some keys' indices, so that a curve never holds all the keys.
Positions = NDArray[np.float64]

# The weights of a spline's four points, by the powers of t.
_CATMULL_ROM = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
_B_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_LINE = np.array([[0, 1, 0, 0], [0, -1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
_CUBIC_REACH = 12  # keys. One that far away moves the cubic spline by 1e-7 of its distance.
_HARMONICS = 4


def spline(keys: Keys, count: int, positions: Positions) -> Floats:
    """Passes each key with no jump in its speed, and depends on only the nearest four."""
    return _piecewise(keys, count, positions, _CATMULL_ROM)


def linear(keys: Keys, count: int, positions: Positions) -> Floats:
    return _piecewise(keys, count, positions, _LINE)


def cubic(keys: Keys, count: int, positions: Positions) -> Floats:
    """Passes each key with no jump in its acceleration either, as the videos of NVlabs/stylegan3 do."""
    offsets = np.arange(-_CUBIC_REACH, _CUBIC_REACH + 1)
    inverse = math.sqrt(3) * (math.sqrt(3) - 2) ** np.abs(offsets)  # of the B-spline's own blur, 1/6, 4/6, 1/6

    def control_points(places: Sequence[int]) -> Floats:
        wanted, rows = np.unique((np.array(places)[:, None] + offsets) % count, return_inverse=True)
        return np.tensordot(inverse, keys(wanted.tolist())[rows.reshape(len(places), -1)], (0, 1)).astype(np.float32)

    return _piecewise(control_points, count, positions, _B_SPLINE)


def spherical(keys: Keys, count: int, positions: Positions) -> Floats:
    """Turns from key to key at a steady rate, while the length changes evenly."""
    places = np.floor(positions).astype(int)
    start, end = (keys(((places + step) % count).tolist()).astype(np.float64) for step in (0, 1))
    t = (positions - places).reshape(-1, *[1] * (start.ndim - 1))
    lengths = [np.linalg.norm(point, axis=-1, keepdims=True) + 1e-20 for point in (start, end)]
    start, end = start / lengths[0], end / lengths[1]
    angle = np.arccos((start * end).sum(-1, keepdims=True).clip(-1 + 1e-9, 1 - 1e-9))
    direction = (np.sin((1 - t) * angle) * start + np.sin(t * angle) * end) / np.sin(angle)
    return (direction * ((1 - t) * lengths[0] + t * lengths[1])).astype(np.float32)


def around(z: Floats, seed: int, turns: Positions, wanders: bool, radius: float) -> Floats:
    """Circles once in each turn, from z and back. If it `wanders`, smaller and quicker circles ride on that one.

    `radius` is in lengths of z. The seed chooses the circles' planes.
    """
    harmonics = np.arange(1, 1 + (_HARMONICS if wanders else 1))
    planes = np.random.RandomState([seed, 1]).randn(2, len(harmonics), len(z))
    sizes = radius / harmonics / np.linalg.norm(1 / harmonics)
    angles = 2 * np.pi * turns[:, None] * harmonics
    return (z + (np.sin(angles) * sizes) @ planes[0] + ((np.cos(angles) - 1) * sizes) @ planes[1]).astype(np.float32)


def there_and_back(ends: tuple[float, float], turns: Positions) -> Floats:
    """Goes from the first number to the second and returns, once in each turn, slowing at each end."""
    return (ends[0] + (ends[1] - ends[0]) * (1 - np.cos(2 * np.pi * turns)) / 2).astype(np.float32)


def _piecewise(keys: Keys, count: int, positions: Positions, weights: NDArray[np.float64]) -> Floats:
    places = np.floor(positions).astype(int)
    first = places.min()
    near = keys([place % count for place in range(first - 1, places.max() + 3)])
    points = [
        np.tensordot((position - place) ** np.arange(4) @ weights, near[place - first : place - first + 4], 1)
        for position, place in zip(positions, places, strict=True)
    ]
    return np.stack(points).astype(np.float32)


_THROUGH_KEYS = {"spline": spline, "cubic": cubic, "linear": linear, "spherical": spherical}


@dataclass(frozen=True)
class Scene:
    """The key images: each seed with each label, or else stored ws. Truncation and a shift apply to all."""

    generator: ImageGenerator
    seeds: Sequence[int]
    labels: Sequence[Label]
    stored: Floats | None = None
    psi: tuple[float, float] = (1, 1)  # Where the two differ, the video sweeps between them. Stills have the first.
    direction: Floats | None = None  # [num_ws, w_dim]
    amount: tuple[float, float] = (0, 0)  # likewise

    def __len__(self) -> int:
        return len(self.seeds) * len(self.labels) if self.stored is None else len(self.stored)

    def name(self, key: int) -> str:
        if self.stored is not None:
            return f"proj{key:02}.png"
        return f"seed{self.seed(key):04}{self.labels[key % len(self.labels)].suffix}.png"

    def seed(self, key: int) -> int:
        return self.seeds[key // len(self.labels)]

    def z(self, keys: Sequence[int]) -> Floats:
        return self.generator.z(list(map(self.seed, keys)))

    def c(self, keys: Sequence[int]) -> Floats:
        return np.stack([self.labels[key % len(self.labels)].vector for key in keys])

    def ws(self, keys: Sequence[int]) -> Floats:
        """Returns the keys' ws, before truncation and the shift."""
        return self.generator.mapped(self.z(keys), self.c(keys)) if self.stored is None else self.stored[list(keys)]

    def finished(self, ws: Floats, turns: Positions) -> Floats:
        """Truncates and shifts the ws of frames that are so far through the video."""
        ws = self.generator.truncated(ws, there_and_back(self.psi, turns))
        if self.direction is None:
            return ws
        return ws + there_and_back(self.amount, turns)[:, None, None] * self.direction

    def stills(self, keys: Sequence[int]) -> Floats:
        return self.finished(self.ws(keys), np.zeros(len(keys)))


@dataclass(frozen=True)
class Film:
    """A video. Each cell of its grid goes through an equal run of the scene's keys, and the first run comes first."""

    path: Path
    fps: float
    frames: int  # from one key to the next
    grid: tuple[int, int] = (1, 1)  # columns and rows
    curve: str = "spline"
    space: str = "w"
    radius: float = 0.5  # of the curves that go around a key
    closed: bool = True  # It ends by going back to the first key.

    def check(self, scene: Scene) -> None:
        if len(scene) % self._cells:
            raise InputError(f"A grid of {self._cells} cells needs a multiple of so many seeds, not {len(scene):,}.")
        if self.curve not in _THROUGH_KEYS and len(scene) != self._cells:
            raise InputError(
                f"--loop {self.curve} goes around one image, so give one seed, or one for each cell of --video-grid."
            )
        sweeps = scene.psi[0] != scene.psi[1] or scene.amount[0] != scene.amount[1]
        if self.curve in _THROUGH_KEYS and len(scene) == self._cells and not (sweeps and self.closed):
            raise InputError("--video needs at least 2 seeds for each cell, or a sweep, or --loop circular or noise.")
        self.check_size(scene)

    def check_size(self, scene: Scene) -> None:
        if self._length(scene) * self._cells > MAX_IMAGES:
            raise InputError(f"A video may have {MAX_IMAGES:,} frames in all its cells.")
        generator = scene.generator
        frame = ImageGrid(self.grid[1], self.grid[0], generator.size, generator.mode).image
        check_video(self.path, self._length(scene), frame.size, self.fps)

    def write(self, scene: Scene, noise_mode: str) -> None:
        length = self._length(scene)

        def ws_of(part: range) -> Floats:
            frames, cells = np.divmod(np.array(part), self._cells)
            ws = np.empty((len(part), scene.generator.G.num_ws, scene.generator.G.w_dim), np.float32)
            for cell in np.unique(cells):
                ws[cells == cell] = self._along(scene, int(cell), frames[cells == cell] / self.frames)
            return scene.finished(ws, frames / length)

        with writing_in(self.path.parent):
            pictures = scene.generator.generate_images(length * self._cells, ws_of, noise_mode, "Frames")
            write_video(self.path, tiled(pictures, self.grid[1], self.grid[0]), self.fps)
        click.echo(f"Wrote {printable(str(self.path))}")

    @property
    def _cells(self) -> int:
        return self.grid[0] * self.grid[1]

    def _length(self, scene: Scene) -> int:
        keys = len(scene) // self._cells
        return keys * self.frames if self.closed else (keys - 1) * self.frames

    def _along(self, scene: Scene, cell: int, positions: Positions) -> Floats:
        count = len(scene) // self._cells

        def own(keys: Keys) -> Keys:
            return lambda places: keys([cell * count + place for place in places])

        if self.curve not in _THROUGH_KEYS:
            z = around(scene.z([cell])[0], scene.seed(cell), positions, self.curve == "noise", self.radius)
            return scene.generator.mapped(z, scene.c([cell])[0])
        curve = _THROUGH_KEYS[self.curve]
        if self.space == "z":
            labels = linear(own(scene.c), count, positions)
            return scene.generator.mapped(curve(own(scene.z), count, positions), labels)
        if self.curve != "spherical":
            return curve(own(scene.ws), count, positions)
        mean = scene.generator.G.mapping.w_avg.cpu().numpy()  # The ws lie around it, and not around 0.
        return mean + curve(lambda places: own(scene.ws)(places) - mean, count, positions)
