"""What a rank's step would take on a card, counted on meta tensors through the real step."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from torch_utils.collectives import Team
from torch_utils.counting import META, Counter, Counts
from training.data.labels import LabelTable
from training.losses import Reals
from training.networks.numerics import Numerics
from training.pacing import choose_pacing
from training.recipe import Recipe
from training.state import State, new_networks
from training.step import Trainer


@contextmanager
def counted_trainer(
    recipe: Recipe, image: tuple[int, int], labels: LabelTable, micro_batch: int, numerics: Numerics
) -> Iterator[tuple[Counter, Trainer, Reals]]:
    """One rank with the whole batch, on images of (channels, side). Weights, EMA and Adam count towards every peak."""
    channels, side = image
    with Counter().counting() as counter:
        with META:
            networks = new_networks(recipe, side, channels, labels.width)
        state, pacing = State(networks, recipe, META, torch.float32), choose_pacing(recipe, side, micro_batch)
        trainer = Trainer(state, recipe, labels, [recipe.batch], pacing, Team(), numerics)
        pixels = torch.empty(recipe.batch, channels, side, side, dtype=torch.uint8, device=META)
        counter.take()
        yield counter, trainer, Reals(pixels, np.zeros(recipe.batch, np.int64))


def count_first_step(
    recipe: Recipe, image: tuple[int, int], labels: LabelTable, micro_batch: int, numerics: Numerics
) -> Counts:
    """That step runs every phase."""
    with counted_trainer(recipe, image, labels, micro_batch, numerics) as (counter, trainer, reals):
        trainer.step(reals)
        trainer.settle()
        return counter.take()
