"""Draws a video whose frames follow a curve through latent space, from each of a scene's images to the next.

The curves are closed. Each takes `count` keyframes, of which number i lies at position i, and returns the points at
the given positions.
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
from training.inference.latents import Floats
from training.inference.media import DEFAULT_FPS, ImageGrid, check_video, tiled, write_video
from training.inference.outputs import MAX_IMAGES, writing_in
from training.inference.stills import Scene

# Returns the keyframes with the given indices. A curve asks for the few that it needs, and so never holds them all.
Keys = Callable[[Sequence[int]], Floats]
Positions = NDArray[np.float64]

_FRAMES_BETWEEN_KEYS = 50
# A cell with only one keyframe makes its whole loop in one stretch, so it gets more frames.
_FRAMES_AROUND_ONE_KEY = 200

# Row i of a basis has the coefficients of t**i for the four control points of a segment.
_CATMULL_ROM = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
_B_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_LINE = np.array([[0, 1, 0, 0], [0, -1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
# The cubic spline ignores keyframes that are further away than this. Their weight would be under 1e-7.
_CUBIC_REACH = 12
_NOISE_LOOP_HARMONICS = 4


def spline(keys: Keys, count: int, positions: Positions) -> Floats:
    """Passes each key with no jump in its speed, and depends on only the nearest four."""
    return _piecewise(keys, count, positions, _CATMULL_ROM)


def linear(keys: Keys, count: int, positions: Positions) -> Floats:
    return _piecewise(keys, count, positions, _LINE)


def cubic(keys: Keys, count: int, positions: Positions) -> Floats:
    """Passes each key with no jump in its acceleration either, as the videos of NVlabs/stylegan3 do."""
    offsets = np.arange(-_CUBIC_REACH, _CUBIC_REACH + 1)
    # A B-spline passes its control points blurred by [1, 4, 1] / 6. The inverse of that filter, applied to the keys,
    # therefore gives control points whose spline passes exactly through the keys.
    inverse = math.sqrt(3) * (math.sqrt(3) - 2) ** np.abs(offsets)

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
    harmonics = np.arange(1, 1 + (_NOISE_LOOP_HARMONICS if wanders else 1))
    planes = np.random.RandomState([seed, 1]).randn(2, len(harmonics), len(z))
    sizes = radius / harmonics / np.linalg.norm(1 / harmonics)
    angles = 2 * np.pi * turns[:, None] * harmonics
    return (z + (np.sin(angles) * sizes) @ planes[0] + ((np.cos(angles) - 1) * sizes) @ planes[1]).astype(np.float32)


def _piecewise(keys: Keys, count: int, positions: Positions, basis: NDArray[np.float64]) -> Floats:
    places = np.floor(positions).astype(int)
    first = places.min()
    near = keys([place % count for place in range(first - 1, places.max() + 3)])
    points = [
        np.tensordot((position - place) ** np.arange(4) @ basis, near[place - first : place - first + 4], 1)
        for position, place in zip(positions, places, strict=True)
    ]
    return np.stack(points).astype(np.float32)


_CURVES_THROUGH_KEYS = {"spline": spline, "cubic": cubic, "linear": linear, "spherical": spherical}


def keyframe_seeds(seeds: Sequence[int], count: int, shuffle_seed: int | None) -> list[int]:
    """Repeats or cuts the seeds to `count`, and shuffles them if there is a seed for that."""
    keyframes = np.resize(np.array(seeds, np.int64), count)
    if shuffle_seed is not None:
        np.random.RandomState(shuffle_seed).shuffle(keyframes)
    return keyframes.tolist()


@dataclass(frozen=True)
class Film:
    """A video. The scene's images are split into equal consecutive runs, one for each cell of the grid."""

    path: Path
    fps: float = DEFAULT_FPS
    # The frames from one keyframe to the next. None chooses a number that suits the scene.
    frames: int | None = None
    grid: tuple[int, int] = (1, 1)  # (columns, rows)
    curve: str = "spline"
    space: str = "w"
    # The size of the curves "circular" and "noise", which go around a single keyframe.
    radius: float = 0.5
    # Whether the video ends by returning to its first keyframe.
    closed: bool = True

    def check(self, scene: Scene) -> None:
        """Refuses a scene that does not suit the grid or the curve, or whose video would be too large."""
        if len(scene) % self._cells:
            raise InputError(f"A grid of {self._cells} cells needs a multiple of so many seeds, not {len(scene):,}.")
        if self.curve not in _CURVES_THROUGH_KEYS and len(scene) != self._cells:
            raise InputError(
                f"--loop {self.curve} goes around one image, so give one seed, or one for each cell of --video-grid."
            )
        if self.curve in _CURVES_THROUGH_KEYS and len(scene) == self._cells and not (scene.sweeps and self.closed):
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
                ws[cells == cell] = self._along(scene, int(cell), frames[cells == cell] / self._frames_per_key(scene))
            return scene.edited(ws, frames / length)

        with writing_in(self.path.parent):
            pictures = scene.generator.generate_images(length * self._cells, ws_of, noise_mode, "Frames")
            write_video(self.path, tiled(pictures, self.grid[1], self.grid[0]), self.fps)
        click.echo(f"Wrote {printable(str(self.path))}")

    @property
    def _cells(self) -> int:
        return self.grid[0] * self.grid[1]

    def _length(self, scene: Scene) -> int:
        keys = len(scene) // self._cells
        return (keys if self.closed else keys - 1) * self._frames_per_key(scene)

    def _frames_per_key(self, scene: Scene) -> int:
        return self.frames or (_FRAMES_AROUND_ONE_KEY if len(scene) == self._cells else _FRAMES_BETWEEN_KEYS)

    def _along(self, scene: Scene, cell: int, positions: Positions) -> Floats:
        """Returns the ws at those positions along one cell's curve."""
        count = len(scene) // self._cells

        def of_cell(keys: Keys) -> Keys:
            return lambda places: keys([cell * count + place for place in places])

        if self.curve not in _CURVES_THROUGH_KEYS:
            z = around(scene.z([cell])[0], scene.seed(cell), positions, self.curve == "noise", self.radius)
            return scene.generator.mapped(z, scene.c([cell])[0])
        curve = _CURVES_THROUGH_KEYS[self.curve]
        if self.space == "z":
            labels = linear(of_cell(scene.c), count, positions)
            return scene.generator.mapped(curve(of_cell(scene.z), count, positions), labels)
        if self.curve != "spherical":
            return curve(of_cell(scene.ws), count, positions)
        # The ws lie around their mean and not around 0, so the mean is the centre of the sphere.
        mean = scene.generator.G.mapping.w_avg.cpu().numpy()
        return mean + curve(lambda places: of_cell(scene.ws)(places) - mean, count, positions)
