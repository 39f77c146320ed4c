"""Rebuilds networks from a snapshot's stored modules, ours or NVIDIA's.

The options come from the tensors' shapes and each layer's state. The stored constructor arguments will not do:
they omit defaults, and those differ between NVIDIA's repositories. Only the channel base is taken from them.
"""

from typing import Annotated, Any

import msgspec
from torch import Tensor, nn

from dnnlib.errors import InputError
from training.augment.pipe import AugmentPipe
from training.config.augpipe import TRANSFORMS
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator
from training.networks.skeletons import holding, skeleton
from training.snapshots.loading import (
    MAX_RESOLUTION,
    MAX_WIDTH,
    checked_init_res,
    discriminator_sizes,
    generator_sizes,
    load_network,
    refuse_if_layers_differ,
    with_stated_base,
)
from training.snapshots.rosinality import from_rosinality
from training.snapshots.stored import (
    NO_DISCRIMINATOR,
    STYLEGAN3_REFUSAL,
    TENSORFLOW_NETWORK,
    DamageError,
    StoredModule,
    StoredWeights,
)
from training.snapshots.tensorflow import from_tensorflow

# A user may have edited these attributes of a layer, and our networks have no option that would keep the edit.
_FIXED_ATTRIBUTES = ("use_noise", "act_gain", "weight_gain")
_LINEAR_LAYERS = ("affine", "embed", "out", "skip")

_Positive = Annotated[float, msgspec.Meta(gt=1e-30, lt=1e30)]


class _ExportedOptions(msgspec.Struct):
    """Those of a network's options in a safetensors file that its tensors' shapes do not settle."""

    channel_base: int
    conv_clamp: _Positive | None
    num_fp16_res: Annotated[int, msgspec.Meta(ge=0, le=64)]
    mapping_rate: _Positive
    group_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_WIDTH)] | None = None
    init_res: tuple[int, int] = (4, 4)


class _ExportedPipe(msgspec.Struct):
    transforms: list[str]


def from_record(record: dict[str, Any]) -> nn.Module | StoredModule | None:
    """Rebuilds one module for plain `pickle.load`. A mere layer stays as it is stored, until its network is reached."""
    stored = StoredModule(record["class_name"], record["state"])
    if stored.class_name == NO_DISCRIMINATOR:
        return None
    return _BUILDERS[stored.class_name](stored) if stored.class_name in _BUILDERS else stored


def network_of(class_name: str, stored: Any, latent_avg: Any) -> nn.Module | None:
    """Returns the network of that class, whichever program stored it, or None if `stored` is something else."""
    if isinstance(stored, StoredWeights):
        try:
            return _from_safetensors(class_name, stored)
        except msgspec.DecodeError:
            raise DamageError(f"it is damaged: its {class_name} has impossible options") from None
    if isinstance(stored, StoredModule) and stored.class_name == class_name:
        return _BUILDERS[class_name](stored)
    if class_name == "AugmentPipe":
        return None
    if isinstance(stored, StoredModule) and stored.class_name == TENSORFLOW_NETWORK:
        return from_tensorflow(class_name, stored)
    return from_rosinality(class_name, stored, latent_avg) if isinstance(stored, dict) else None


def with_fp16(network: Any) -> nn.Module:
    """Returns a network with the same weights, whose four largest blocks use 16 bits on a card and are clamped."""
    options = network.init_kwargs | {"num_fp16_res": 4, "conv_clamp": 256}
    return holding(skeleton(type(network), options), network.state_dict())


def _generator(stored: StoredModule) -> nn.Module:
    if "input" in stored.layer("synthesis"):
        raise InputError(STYLEGAN3_REFUSAL)
    tensors = stored.tensors()
    sizes = with_stated_base(generator_sizes(tensors), stored.layer("synthesis").argument("channel_base"))
    return _load_checked(Generator, sizes | _options_of_layers(stored), stored, tensors)


def _discriminator(stored: StoredModule) -> nn.Module:
    tensors = stored.tensors()
    options = with_stated_base(discriminator_sizes(tensors), stored.argument("channel_base")) | _options_of_layers(
        stored
    )
    groups = stored.layer("b4").layer("mbstd")
    options["group_size"] = None if groups["group_size"] is None else groups.integer("group_size", 1, MAX_WIDTH)
    options["init_res"] = _init_res(stored)
    return _load_checked(Discriminator, options, stored, tensors)


def _augment_pipe(stored: StoredModule) -> nn.Module:
    # A file lacks the transforms that were added after it was written.
    named = [name for name in TRANSFORMS if name in stored]
    return AugmentPipe([name for name in named if stored[name]], float(stored["p"])).eval()


_BUILDERS = {"Generator": _generator, "Discriminator": _discriminator, "AugmentPipe": _augment_pipe}


def _from_safetensors(class_name: str, stored: StoredWeights) -> nn.Module:
    tensors = stored.tensors
    if class_name == "AugmentPipe":
        used = msgspec.json.decode(stored.options_json, type=_ExportedPipe).transforms
        return AugmentPipe([name for name in TRANSFORMS if name in used], float(tensors["p"])).eval()
    stated = msgspec.json.decode(stored.options_json, type=_ExportedOptions)
    settings = {name: getattr(stated, name) for name in ("conv_clamp", "num_fp16_res", "mapping_rate")}
    if class_name == "Generator":
        return load_network(
            Generator, with_stated_base(generator_sizes(tensors), stated.channel_base) | settings, tensors
        )
    settings |= {"group_size": stated.group_size, "init_res": checked_init_res(stated.init_res)}
    return load_network(
        Discriminator, with_stated_base(discriminator_sizes(tensors), stated.channel_base) | settings, tensors
    )


def _options_of_layers(stored: StoredModule) -> dict[str, Any]:
    """Returns the options that only the layers' states give."""
    layers = stored.modules()
    clamps = {
        None if layer["conv_clamp"] is None else layer.positive("conv_clamp")
        for name, layer in layers.items()
        if "conv_clamp" in layer and not name.endswith((".skip", "b4.fromrgb"))
    }
    rates = {layer.positive("bias_gain") for name, layer in layers.items() if name.startswith("mapping.fc")}
    return {
        "conv_clamp": _only(clamps, "values of conv_clamp"),
        "num_fp16_res": sum(bool(layer["use_fp16"]) for layer in layers.values() if "use_fp16" in layer),
        "mapping_rate": _only(rates or {0.01}, "learning-rate multipliers"),
    }


def _init_res(discriminator: StoredModule) -> list[int]:
    """Returns the size of the last block, as we and eps696's fork store it, or as StyleGAN-Human does."""
    for module in (discriminator, discriminator["b4"]):
        if "init_res" in module:
            return checked_init_res(module.numbers("init_res"))
        if "square" in module and not module["square"]:
            return [4, 2]
    return [4, 4]


def _only(values: set[Any], what: str) -> Any:
    if len(values) != 1:
        raise InputError(f"its layers have {len(values)} {what}, and exactly one is supported")
    return values.pop()


def _load_checked(
    kind: type[Generator | Discriminator], options: dict[str, Any], stored: StoredModule, tensors: dict[str, Tensor]
) -> nn.Module:
    """Loads the network, and refuses it if the stored layers would compute anything else than ours do."""
    if (side := stored.integer("img_resolution", 4, MAX_RESOLUTION)) != options["img_resolution"]:
        raise InputError(f"its img_resolution is {side}, and its blocks end at {options['img_resolution']}")
    if "mapping_layers" in options:
        stored["mapping"].integer("num_layers", options["mapping_layers"], options["mapping_layers"])
    other_activations = [
        name
        for name, layer in stored.modules().items()
        if "activation" in layer and layer["activation"] != ("linear" if name.endswith(_LINEAR_LAYERS) else "lrelu")
    ]
    refuse_if_layers_differ(kind, other_activations)
    network = load_network(kind, options, tensors)
    layers = stored.modules()
    refuse_if_layers_differ(
        kind, [name for name, ours in network.named_modules() if name in layers and _is_edited(layers[name], ours)]
    )
    return network


def _is_edited(stored: StoredModule, ours: nn.Module) -> bool:
    """Says whether a layer has a setting that the rebuilt one would silently lose."""
    settings = [(stored[name], vars(ours)[name]) for name in _FIXED_ATTRIBUTES if name in stored and name in vars(ours)]
    return not all(isinstance(theirs, int | float) and abs(theirs / own - 1) < 1e-5 for theirs, own in settings)
