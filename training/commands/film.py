"""What generate.py and gen_video.py draw: the key images, and the frames that lead through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from dnnlib.errors import InputError
from dnnlib.text import printable
from training.commands import curves
from training.commands.classes import Label
from training.commands.drawing import MAX_IMAGES
from training.commands.image_generator import ImageGenerator
from training.commands.latents import Floats
from training.commands.outputs import writing_in
from training.commands.pictures import ImageGrid, tiled
from training.commands.video import check_video, write_video

_THROUGH_KEYS = {"spline": curves.spline, "cubic": curves.cubic, "linear": curves.linear, "spherical": curves.spherical}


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

    def finished(self, ws: Floats, turns: curves.Positions) -> Floats:
        """Truncates and shifts the ws of frames that are so far through the video."""
        ws = self.generator.truncated(ws, curves.there_and_back(self.psi, turns))
        if self.direction is None:
            return ws
        return ws + curves.there_and_back(self.amount, turns)[:, None, None] * self.direction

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

    def _along(self, scene: Scene, cell: int, positions: curves.Positions) -> Floats:
        count = len(scene) // self._cells

        def own(keys: curves.Keys) -> curves.Keys:
            return lambda places: keys([cell * count + place for place in places])

        if self.curve not in _THROUGH_KEYS:
            z = curves.around(scene.z([cell])[0], scene.seed(cell), positions, self.curve == "noise", self.radius)
            return scene.generator.mapped(z, scene.c([cell])[0])
        curve = _THROUGH_KEYS[self.curve]
        if self.space == "z":
            labels = curves.linear(own(scene.c), count, positions)
            return scene.generator.mapped(curve(own(scene.z), count, positions), labels)
        if self.curve != "spherical":
            return curve(own(scene.ws), count, positions)
        mean = scene.generator.G.mapping.w_avg.cpu().numpy()  # The ws lie around it, and not around 0.
        return mean + curve(lambda places: own(scene.ws)(places) - mean, count, positions)
