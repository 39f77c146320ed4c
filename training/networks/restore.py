"""Rebuilds networks from a snapshot's stored modules, ours or NVIDIA's.

The options come from the tensors' shapes and each layer's state. The stored constructor arguments will not do:
they omit defaults, and those differ between NVIDIA's repositories.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dnnlib.errors import InputError
from dnnlib.text import first_few
from torch_utils.stored_module import StoredModule
from training.augment.pipe import AugmentPipe
from training.augment.transforms import TRANSFORMS
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator
from training.networks.layers import blur_filter
from training.networks.sizes import block_sides


def restore(stored: StoredModule) -> nn.Module | StoredModule:
    """The network that `stored` describes. A mere layer is returned as it is."""
    builders = {"Generator": _generator, "Discriminator": _discriminator, "AugmentPipe": _augment_pipe}
    if stored.class_name not in builders:
        return stored
    try:
        return builders[stored.class_name](stored).eval().requires_grad_(False)
    except KeyError as error:
        raise InputError(f"its {stored.class_name} is not StyleGAN2's: it has no {error}") from error


def _generator(stored: StoredModule) -> nn.Module:
    synthesis, resolution = stored["synthesis"], stored["img_resolution"]
    if "input" in synthesis:
        raise InputError("it holds a StyleGAN3 generator, and only StyleGAN2 is supported")
    blocks = {side: synthesis[f"b{side}"] for side in block_sides(resolution)}
    options = {
        **{name: stored[name] for name in ("z_dim", "c_dim", "w_dim", "img_resolution", "img_channels")},
        **_width_options({side: len(block["conv1"]["weight"]) for side, block in blocks.items()}),
        **_mapping_options(stored["mapping"]),
        **_precision_options(stored),
    }
    return _filled(Generator, options, stored)


def _discriminator(stored: StoredModule) -> nn.Module:
    resolution = stored["img_resolution"]
    widths = {
        side: len(stored[f"b{side}"]["conv0" if side > 4 else "conv"]["weight"]) for side in block_sides(resolution)
    }
    options = {
        **{name: stored[name] for name in ("c_dim", "img_resolution", "img_channels")},
        **_width_options(widths),
        **(_mapping_options(stored["mapping"]) if stored["c_dim"] else {}),
        **_precision_options(stored),
        "architecture": "resnet" if "skip" in stored[f"b{resolution}"] else "orig",
        "group_size": stored["b4"]["mbstd"]["group_size"],
    }
    return _filled(Discriminator, options, stored)


def _augment_pipe(stored: StoredModule) -> nn.Module:
    return AugmentPipe([name for name in TRANSFORMS if stored[name]], float(stored["p"]))


def _width_options(widths: dict[int, int]) -> dict[str, Any]:
    return {"channel_base": max(side * width for side, width in widths.items()), "channel_max": widths[4]}


def _mapping_options(mapping: StoredModule) -> dict[str, Any]:
    depth = mapping["num_layers"]
    rates = {mapping[f"fc{layer}"]["bias_gain"] for layer in range(depth)}
    return {"mapping_layers": depth, "mapping_rate": _only(rates or {0.01}, "learning-rate multipliers")}


def _precision_options(stored: StoredModule) -> dict[str, Any]:
    layers = dict(stored.named_modules())
    clamps = {layer["conv_clamp"] for name, layer in layers.items() if "conv_clamp" in layer and ".skip" not in name}
    return {
        "conv_clamp": _only(clamps, "values of conv_clamp"),
        "num_fp16_res": sum(bool(layer["use_fp16"]) for layer in layers.values() if "use_fp16" in layer),
    }


def _only(values: set[Any], what: str) -> Any:
    if len(values) != 1:
        raise InputError(f"its layers have {len(values)} {what}, and exactly one is supported")
    return values.pop()


def _filled(network_class: Callable[..., nn.Module], options: dict[str, Any], stored: StoredModule) -> nn.Module:
    with torch.device("meta"):
        network = network_class(**options)
    tensors, wanted = stored.tensors(), network.state_dict()
    odd = sorted(tensors.keys() ^ wanted.keys()) or [
        name for name in wanted if tensors[name].shape != wanted[name].shape
    ]
    odd = odd or [
        n for n in wanted if n.endswith("resample_filter") and not tensors[n].float().cpu().allclose(blur_filter())
    ]
    odd += [
        name for name, m in stored.named_modules() if "activation" in m and m["activation"] not in ("lrelu", "linear")
    ]
    if odd:
        raise InputError(f"its {stored.class_name} is not a standard StyleGAN2 one; it differs in {first_few(odd)}")
    network.load_state_dict({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, assign=True)
    return network
