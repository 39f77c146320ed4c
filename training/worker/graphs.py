"""Has a rank's trainer replay CUDA graphs, where it can."""

import gc

import numpy as np
import torch

from dnnlib.errors import first_line, ran_out_of_memory
from torch_utils.ops.warp import has_kernels
from training.config.sizes import ImageShape
from training.engine.losses import Reals
from training.engine.trainer import Trainer

# Nothing else can use a graph's memory, so graphs may take only this part. Sample grids and metrics need the rest.
_MAX_SHARE_OF_BUDGET = 0.5
_TOO_LARGE = "they do not fit in half of the card's memory"


def try_graphs(trainer: Trainer, share: int, batch: int, shape: ImageShape, budget: int) -> str:
    """Records the trainer's passes. Returns why that failed, or "" if it did not. `budget` is in bytes."""
    like = trainer.state.pl_mean
    if not like.is_cuda:
        return "they need a card"
    # In plain PyTorch the warp's shapes depend on each step's augmentations, and a graph's shapes are fixed.
    if not has_kernels(like.new_empty(1, shape.channels)):
        return "they need the kernels"
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (share, *shape), np.uint8)).to(like.device)
    try:
        trainer.capture_graphs(Reals(pixels, np.zeros(batch, np.int64)))
        problem = _TOO_LARGE if torch.cuda.memory_reserved() > _MAX_SHARE_OF_BUDGET * budget else ""
    except RuntimeError as error:
        problem = _TOO_LARGE if ran_out_of_memory(error) else first_line(error).rstrip(".")
    if problem:
        trainer.drop_graphs()
        gc.collect()
        torch.cuda.empty_cache()
    return problem
