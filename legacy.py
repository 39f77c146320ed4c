"""Reads snapshots: those of this project, and those of NVIDIA's PyTorch releases."""

from typing import Any, BinaryIO

from torch_utils.snapshot_reader import read_snapshot

__all__ = ["load_network_pkl"]


def load_network_pkl(f: BinaryIO) -> dict[str, Any]:
    """Return `G`, `D`, `G_ema`, `augment_pipe` and `training_set_kwargs`, with the networks on the CPU.

    Nothing in the file is executed. One that is no StyleGAN2 snapshot raises a ValueError that says why.
    """
    return read_snapshot(f, str(getattr(f, "name", "the snapshot")))
