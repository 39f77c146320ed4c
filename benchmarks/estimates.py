"""Compares the time model with the counted launches of the real step, and with NVIDIA's published times.

The model's constants were fitted to those times, so the first table shows the quality of the fit and not of a
prediction.
"""

import click

from benchmarks import roofline
from benchmarks.counts import step_on
from dnnlib.terminal import text_table
from gpu_planner.cards.catalogue import model_typed, rates_of
from training.config.derivation import make_recipe
from training.config.run_config import ComputeSettings, RunConfig
from training.config.sizes import ImageShape
from training.planning.time_model import card_cost

# This is the batch that --cfg auto gives one card at each resolution.
_BATCHES = {128: 32, 256: 16, 512: 8, 1024: 4}
# These times are in s/kimg on one card. The V100's are from the README of NVlabs/stylegan2-ada-pytorch, the A100's from
# NVlabs/stylegan3/docs/configs.md, and the P100's is one user's report.
_PUBLISHED: dict[str, dict[int, float]] = {
    "v100-sxm": {128: 13, 256: 22, 512: 73, 1024: 155},
    "a100": {128: 6.8, 256: 12.5, 512: 41.1, 1024: 90.4},
    "p100": {1024: 455},
}
# These settings come nearest to NVIDIA's trainer: 16 bits in four blocks, and no TF32, Winograd or fused kernels.
_LIKE_NVIDIAS_TRAINER = ComputeSettings(precision="fp16", kernels="off")


def _estimate(card: str, resolution: int, compute: ComputeSettings, **settings: object) -> float:
    """Returns the s/kimg of the card's own work, without the host's."""
    model = model_typed(card)
    assert model is not None
    shape = ImageShape.square(3, resolution)
    batch = _BATCHES[resolution]
    recipe = make_recipe(RunConfig(batch=batch, **settings), shape)  # type: ignore[arg-type]
    cost = card_cost(recipe, shape, compute, rates_of(model.hardware, model.capability))
    return 1000 * (cost.sample + cost.micro_batch / batch)


def _ratio_to_published(card: str, resolution: int) -> float:
    return _estimate(card, resolution, _LIKE_NVIDIAS_TRAINER) / _PUBLISHED[card][resolution]


def _ratio_to_counted(card: str, resolution: int) -> float:
    step = step_on(roofline.CARDS[card], has_spare_memory=True, resolution=resolution, samples=_BATCHES[resolution])
    counted = step.total(roofline.CARDS[card].milliseconds) / _BATCHES[resolution]
    return _estimate(card, resolution, ComputeSettings(allow_tf32=True), aug="fixed", p=1.0) / counted


@click.command(help=__doc__)
def estimates() -> None:
    rows = [
        {
            "Card": card,
            **{f"{side} px": f"{_ratio_to_published(card, side):.2f}" if side in known else None for side in _BATCHES},
        }
        for card, known in _PUBLISHED.items()
    ]
    click.echo(text_table("The estimate for NVIDIA's trainer, over its published time", rows, words={"Card"}))
    rows = [
        {"Card": card, **{f"{side} px": f"{_ratio_to_counted(card, side):.2f}" for side in _BATCHES}}
        for card in roofline.CARDS
    ]
    click.echo(text_table("\nThe estimate for this one, over the sum of its counted launches", rows, words={"Card"}))
