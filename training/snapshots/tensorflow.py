"""Converts the networks of NVIDIA's TensorFlow releases of StyleGAN2 and StyleGAN2-ADA, and of their forks."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from dnnlib.errors import InputError
from dnnlib.text import first_few, printable
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator
from training.snapshots.loading import (
    MAX_WIDTH,
    checked_init_res,
    discriminator_sizes,
    generator_sizes,
    load_network,
    with_stated_base,
)
from training.snapshots.stored import TENSORFLOW_NETWORK, StoredModule

_MAX_VARIABLES = 2000
_KNOWN_SETTINGS = re.compile(
    # These settings only repeat what the tensors' shapes say.
    r"resolution(_[hw])?|num_channels|label_size|d?latent_size|fmap_(base|max|min|decay)|architecture|mapping_layers"
    r"|mapping_fmaps|label_fmaps|res_log2|dlatent_broadcast"
    # These are read below.
    r"|conv_clamp|num_fp16_res|mapping_lrmul|mbstd_group_size|init_res|min_h|min_w"
    # These have no bearing on the trained network.
    r"|truncation_\w+|style_mixing_prob|\w+_avg_beta|randomize_noise|structure|conditioning|fused_modconv|impl"
    r"|freeze_layers|freezeD|dtype"
)
# Each of these settings is supported only with the value given here.
_REQUIRED_VALUES: dict[str, Any] = {
    "nonlinearity": "lrelu",
    "mapping_nonlinearity": "lrelu",
    "resample_kernel": [1, 3, 3, 1],
    "use_noise": True,
    "normalize_latents": True,
    "mbstd_num_features": 1,
}
_G_LAYERS = {"Conv": "conv1", "Conv0_up": "conv0", "Conv1": "conv1", "ToRGB": "torgb", "Skip": "skip"}
_D_LAYERS = {
    "FromRGB": "fromrgb",
    "Conv0": "conv0",
    "Conv1_down": "conv1",
    "Skip": "skip",
    "Conv": "conv",
    "Dense0": "fc",
}
_PARTS = {
    "weight": "weight",
    "bias": "bias",
    "noise_strength": "noise_strength",
    "mod_weight": "affine.weight",
    "mod_bias": "affine.bias",
}


def from_tensorflow(class_name: str, stored: StoredModule) -> nn.Module:
    """Converts a network that is to be a "Generator" or a "Discriminator"."""
    return (_generator if class_name == "Generator" else _discriminator)(_Network(stored))


def _is_network(value: Any) -> bool:
    return isinstance(value, StoredModule) and value.class_name == TENSORFLOW_NETWORK and isinstance(value.state, dict)


class _Network:
    """A network's checked settings, and its variables with those of its components."""

    def __init__(self, stored: StoredModule) -> None:
        self.version = stored.checked_integer(stored.state.get("version"), "version", 0, 100)
        if self.version < 4:
            raise InputError(f"it is of version {self.version}, from StyleGAN 1 or earlier; StyleGAN2's are 4 and 5")
        self.stored = stored
        self.settings = dict(stored.state["static_kwargs"])
        for name, value in self.settings.items():
            if (
                name in _REQUIRED_VALUES
                and (list(value) if isinstance(value, tuple) else value) != _REQUIRED_VALUES[name]
            ):
                raise InputError(f"its {name} is not {_REQUIRED_VALUES[name]}, which is all that is supported")
        if unknown := [
            str(name) for name in self.settings if name not in _REQUIRED_VALUES and not _KNOWN_SETTINGS.fullmatch(name)
        ]:
            raise InputError(f"it has settings that are not supported: {printable(first_few(unknown))}")
        self.variables = {name: value for name, value in self._variables() if name != "lod"}

    def number(self, name: str, default: float | None) -> Any:
        value = self.settings.get(name, default)
        if value is not None and (type(value) not in (int, float) or not 0 <= value <= MAX_WIDTH):
            raise InputError(f"its {name} is not a number from 0 to {MAX_WIDTH:,}")
        return value

    def options(self, default_rate: float) -> dict[str, Any]:
        return {
            "conv_clamp": self.number("conv_clamp", None) or None,
            "num_fp16_res": min(int(self.number("num_fp16_res", 0) or 0), 16),
            "mapping_rate": self.number("mapping_lrmul", None) or default_rate,
        }

    def init_res(self, resolution: int) -> list[int]:
        """Returns the size of a discriminator's last block. Each fork has settings of its own for that."""
        height, width = (self.number(f"resolution_{side}", None) for side in "hw")
        is_oblong = height and width and height != width
        implied = [int(4 * side // resolution) for side in (height, width)] if is_oblong else [4, 4]
        least = [self.settings.get(f"min_{side}", size) for side, size in zip("hw", implied, strict=True)]
        return checked_init_res(self.settings.get("init_res") or least)

    def nominal_sides(self) -> dict[str, int]:
        """Returns each block's nominal side, by its name. It goes by order, as one fork names blocks by true sizes."""
        names = {found[0] for name in self.variables if (found := re.search(r"\b[0-9]{1,5}x[0-9]{1,5}(?=/)", name))}
        ordered = sorted(names, key=lambda name: int(name.partition("x")[0]))
        return {name: 4 << min(level, 16) for level, name in enumerate(ordered)}

    def _variables(self) -> Iterator[tuple[str, Tensor]]:
        components = self.stored.state.get("components") or {}
        if len(components) > 2 or not all(map(_is_network, components.values())):
            raise InputError(f"it has unknown components: {printable(first_few(list(map(str, components))))}")
        for prefix, part in [("", self.stored), *((f"{name}/", part) for name, part in components.items())]:
            if len(part.state["variables"]) > _MAX_VARIABLES:
                raise InputError("it has far more variables than StyleGAN2")
            for name, value in part.state["variables"]:
                if not isinstance(name, str) or len(name) > 200:
                    raise InputError("it is damaged: a variable has no name")
                yield prefix + name, part.as_tensor(value, name)


def _generator(network: _Network) -> nn.Module:
    sides = network.nominal_sides()
    tensors = {}
    left_over = []
    for name, value in network.variables.items():
        match name.split("/"):
            case ["dlatent_avg"]:
                tensors["mapping.w_avg"] = value
            case ["mapping", layer, "weight" | "bias" as part] if ours := _mapping_layer(layer, "Dense"):
                tensors[f"{ours}.{part}"] = _in_our_layout(value)
            case ["synthesis", noise] if found := re.fullmatch("noise([0-9]{1,2})", noise):
                level, second = divmod(int(found[1]) + 1, 2)
                tensors[f"synthesis.b{4 << level}.conv{second}.noise_const"] = (
                    value.flatten(0, -2) if value.ndim > 1 else value
                )
            case ["synthesis", block, "Const", "const"] if sides.get(block) == 4:
                tensors["synthesis.b4.const"] = value.squeeze(0)
            case ["synthesis", block, layer, part] if block in sides and layer in _G_LAYERS and part in _PARTS:
                # TensorFlow adds 1 to a style after the affine layer, and we hold that 1 in the bias.
                value = _in_our_layout(value) + (part == "mod_bias")
                flipped = layer == "Conv0_up" and value.ndim == 4
                tensors[f"synthesis.b{sides[block]}.{_G_LAYERS[layer]}.{_PARTS[part]}"] = (
                    value.flip(2, 3) if flipped else value
                )
            case _:
                left_over.append(name)
    _refuse_left_over(left_over, "generator")
    sizes = with_stated_base(generator_sizes(tensors), 2 * int(network.number("fmap_base", 16384) or 0))
    return load_network(Generator, sizes | network.options(0.01), tensors)


def _discriminator(network: _Network) -> nn.Module:
    sides = network.nominal_sides()
    tensors = {}
    left_over = []
    for name, value in network.variables.items():
        match name.split("/"):
            case ["Output", "weight" | "bias" as part]:
                tensors[f"b4.out.{part}"] = _in_our_layout(value)
            case [layer, "weight" | "bias" as part] if ours := _mapping_layer(layer, "Mapping"):
                tensors[f"{ours}.{part}"] = _in_our_layout(value)
            # A network that was grown progressively has a FromRGB for each resolution, and the first is the full one.
            case [layer, "weight" | "bias" as part] if layer.startswith("FromRGB_lod"):
                if layer == "FromRGB_lod0":
                    tensors[f"b{max(sides.values(), default=4)}.fromrgb.{part}"] = _in_our_layout(value)
            case [block, layer, "weight" | "bias" as part] if block in sides and layer in _D_LAYERS:
                tensors[f"b{sides[block]}.{_D_LAYERS[layer]}.{part}"] = _in_our_layout(value)
            case _:
                left_over.append(name)
    _refuse_left_over(left_over, "discriminator")
    sizes = discriminator_sizes(tensors)
    group_size = network.number("mbstd_group_size", 4 if network.version == 4 else None)
    options = {"group_size": int(group_size or 0) or None, "init_res": network.init_res(sizes["img_resolution"])}
    return load_network(Discriminator, sizes | network.options(0.1) | options, tensors)


def _mapping_layer(layer: str, stem: str) -> str | None:
    if found := re.fullmatch(f"{stem}([0-9]{{1,3}})", layer):
        return f"mapping.fc{found[1]}"
    return "mapping.embed" if layer == "LabelEmbed" else None


def _in_our_layout(value: Tensor) -> Tensor:
    """In TensorFlow a dense weight is [in, out], and a convolution's is [height, width, in, out]."""
    return value.permute(3, 2, 0, 1) if value.ndim == 4 else value.T if value.ndim == 2 else value


def _refuse_left_over(left_over: list[str], network: str) -> None:
    if not left_over:
        return
    hints = {
        "_lod": "as in StyleGAN 1 and configs a to d",
        "LabelConcat": "as in StyleGAN2's first conditional networks",
    }
    hint = next((f", {text}" for mark, text in hints.items() if any(mark in name for name in left_over)), "")
    raise InputError(f"its {network} has variables that are not supported{hint}: {printable(first_few(left_over))}")
