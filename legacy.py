"""Reads snapshots, ours and those of NVIDIA's PyTorch releases, and converts them. See `python legacy.py --help`."""

from typing import Any, BinaryIO

__all__ = ["load_network_pkl"]


def load_network_pkl(f: BinaryIO, force_fp16: bool = False) -> dict[str, Any]:
    """Return `G`, `D`, `G_ema`, `augment_pipe` and `training_set_kwargs`, with the networks on the CPU.

    Nothing in the file is executed. One that is no StyleGAN2 snapshot raises a ValueError that says why.
    Whatever cannot be used beside the generator is left out, with a logged warning.
    In a `.pkl` that `--only` wrote, `G` and `G_ema` are one network, and the other three are None.
    `force_fp16` makes the four largest blocks of each network run in 16 bits on a card.
    """
    # This brings torch with it, which `--help` should not wait for.
    from training.snapshots.reader import load_snapshot

    return load_snapshot(f, str(getattr(f, "name", "the snapshot")), force_fp16)


if __name__ == "__main__":
    from training.commands.convert import main

    main()
