"""Converts networks from and to the state dicts of rosinality/stylegan2-pytorch. Only names and shapes differ."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dnnlib.errors import InputError
from dnnlib.text import first_few, printable
from training.config.sizes import block_sides, block_widths
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator
from training.networks.layers import blur_filter
from training.snapshots.loading import (
    MAX_MAPPING_LAYERS,
    MAX_RESOLUTION,
    discriminator_sizes,
    generator_sizes,
    load_network,
    with_stated_base,
)

# That port has no options for these, and always behaves as these values say.
_FIXED_OPTIONS: dict[str, Any] = {"conv_clamp": None, "num_fp16_res": 0, "mapping_rate": 0.01}
_MEAN_W_SAMPLES = 4096
_MAX_LEVELS = len(block_sides(MAX_RESOLUTION))
# Some of their tensors have extra axes of length 1. This gives how many come first and how many last, by name.
_EXTRA_AXES = {
    "input.input": (1, 0),
    r"conv\.weight": (1, 0),
    r"noise\.weight": (1, 0),
    r"noise_\d+": (2, 0),
    r"to_rgb(1|s\.\d+)\.bias": (1, 2),
}


def from_rosinality(class_name: str, stored: dict[Any, Any], latent_avg: Any) -> nn.Module:
    """Converts the state dict of a "Generator" or a "Discriminator"."""
    state = _state(stored, class_name)
    return _generator(state, latent_avg) if class_name == "Generator" else _discriminator(state)


def to_rosinality(networks: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns what to save with `torch.save`, and warnings."""
    G = networks.get("G_ema") or networks.get("G")
    if G is None:
        raise InputError("the snapshot holds no generator")
    options = G.init_kwargs
    misfits = {
        "labels": G.c_dim,
        "images that are not RGB": G.img_channels != 3,
        "images other than squares whose side is a power of two": "init_res" in options,
        f"generators of the architecture '{options.get('architecture')}'": "architecture" in options,
        "mapping layers of different widths": G.z_dim != G.w_dim or "mapping_width" in options,
    }
    if misfit := next((what for what, found in misfits.items() if found), None):
        raise InputError(f"rosinality's format has no place for {misfit}")
    names = _generator_names(len(G.synthesis.block_resolutions), G.mapping.num_layers)
    saved: dict[str, Any] = {"g_ema": _exported(G, names), "latent_avg": G.mapping.w_avg.float().clone()}
    warnings = list(_departures(G))
    if networks.get("G") is not None:
        saved["g"] = _exported(networks["G"], names)
    if (D := networks.get("D")) is not None and D.init_kwargs["architecture"] == "resnet":
        saved["d"] = _exported(D, _discriminator_names(len(D.block_resolutions)))
    elif D is not None:
        warnings.append("The discriminator is left out, since that format's has residual connections.")
    return saved, warnings


def _generator_names(levels: int, mapping_layers: int) -> dict[str, str | Tensor]:
    """Returns our name for each of theirs, or the value of a filter."""
    names: dict[str, str | Tensor] = {"input.input": "synthesis.b4.const"}
    for depth in range(mapping_layers):
        names |= {f"style.{depth + 1}.{part}": f"mapping.fc{depth}.{part}" for part in ("weight", "bias")}
    for level in range(levels):
        block = f"synthesis.b{4 << level}"
        convs = (
            {f"convs.{2 * level - 2 + n}": f"{block}.conv{n}" for n in (0, 1)} if level else {"conv1": f"{block}.conv1"}
        )
        rgb = f"to_rgbs.{level - 1}" if level else "to_rgb1"
        for theirs, ours in {**convs, rgb: f"{block}.torgb"}.items():
            names[f"{theirs}.conv.weight"] = f"{ours}.weight"
            names |= {f"{theirs}.conv.modulation.{part}": f"{ours}.affine.{part}" for part in ("weight", "bias")}
        for theirs, ours in convs.items():
            names[f"{theirs}.noise.weight"] = f"{ours}.noise_strength"
            names[f"{theirs}.activate.bias"] = f"{ours}.bias"
            names[f"noises.noise_{2 * level - 1 + int(ours[-1])}"] = f"{ours}.noise_const"
        names[f"{rgb}.bias"] = f"{block}.torgb.bias"
        if level:
            names[f"convs.{2 * level - 2}.conv.blur.kernel"] = 4 * blur_filter()
            names[f"{rgb}.upsample.kernel"] = 4 * blur_filter()
    return names


def _discriminator_names(blocks: int) -> dict[str, str | Tensor]:
    names: dict[str, str | Tensor] = {}

    def convolution(theirs: str, first: int, ours: str) -> None:
        names.update({f"{theirs}.{first}.weight": f"{ours}.weight", f"{theirs}.{first + 1}.bias": f"{ours}.bias"})

    convolution("convs.0", 0, f"b{4 << blocks}.fromrgb")
    for place in range(1, blocks + 1):
        block = f"b{8 << blocks - place}"
        convolution(f"convs.{place}.conv1", 0, f"{block}.conv0")
        convolution(f"convs.{place}.conv2", 1, f"{block}.conv1")
        names[f"convs.{place}.skip.1.weight"] = f"{block}.skip.weight"
        names |= {f"convs.{place}.{path}.0.kernel": blur_filter() for path in ("conv2", "skip")}
    convolution("final_conv", 0, "b4.conv")
    for place, layer in enumerate(("fc", "out")):
        names |= {f"final_linear.{place}.{part}": f"b4.{layer}.{part}" for part in ("weight", "bias")}
    return names


def _state(state: dict[Any, Any], class_name: str) -> dict[str, Tensor]:
    if not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"its {class_name} is not a state dict")
    # DataParallel saves every name with this prefix.
    tensors = {str(name).removeprefix("module."): tensor for name, tensor in state.items()}
    if any("iwt." in name or "dwt." in name for name in tensors):
        raise InputError("it holds a SWAGAN, and only StyleGAN2 is supported")
    return tensors


def _generator(state: dict[str, Tensor], latent_avg: Any) -> nn.Module:
    levels = 1 + sum(f"to_rgbs.{level}.bias" in state for level in range(_MAX_LEVELS - 1))
    depth = sum(f"style.{layer + 1}.weight" in state for layer in range(MAX_MAPPING_LAYERS))
    names = _generator_names(levels, depth)
    source = torch.Generator().manual_seed(0)
    # The earliest files have no noise planes, so some are drawn. The other tensors are checked before that.
    planes = {name: 4 << (int(name.rpartition("_")[2]) + 1) // 2 for name in names if name.startswith("noises.")}
    if not any(name.startswith("noises.") for name in state):
        _imported(state, {name: ours for name, ours in names.items() if name not in planes})
        if 4 << levels - 1 > 2048:
            raise InputError("it has no noise, and is larger than any file of that time")
        state = state | {name: torch.randn(1, 1, side, side, generator=source) for name, side in planes.items()}
    tensors = _imported(state, names)
    options = generator_sizes(tensors) | _FIXED_OPTIONS
    # That port's classes have this width, and by default this base.
    if options["channel_max"] == 512:
        options = with_stated_base(options, 32768)
    has_mean = isinstance(latent_avg, Tensor)
    tensors["mapping.w_avg"] = latent_avg.flatten().clone() if has_mean else torch.zeros(options["w_dim"])
    G: Any = load_network(Generator, options, tensors)
    if not has_mean:
        parts = [G.mapping(torch.randn(256, G.z_dim, generator=source))[:, 0] for _ in range(_MEAN_W_SAMPLES // 256)]
        G.mapping.w_avg.copy_(torch.cat(parts).mean(0))
    return G


def _discriminator(state: dict[str, Tensor]) -> nn.Module:
    blocks = sum(f"convs.{place}.skip.1.weight" in state for place in range(1, _MAX_LEVELS))
    tensors = _imported(state, _discriminator_names(blocks))
    return load_network(Discriminator, discriminator_sizes(tensors) | _FIXED_OPTIONS | {"group_size": 4}, tensors)


def _imported(state: dict[str, Tensor], names: dict[str, str | Tensor]) -> dict[str, Tensor]:
    def is_other_filter(name: str) -> bool:
        usual = names[name]
        return isinstance(usual, Tensor) and not (
            state[name].shape == usual.shape and state[name].float().allclose(usual)
        )

    if differing := sorted(state.keys() ^ names.keys()) or list(filter(is_other_filter, names)):
        differences = printable(first_few([name[:100] for name in differing]))
        raise InputError(f"its networks are not rosinality's StyleGAN2; they differ in {differences}")
    tensors = {}
    for theirs, ours in names.items():
        if isinstance(ours, str):
            before, after = _extra_axes(theirs)
            tensors[ours] = state[theirs].squeeze((*range(before), *range(-after, 0))) if before else state[theirs]
    return tensors


def _exported(network: Any, names: dict[str, str | Tensor]) -> dict[str, Tensor]:
    tensors = network.state_dict()
    # Their mapping layers assume one learning-rate multiplier, so any other is folded into the weights.
    scale = network.init_kwargs["mapping_rate"] / _FIXED_OPTIONS["mapping_rate"]
    state = {}
    for theirs, ours in names.items():
        tensor = tensors[ours].float() if isinstance(ours, str) else ours
        before, after = _extra_axes(theirs)
        factor = scale if theirs.startswith("style.") else 1
        state[theirs] = (tensor * factor).reshape(*[1] * before, *tensor.shape, *[1] * after)
    return state


def _extra_axes(name: str) -> tuple[int, int]:
    return next((axes for ending, axes in _EXTRA_AXES.items() if re.search(f"{ending}$", name)), (0, 0))


def _departures(G: Any) -> Iterator[str]:
    """Yields a warning for each way in which the generator differs from what that port expects."""
    options = G.init_kwargs
    widths = block_widths(G.img_resolution, options["channel_base"], options["channel_max"])
    usual = [block_widths(G.img_resolution, 16384 * multiplier, 512) for multiplier in (1, 2)]
    if widths not in usual or G.img_resolution > 1024:
        yield "rosinality's classes have other widths, and will not load it unless they are changed."
    if G.w_dim != 512 or G.mapping.num_layers != 8:
        yield f"rosinality's scripts assume 8 mapping layers of 512. This has {G.mapping.num_layers} of {G.w_dim}."
    if options["conv_clamp"] is not None:
        yield f"That format has no clamp, so images differ wherever an activation passes {options['conv_clamp']:g}."
