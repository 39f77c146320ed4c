"""Two ways to change what a generator draws: blending its weights with another's, and moving w along a direction."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dnnlib.errors import InputError
from dnnlib.spelling import as_typed
from dnnlib.text import counted, first_few, printable
from training.inference.convert import report_written, save_as
from training.inference.generator import ImageGenerator
from training.inference.latents import Floats, write_ws
from training.inference.media import ImageGrid, save_png
from training.inference.outputs import writing_in
from training.networks.generator import Generator
from training.networks.skeletons import holding, skeleton
from training.snapshots.reader import generator_of, load_file
from training.snapshots.writer import own_tensors

_DEFAULT_DIRECTIONS = 8
_W_SAMPLES = 10_000
# The sheet shows each image at this many points along each direction.
_SHEET_STEPS = 7


@dataclass(frozen=True)
class Blend:
    """How two generators are blended. That makes sense only if they descend from one network."""

    # The blocks from this side up come from the second generator. With None, every part is mixed alike.
    resolution: int | None
    # The number of blocks over which the first generator gives way to the second.
    fade: float | None
    # The second generator's share where it is greatest.
    mix: float | None

    def share(self, side: int | None) -> float:
        """Returns the second generator's share of the block with that nominal side, or of the mapping for None."""
        if self.resolution is None:
            return 0.5 if self.mix is None else self.mix
        if side is None:
            return 0
        # The joint lies halfway between the block of that resolution and the one below it.
        blocks_above_joint = math.log2(side / self.resolution) + 0.5
        ramp = min(max(0.5 + blocks_above_joint / (self.fade or 1), 0), 1)
        return ramp if self.mix is None else self.mix * ramp


def write_blend(first_path: Path, second_path: Path, dest: Path, blend: Blend) -> None:
    first, second = load_file(first_path), load_file(second_path)
    first_G, second_G = generator_of(first, first_path), generator_of(second, second_path)
    sides = first_G.synthesis.block_resolutions
    if blend.resolution is not None and blend.resolution not in sides:
        raise InputError(f"--resolution {blend.resolution}: the network's blocks are {', '.join(map(str, sides))}.")
    G = _blended(first_G, second_G, blend.share)
    # The second snapshot's other parts, such as its discriminator, are kept so that the blend can be trained further.
    contents: dict[str, Any] = second | {"G_ema": G, "G": G}
    if blend.share(None) < 0.5:
        # The mapping decides what a class means, and it is mostly the first generator's.
        contents.pop("labels", None)
        contents |= {key: first[key] for key in ("labels", "training_set_kwargs") if key in first}
    save_as(dest, contents)
    shares = [f"mapping {blend.share(None):.0%}", *(f"{side} {blend.share(side):.0%}" for side in sides)]
    click.echo(f"From the second network: {', '.join(shares)}.")
    report_written(dest, contents)


def find_directions(
    generator: ImageGenerator, label: Floats, method: str, layers: Sequence[int], count: int | None
) -> Floats:
    """Returns [count, num_ws, w_dim]: the directions in w that change the images most, the strongest first.

    "ganspace" gives the principal components of w (Härkönen et al., 2020). "sefa" gives the directions that the layers'
    affine maps amplify most (Shen and Zhou, 2021). Each is as long as the standard deviation of w along it. If `layers`
    are given, the directions are zero in all others.
    """
    G = generator.G
    if layers and max(layers) >= G.num_ws:
        raise InputError(f"--layers: there is no layer {max(layers)}. This network has 0-{G.num_ws - 1}.")
    if count and count > G.w_dim:
        raise InputError(f"--count {count}: this network's w has room for only {G.w_dim} directions.")
    layers = sorted(set(layers or range(G.num_ws)))
    w = _sample_w(generator, label)
    rows = w - w.mean(0) if method == "ganspace" else F.normalize(_affine_weights(G, layers).double().cpu())
    _, vectors = torch.linalg.eigh(rows.T @ rows)
    vectors = vectors.T.flip(0)[: count or _DEFAULT_DIRECTIONS]
    # An eigenvector's sign is arbitrary. Making its largest entry positive gives every machine the same one.
    vectors *= vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
    directions = torch.zeros(len(vectors), G.num_ws, G.w_dim)
    directions[:, layers] = (vectors * (w @ vectors.T).std(0)[:, None]).float()[:, None]
    return directions.numpy()


def write_directions(
    generator: ImageGenerator,
    directions: Floats,
    seeds: Sequence[int],
    label: Floats,
    psi: float,
    amount: float,
    outdir: Path,
) -> None:
    """Writes the directions, and a sheet in which each moves the seeds' images by up to `amount` each way."""
    shape = len(directions), len(seeds), _SHEET_STEPS
    columns = len(seeds) * _SHEET_STEPS
    sheet = ImageGrid(len(directions), columns, generator.size, generator.mode)
    starts = generator.ws(seeds, label, psi)
    amounts = np.linspace(-amount, amount, _SHEET_STEPS, dtype=np.float32)

    def ws_of(part: range) -> Floats:
        rows, images, steps = np.unravel_index(np.array(part), shape)
        return starts[images] + amounts[steps, None, None] * directions[rows]

    with writing_in(outdir):
        write_ws(outdir / "directions.npz", directions, "directions")
        for index, picture in enumerate(generator.generate_images(math.prod(shape), ws_of)):
            sheet.put(picture, *divmod(index, columns))
        save_png(sheet.image, outdir / "directions.png")
    count = counted(len(directions), "direction")
    click.echo(f"Wrote {count}, as directions.npz and directions.png, in {printable(str(outdir))}")
    file = printable(str(outdir / "directions.npz"))
    click.echo(f"To move along the top row's, give {as_typed('generate.py')}: --direction {file}:0 --amount -2:2")


def _blended(first: Generator, second: Generator, share: Callable[[int | None], float]) -> Generator:
    if first.init_kwargs["mapping_rate"] != second.init_kwargs["mapping_rate"] and share(None):
        raise InputError("The two mappings were trained at different learning-rate multipliers, and cannot be mixed.")
    if len(kinds := {G.init_kwargs.get("architecture", "skip") for G in (first, second)}) > 1:
        raise InputError(f"The two networks differ in their architectures: {' and '.join(sorted(kinds))}.")
    # A network has one clamp, and that matters most in the last block, where the activations are largest.
    last = (second if share(first.img_resolution) > 0.5 else first).init_kwargs
    options = first.init_kwargs | {name: last[name] for name in ("conv_clamp", "num_fp16_res")}
    result = cast(Generator, holding(skeleton(Generator, options), own_tensors(first)))
    theirs = second.state_dict()
    misfits = []
    for name, tensor in result.state_dict().items():
        block = re.match(r"synthesis\.b(\d+)", name)
        if not (weight := share(int(block[1]) if block else None)):
            continue
        if name not in theirs or theirs[name].shape != tensor.shape:
            misfits.append(name)
        elif name.endswith("noise_const"):
            # The mean of two noise planes would be fainter than either, so one of them is taken whole.
            tensor.copy_(theirs[name] if weight > 0.5 else tensor)
        else:
            tensor.copy_(torch.lerp(tensor, theirs[name].to(tensor.dtype), weight))
    if first.image_shape != second.image_shape:
        sizes = (f"{G.image_shape.size} px, {G.image_shape.kind}" for G in (first, second))
        raise InputError("The two networks draw different images: {}, and {}.".format(*sizes))
    if misfits:
        raise InputError(f"The two networks are not built alike. They differ in {first_few(misfits)}.")
    return result


def _sample_w(generator: ImageGenerator, label: Floats) -> Tensor:
    """Returns samples [N, w_dim] in float64, on the CPU."""
    z = np.random.RandomState(0).randn(_W_SAMPLES, generator.G.z_dim).astype(np.float32)
    # The mapping repeats each w for every layer. Working in parts, and copying one w out, keeps few repeats in memory.
    parts = [generator.mapped(part, label)[:, 0].copy() for part in np.array_split(z, 20)]
    return torch.from_numpy(np.concatenate(parts)).double()


def _affine_weights(G: Generator, layers: Sequence[int]) -> Tensor:
    layer_of_w: list[Any] = [*G.synthesis.convs, G.synthesis.blocks[-1].torgb]
    return torch.cat([layer_of_w[index].affine.weight for index in layers])
