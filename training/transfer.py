"""The networks that a run starts with: fresh, or with a snapshot's weights."""

from pathlib import Path

from torch import nn

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from torch_utils.snapshot_reader import read_snapshot
from training.data.dataset import Dataset
from training.recipe import Recipe
from training.state import Networks, new_networks

_FLAGS = {"img_resolution": "--resolution", "channel_base": "--cbase", "channel_max": "--cmax"}
_FIXED = {"img_channels": "image channels", "c_dim": "label width", "z_dim": "latent width"}


def starting_networks(recipe: Recipe, dataset: Dataset, snapshot: Path | None) -> tuple[Networks, list[str]]:
    """Tensors are copied by name. Also returns a note on each kind of tensor that had no counterpart."""
    networks = new_networks(recipe, dataset.resolution, dataset.channels, dataset.labels.width)
    if snapshot is None:
        return networks, []
    try:
        with snapshot.open("rb") as file:
            stored = read_snapshot(file, str(snapshot))
    except OSError as error:
        raise InputError(f"--resume {snapshot}: {error.strerror}.") from None

    fresh, unused = [], []
    for name, network in vars(networks).items():
        if not isinstance(stored.get(name), nn.Module):
            raise InputError(f"--resume {snapshot}: the snapshot has no {name}.")
        ours, theirs = network.state_dict(), stored[name].state_dict()
        if misfits := [key for key in ours if key in theirs and ours[key].shape != theirs[key].shape]:
            shapes = f"{list(theirs[misfits[0]].shape)} there and {list(ours[misfits[0]].shape)} here"
            raise InputError(f"--resume {snapshot}: {name}.{misfits[0]} is {shapes}. {_advice(stored[name], network)}")
        outcome = network.load_state_dict(theirs, strict=False)
        fresh += [f"{name}.{key}" for key in outcome.missing_keys]
        unused += [f"{name}.{key}" for key in outcome.unexpected_keys]
    kinds = ((fresh, "that the snapshot lacks will start afresh"), (unused, "of the snapshot will not be used"))
    return networks, [
        f"Warning: {counted(len(keys), 'tensor')} {fate}: {first_few(keys)}." for keys, fate in kinds if keys
    ]


def _advice(stored: nn.Module, ours: nn.Module) -> str:
    theirs, here = vars(stored)["init_kwargs"], vars(ours)["init_kwargs"]
    flags = " ".join(f"{flag} {theirs[key]}" for key, flag in _FLAGS.items())
    fixed = [
        f"{words} {theirs[key]} (here {here[key]})" for key, words in _FIXED.items() if theirs.get(key) != here.get(key)
    ]
    return f"The snapshot has {', '.join([*fixed, f'the sizes of {flags}'])}."
