"""Builds the networks that a run starts with: new ones, or ones with those of a snapshot's weights that fit.

Where the run has other labels, another shape of image or an alpha channel, tensors are reshaped so that they fit too.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnlib.errors import InputError
from dnnlib.text import first_few
from training.config.recipe import Recipe
from training.config.sizes import ImageShape, block_widths
from training.data.dataset import Dataset
from training.engine.state import Networks, new_networks
from training.networks.generator import Generator
from training.snapshots.reader import read_snapshot

_FIRST_DENSE = "mapping.fc0.weight"
_MAX_LAYERS_IN_WARNING = 12


def stored_architecture(snapshot: Path, shape: ImageShape, usual_base: int) -> dict[str, Any]:
    """Returns the snapshot's architecture for images of that shape, as fields of a recipe."""
    stored = _stored(snapshot)
    G = stored["G"].init_kwargs
    # For a far larger image, the snapshot's channel base would leave the last blocks without any channels. The usual
    # base is then taken, provided that it gives the snapshot's own blocks the same widths.
    needs_usual = G["channel_base"] < shape.resolution and _widths(G | {"channel_base": usual_base}) == _widths(G)
    height, width = G.get("init_res", (4, 4))
    scale = shape.height // height
    has_its_shape = scale.bit_count() == 1 and (height * scale, width * scale) == shape[1:]
    fields = {
        **{name: G.get(name) for name in ("channel_max", "mapping_layers", "mapping_rate", "mapping_width", "w_dim")},
        "channel_base": usual_base if needs_usual else G["channel_base"],
        "latent_dim": G["z_dim"],
        "embed_width": G.get("embed_width"),
        "g_architecture": G.get("architecture", "skip"),
        "init_res": (height, width) if has_its_shape and 4 * scale != shape.resolution and scale > 1 else None,
    }
    if stored.get("D") is None:
        return fields
    D = stored["D"].init_kwargs
    has_own_rate = D["c_dim"] and D["mapping_layers"] and D["mapping_rate"] != G["mapping_rate"]
    return fields | {
        "d_architecture": D["architecture"],
        "d_mapping_layers": D["mapping_layers"],
        "d_mapping_rate": D["mapping_rate"] if has_own_rate else None,
        "cmap_dim": D.get("cmap_dim"),
    }


def stored_dataset(snapshot: Path) -> dict[str, Any]:
    """Returns what the snapshot says of the images that it was trained on."""
    stored = _stored(snapshot).get("training_set_kwargs")
    return stored if isinstance(stored, dict) else {}


def stored_augment_p(snapshot: Path) -> float:
    """Returns ADA's p for a branch. A branch needs its parent's whole snapshot, so one with a note is refused."""
    stored = _stored(snapshot)
    if stored["notes"]:
        raise InputError(f"{stored['notes'][0]} To start from the other weights, drop --branch.")
    return 0.0 if stored["augment_pipe"] is None else float(stored["augment_pipe"].p)


def starting_networks(recipe: Recipe, dataset: Dataset, snapshot: Path | None) -> tuple[Networks, list[str]]:
    """Returns the first networks, and notes that name every layer that was not copied from `snapshot`.

    Layers are copied by name, whole or not at all.
    """
    networks = new_networks(recipe, dataset.shape, dataset.labels.width)
    if snapshot is None:
        return networks, []
    stored = _stored(snapshot)
    _stored.cache_clear()
    advice = _advice(stored["G"], networks.G)
    notes = [f"Warning: {note}" for note in stored["notes"]]
    if advice:
        notes.append(f"The layers that fit are copied, and the others will be trained from nothing. {advice}")
    fresh = []
    unused = []
    for name, network in vars(networks).items():
        if stored.get(name) is None:
            notes.append("Warning: the snapshot has no discriminator, so that starts afresh.")
            if layers := recipe.frozen_layers:
                notes.append(f"Warning: --freezed {layers} therefore freezes layers that have random weights. Drop it.")
            continue
        ours = network.state_dict()
        theirs = _adapted(stored[name], network)
        copied = _fitting(ours, theirs)
        if name == "G" and not any(key.endswith("conv1.weight") for key in copied):
            raise InputError(f"--resume {snapshot}: none of its convolutions fits this run's networks. {advice}")
        network.load_state_dict(copied, strict=False)
        # G_ema has the same layers as G, so listing them would only repeat the warning.
        if name != "G_ema":
            fresh += _layer_names(name, ours.keys() - copied.keys(), ours)
            unused += _layer_names(name, theirs.keys() - ours.keys(), theirs)
    kinds = (fresh, "will start afresh"), (unused, "of the snapshot will not be used")
    return networks, notes + [
        f"Warning: {first_few(parts, _MAX_LAYERS_IN_WARNING)} {fate}." for parts, fate in kinds if parts
    ]


# While it prepares a run, the launcher asks several questions about one snapshot.
@functools.lru_cache(maxsize=1)
def _stored(snapshot: Path) -> dict[str, Any]:
    """Returns the snapshot's contents, with the reader's `notes`. A lone generator stands for both G and G_ema."""
    notes: list[str] = []
    try:
        with snapshot.open("rb") as file:
            stored = read_snapshot(file, str(snapshot), notes.append)
    except OSError as error:
        raise InputError(f"--resume {snapshot}: {error.strerror}.") from None
    if stored.get("G_ema") is None:
        raise InputError(f"--resume {snapshot}: the snapshot has no generator.")
    return stored | {"G": stored.get("G") or stored["G_ema"], "notes": notes}


def _adapted(stored: Any, new: Any) -> dict[str, Tensor]:
    """Returns the tensors of the generator or discriminator `stored`, changed where that lets them fit `new`."""
    theirs, ours = stored.state_dict(), new.state_dict()
    for name in [name for name in theirs if name in ours and theirs[name].shape != ours[name].shape]:
        if name == _FIRST_DENSE and getattr(new, "z_dim", 0) and stored.z_dim == new.z_dim:
            theirs[name] = _with_label_inputs(theirs[name], ours[name], new.z_dim)
        elif name.endswith("noise_const"):
            theirs[name] = ours[name]
        elif name.endswith("b4.const"):
            theirs[name] = _stretched(theirs[name][None], new.init_res)[0]
        elif name == "b4.fc.weight":
            # The layer now sums `growth` times as many inputs. Its own gain divides by only the square root of that,
            # so the weights are divided by the other root.
            growth = math.prod(new.init_res) / math.prod(stored.init_res)
            planes = theirs[name].unflatten(1, (-1, *stored.init_res))
            theirs[name] = _stretched(planes, new.init_res).flatten(1) / math.sqrt(growth)
        elif (stored.img_channels, new.img_channels) == (3, 4) and ("torgb" in name or "fromrgb.weight" in name):
            theirs[name] = _with_alpha(name, theirs[name], new.img_resolution)
    return theirs


def _with_label_inputs(theirs: Tensor, ours: Tensor, z_dim: int) -> Tensor:
    """Adds or removes the first dense layer's label inputs. New ones start with no effect, and z keeps its effect."""
    if len(theirs) != len(ours):
        return theirs
    weight = ours.new_zeros(ours.shape)
    weight[:, :z_dim] = theirs[:, :z_dim] * math.sqrt(ours.shape[1] / theirs.shape[1])
    return weight


def _stretched(planes: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(planes, size, mode="bilinear")


def _with_alpha(name: str, tensor: Tensor, resolution: int) -> Tensor:
    """Adds an alpha channel, such that the generator at first draws opaque images and the discriminator ignores it."""
    if "fromrgb" in name:
        return F.pad(tensor, (0, 0, 0, 0, 0, 1)) * math.sqrt(4 / 3)
    if "affine" in name:
        return tensor
    return torch.cat([tensor, torch.full_like(tensor[:1], name.endswith(f"b{resolution}.torgb.bias"))])


def _fitting(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns their tensors of those layers in which every tensor has our shape."""
    shared = [key for key in ours if key in theirs]
    misfits = {key.rpartition(".")[0] for key in shared if ours[key].shape != theirs[key].shape}
    return {key: theirs[key] for key in shared if key.rpartition(".")[0] not in misfits}


def _layer_names(network: str, keys: Set[str], all_keys: Iterable[str]) -> list[str]:
    """Names the layers that have those tensors, or a whole block where it has no others."""
    blocks: dict[str, list[str]] = {}
    for key in all_keys:
        if not key.endswith(("resample_filter", "noise_const")):
            blocks.setdefault(".".join(key.split(".")[: 1 + key.startswith("synthesis.")]), []).append(key)
    names = []
    for block, members in blocks.items():
        layers = [".".join(key.split(".")[: block.count(".") + 2]) for key in members if key in keys]
        names += [block] if len(layers) == len(members) else layers
    return [f"{network}.{name}" for name in dict.fromkeys(names)]


def _advice(stored: Generator, new: Generator) -> str:
    """Names the flags with which this run's generator would be built as the stored one is, if they differ."""
    theirs, ours = stored.init_kwargs, new.init_kwargs
    flags = []
    if stored.image_shape[1:] != new.image_shape[1:]:
        flags.append(f"--resolution {stored.image_shape.size}")
    ours["img_resolution"] = theirs["img_resolution"]
    if _widths(ours)[4] != theirs["channel_max"]:
        flags.append(f"--cmax {theirs['channel_max']}")
        ours["channel_max"] = theirs["channel_max"]
    if _widths(theirs) != _widths(ours):
        # If every block already has the greatest width, any larger base gives the same widths.
        is_capped = len(set(_widths(theirs).values())) == 1
        flags.append(f"--cbase {theirs['channel_base']}{' or more' if is_capped else ''}")
    settings = {"mapping_layers": "--map-depth", "z_dim": "--z-dim", "w_dim": "--w-dim"}
    flags += [f"{flag} {theirs[name]}" for name, flag in settings.items() if theirs[name] != ours[name]]
    if theirs["c_dim"] != ours["c_dim"]:
        flags.append(f"--cond 1 and labels of width {theirs['c_dim']}" if theirs["c_dim"] else "--cond 0")
    if theirs["img_channels"] != ours["img_channels"]:
        kinds = {1: "--data in grey", 4: "--alpha"}
        flags.append(
            kinds.get(theirs["img_channels"], "--alpha 0" if ours["img_channels"] == 4 else "--data in colour")
        )
    return f"All of the snapshot would fit with {', '.join(flags)}." if flags else ""


def _widths(options: dict[str, Any]) -> dict[int, int]:
    return block_widths(options["img_resolution"], options["channel_base"], options["channel_max"])
