"""Mixes the weights of two generators. That makes sense only if they descend from one network.

Finds directions in w along which a generator's images change most, without labels for what they change.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnlib.errors import InputError
from dnnlib.text import first_few
from training.networks.generator import Generator
from training.networks.skeletons import holding, skeleton
from training.snapshots.writer import own_tensors


def blended(first: Generator, second: Generator, share: Callable[[int | None], float]) -> Generator:
    """`share` takes a block's nominal side, or None for the mapping, and returns how much of it is the second's."""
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
        elif name.endswith("noise_const"):  # The mean of two planes of noise would be fainter than either.
            tensor.copy_(theirs[name] if weight > 0.5 else tensor)
        else:
            tensor.copy_(torch.lerp(tensor, theirs[name].to(tensor.dtype), weight))
    if first.image_shape != second.image_shape:
        sizes = (f"{G.image_shape.size} px, {G.image_shape.kind}" for G in (first, second))
        raise InputError("The two networks draw different images: {}, and {}.".format(*sizes))
    if misfits:
        raise InputError(f"The two networks are not built alike. They differ in {first_few(misfits)}.")
    return result


def find_directions(G: Generator, w: Tensor, method: str, layers: Sequence[int], count: int) -> Tensor:
    """Returns [count, num_ws, w_dim], the strongest first, and zero outside `layers`. `w` has samples, [N, w_dim].

    "ganspace" gives the samples' principal components (Härkönen et al., 2020). "sefa" gives the directions that the
    layers' affine maps amplify most (Shen and Zhou, 2021). Each is as long as the samples' standard deviation along it.
    """
    w = w.double().cpu()
    rows = w - w.mean(0) if method == "ganspace" else F.normalize(_affine_weights(G, layers).double().cpu())
    _, vectors = torch.linalg.eigh(rows.T @ rows)
    vectors = vectors.T.flip(0)[:count]
    vectors *= vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()  # so that every machine agrees
    directions = torch.zeros(len(vectors), G.num_ws, G.w_dim)
    directions[:, list(layers)] = (vectors * (w @ vectors.T).std(0)[:, None]).float()[:, None]
    return directions


def _affine_weights(G: Generator, layers: Sequence[int]) -> Tensor:
    takers: list[Any] = [*G.synthesis.convs, G.synthesis.blocks[-1].torgb]  # one for each of the ws
    return torch.cat([takers[layer].affine.weight for layer in layers])
