"""Draws still images: those of seeds or of projected latents, and tables of style mixing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.text import counted, printable
from training.inference.latents import Floats, Latents
from training.inference.media import ImageGrid, background_saver, save_png
from training.inference.outputs import MAX_IMAGES, writing_in

# These bring torch with them, and commands import this module before they have chosen a card.
if TYPE_CHECKING:
    from training.inference.generator import ImageGenerator
    from training.inference.labels import Label

# A video goes from the first number to the second and back. A still uses the first.
Sweep = tuple[float, float]

_DEFAULT_MIXED_LAYERS = 7


@dataclass(frozen=True)
class Scene:
    """The images that a command draws, which are also the keyframes of its video. They are numbered from 0.

    There is one for each seed with each label, or else one for each of the `projected` ws. All are truncated by `psi`,
    and then moved by `amount` along `direction`.
    """

    generator: "ImageGenerator"
    seeds: Sequence[int] = ()
    labels: Sequence["Label"] = ()
    projected: Floats | None = None  # [N, num_ws, w_dim]
    psi: Sweep = (1, 1)
    direction: Floats | None = None  # [num_ws, w_dim]
    amount: Sweep = (0, 0)

    @classmethod
    def of_seeds(
        cls, generator: "ImageGenerator", seeds: Sequence[int], labels: Sequence["Label"], psi: Sweep
    ) -> "Scene":
        if len(seeds) * len(labels) > MAX_IMAGES:
            raise InputError(f"--seeds and --class make more than {MAX_IMAGES:,} images.")
        return cls(generator, seeds, labels, psi=psi)

    @classmethod
    def of_latents(cls, generator: "ImageGenerator", files: Sequence[Latents], psi: Sweep) -> "Scene":
        ws = [file.for_network(generator.G.num_ws, generator.G.w_dim) for file in files]
        return cls(generator, projected=np.concatenate(ws), psi=psi)

    def moved_along(self, direction: Latents, amount: Sweep) -> "Scene":
        G = self.generator.G
        return replace(self, direction=direction.for_network(G.num_ws, G.w_dim)[0], amount=amount)

    def __len__(self) -> int:
        return len(self.seeds) * len(self.labels) if self.projected is None else len(self.projected)

    @property
    def sweeps(self) -> bool:
        return self.psi[0] != self.psi[1] or self.amount[0] != self.amount[1]

    def file_name(self, key: int) -> str:
        if self.projected is not None:
            return f"proj{key:02}.png"
        return f"seed{self.seed(key):04}{self.labels[key % len(self.labels)].suffix}.png"

    def seed(self, key: int) -> int:
        return self.seeds[key // len(self.labels)]

    def z(self, keys: Sequence[int]) -> Floats:
        return self.generator.z(list(map(self.seed, keys)))

    def c(self, keys: Sequence[int]) -> Floats:
        return np.stack([self.labels[key % len(self.labels)].vector for key in keys])

    def ws(self, keys: Sequence[int]) -> Floats:
        """Returns the ws of those images, before they are truncated or moved."""
        if self.projected is not None:
            return self.projected[list(keys)]
        return self.generator.mapped(self.z(keys), self.c(keys))

    def edited(self, ws: Floats, progress: NDArray[np.float64]) -> Floats:
        """Truncates and moves the ws. `progress` says how far through the video each of them is, from 0 to 1."""
        ws = self.generator.truncated(ws, _swept(self.psi, progress))
        if self.direction is None:
            return ws
        return ws + _swept(self.amount, progress)[:, None, None] * self.direction

    def still_ws(self, keys: Sequence[int]) -> Floats:
        return self.edited(self.ws(keys), np.zeros(len(keys)))


def write_stills(scene: Scene, outdir: Path, noise_mode: str, each_image: bool, as_grid: bool) -> None:
    """Writes a PNG of each of the scene's images, or grid.png with all of them, or both."""
    generator = scene.generator
    count = len(scene)
    # With several classes, each has a column of its own. Otherwise the grid is about square.
    columns = len(scene.labels) if len(scene.labels) > 1 else math.ceil(math.sqrt(count))
    grid = ImageGrid(math.ceil(count / columns), columns, generator.size, generator.mode) if as_grid else None
    written = [counted(count, "image")] if each_image else []
    with writing_in(outdir), background_saver() as save:
        for key, picture in enumerate(generator.generate_images(count, scene.still_ws, noise_mode)):
            if each_image:
                save(picture, outdir / scene.file_name(key))
            if grid:
                grid.put(picture, *divmod(key, columns))
        if grid:
            save_png(grid.image, outdir / "grid.png")
            written.append("grid.png")
    click.echo(f"Wrote {' and '.join(written)} in {printable(str(outdir))}")


@dataclass(frozen=True)
class StyleMix:
    """A table in which each cell has the `layers` of its column's seed, and all others from its row's seed."""

    rows: Sequence[int]
    columns: Sequence[int]
    # If there are none, the coarse layers are taken.
    layers: Sequence[int]
    label: Floats
    psi: float

    def write(self, generator: "ImageGenerator", outdir: Path, noise_mode: str) -> None:
        """Writes ROW-COLUMN.png for each pair of seeds, and the whole table as grid.png."""
        from_column = self._layer_mask(generator.G.num_ws)
        grid = ImageGrid(len(self.rows) + 1, len(self.columns) + 1, generator.size, generator.mode)
        cells = self._cells()
        pairs = list(cells)

        def ws_of(part: range) -> Floats:
            rows, columns = zip(*(pairs[index] for index in part), strict=True)
            row_ws, column_ws = (generator.ws(seeds, self.label, self.psi) for seeds in (rows, columns))
            return np.where(from_column, column_ws, row_ws)

        with writing_in(outdir), background_saver() as save:
            pictures = generator.generate_images(len(pairs), ws_of, noise_mode)
            for picture, (row, column) in zip(pictures, pairs, strict=True):
                save(picture, outdir / f"{row}-{column}.png")
                for cell in cells[row, column]:
                    grid.put(picture, *cell)
            save_png(grid.image, outdir / "grid.png")
        click.echo(f"Wrote {counted(len(pairs), 'image')} and grid.png in {printable(str(outdir))}")

    def _layer_mask(self, num_ws: int) -> NDArray[np.bool_]:
        """Returns [num_ws, 1], which is true for the layers that follow the column."""
        if self.layers and max(self.layers) >= num_ws:
            raise InputError(f"--styles: there is no layer {max(self.layers)}. This network has 0-{num_ws - 1}.")
        coarse = range(_DEFAULT_MIXED_LAYERS if num_ws > _DEFAULT_MIXED_LAYERS else num_ws // 2)
        return np.isin(np.arange(num_ws), self.layers or coarse)[:, None]

    def _cells(self) -> dict[tuple[int, int], list[tuple[int, int]]]:
        """Returns the cells that show each pair of seeds. The first row and column show each seed unmixed."""
        cells: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for y, row in enumerate(self.rows, 1):
            cells.setdefault((row, row), []).append((y, 0))
            for x, column in enumerate(self.columns, 1):
                cells.setdefault((row, column), []).append((y, x))
        for x, column in enumerate(self.columns, 1):
            cells.setdefault((column, column), []).append((0, x))
        return cells


def _swept(sweep: Sweep, progress: NDArray[np.float64]) -> Floats:
    """Goes from the first number to the second and back as `progress` goes from 0 to 1, slowing at each end."""
    return (sweep[0] + (sweep[1] - sweep[0]) * (1 - np.cos(2 * np.pi * progress)) / 2).astype(np.float32)
