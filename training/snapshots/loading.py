"""Works out a network's sizes from its tensors, and loads them into it. It refuses those of other architectures."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dnnlib.errors import InputError
from dnnlib.text import first_few, printable
from training.config.sizes import block_sides, block_widths
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator
from training.networks.layers import blur_filter
from training.networks.skeletons import holding, skeleton

MAX_RESOLUTION = 8192
MAX_WIDTH = 1 << 20
MAX_MAPPING_LAYERS = 100

_MAX_FIRST_SIDE = 64


def load_network(
    kind: type[Generator | Discriminator], options: dict[str, Any], tensors: Mapping[str, Tensor]
) -> nn.Module:
    """Builds a network and gives it the tensors, which have our names. A missing blur filter gets the standard one."""
    network = skeleton(kind, options)
    wanted = network.state_dict()
    tensors = {name: blur_filter() for name in wanted if name.endswith("resample_filter")} | dict(tensors)
    unmatched = sorted(tensors.keys() ^ wanted.keys())
    refuse_if_layers_differ(
        kind, unmatched or [name for name, like in wanted.items() if not _tensor_fits(name, tensors[name], like)]
    )
    is_double = all(tensor.dtype == torch.float64 for name, tensor in tensors.items() if name.endswith("weight"))
    dtype = torch.float64 if is_double else torch.float32
    return holding(network, {name: tensor.detach().to(dtype).contiguous() for name, tensor in tensors.items()})


def refuse_if_layers_differ(kind: type, names: list[str]) -> None:
    """Refuses the network for differing in those layers, unless there are none."""
    if names:
        listed = first_few([printable(name[:100]) for name in names])
        raise InputError(f"its {kind.__name__} is not a standard StyleGAN2 one; it differs in {listed}")


def _shape_of(tensors: Mapping[str, Tensor], name: str, dimensions: int) -> torch.Size:
    if name not in tensors:
        raise InputError(f"it has no {name}, as a StyleGAN2 network must")
    if tensors[name].ndim != dimensions or not tensors[name].numel():
        raise InputError(f"its {name} has the impossible shape {list(tensors[name].shape)}")
    return tensors[name].shape


def generator_sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns those of a generator's options that its tensors' shapes give."""
    resolution = _resolution(tensors, "synthesis.b{}.conv1.weight")
    init_res = _shape_of(tensors, "synthesis.b4.const", 3)[1:]
    mapping = _mapping_sizes(tensors)
    embedded = _shape_of(tensors, "mapping.embed.weight", 2)[0] if mapping["c_dim"] else 0
    z_dim = _shape_of(tensors, "mapping.fc0.weight", 2)[1] - embedded
    if z_dim < 0:
        raise InputError("its mapping.fc0.weight is too narrow for its labels")
    has_skips = "synthesis.b8.skip.weight" in tensors
    return {
        **_block_sizes(tensors, resolution, "synthesis.b{}.conv1.weight"),
        **mapping,
        "z_dim": z_dim,
        "img_channels": _shape_of(tensors, f"synthesis.b{resolution}.torgb.weight", 4)[0],
        "architecture": "resnet" if has_skips else "skip" if "synthesis.b4.torgb.weight" in tensors else "orig",
        "init_res": checked_init_res(init_res),
    }


def discriminator_sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns those of a discriminator's options that its tensors' shapes give."""
    # The last block has `conv` where the others have `conv0`. An alias lets one pattern find the width of each.
    by_block = {**tensors, "b4.conv0.weight": tensors.get("b4.conv.weight", torch.empty(0))}
    resolution = _resolution(by_block, "b{}.conv0.weight")
    sizes = _block_sizes(by_block, resolution, "b{}.conv0.weight")
    mapping = _mapping_sizes(tensors) if "mapping.embed.weight" in tensors else {"c_dim": 0}
    cmap_dim = mapping.pop("w_dim", sizes["channel_max"])
    has_skips = f"b{resolution}.skip.weight" in tensors
    return {
        **sizes,
        **mapping,
        "cmap_dim": None if cmap_dim == sizes["channel_max"] else cmap_dim,
        "img_channels": _shape_of(tensors, f"b{resolution}.fromrgb.weight", 4)[1],
        "architecture": "resnet" if has_skips else "skip" if "b4.fromrgb.weight" in tensors else "orig",
    }


def with_stated_base(sizes: dict[str, Any], stated: Any) -> dict[str, Any]:
    """Returns the sizes with the channel base that the file states, if that gives the same widths.

    Where every block has the greatest width, the shapes give only a lower bound on the base.
    """
    side, base, most = (sizes[name] for name in ("img_resolution", "channel_base", "channel_max"))
    if type(stated) is not int or not 0 < stated <= MAX_WIDTH:
        return sizes
    return (
        sizes | {"channel_base": stated}
        if block_widths(side, stated, most) == block_widths(side, base, most)
        else sizes
    )


def checked_init_res(sides: Any) -> list[int]:
    is_pair = isinstance(sides, list | tuple) and len(sides) == 2
    if not is_pair or not all(type(side) is int and 1 <= side <= _MAX_FIRST_SIDE for side in sides):
        raise InputError(f"its first block must have two sides from 1 to {_MAX_FIRST_SIDE}")
    return list(sides)


def _resolution(tensors: Mapping[str, Tensor], pattern: str) -> int:
    return max((side for side in block_sides(MAX_RESOLUTION) if pattern.format(side) in tensors), default=4)


def _block_sizes(tensors: Mapping[str, Tensor], resolution: int, pattern: str) -> dict[str, Any]:
    widths = {side: _shape_of(tensors, pattern.format(side), 4)[0] for side in block_sides(resolution)}
    base = max(side * width for side, width in widths.items())
    return {"img_resolution": resolution, "channel_base": base, "channel_max": widths[4]}


def _mapping_sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    depth = next((n for n in range(MAX_MAPPING_LAYERS + 1) if f"mapping.fc{n}.weight" not in tensors), None)
    if depth is None:
        raise InputError(f"it has over {MAX_MAPPING_LAYERS} mapping layers")
    embedded, c_dim = _shape_of(tensors, "mapping.embed.weight", 2) if "mapping.embed.weight" in tensors else (0, 0)
    widths = [_shape_of(tensors, f"mapping.fc{layer}.weight", 2)[0] for layer in range(depth)] or [embedded]
    w_dim = widths[-1]
    return {
        "c_dim": c_dim,
        "w_dim": w_dim,
        "mapping_layers": depth,
        "embed_width": None if embedded in (0, w_dim) else embedded,
        "mapping_width": None if widths[0] == w_dim else widths[0],
    }


def _tensor_fits(name: str, tensor: Tensor, like: Tensor) -> bool:
    if tensor.shape != like.shape:
        return False
    return not name.endswith("resample_filter") or tensor.float().cpu().allclose(blur_filter())
