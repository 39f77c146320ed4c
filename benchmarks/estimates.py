"""Checks the planner's estimates: against the launches of the real step, and against NVIDIA's published times."""

import click

from benchmarks import roofline
from benchmarks.counts import step_on
from dnnlib.terminal import text_table
from gpu_planner.cards.catalogue import model_typed, rates_of
from training.config.derivation import make_recipe
from training.config.run_config import ComputeSettings, RunConfig
from training.config.sizes import ImageShape
from training.planning.time_model import card_cost

SAMPLES = {128: 32, 256: 16, 512: 8, 1024: 4}  # the batch of --cfg auto on one card
# s/kimg on one card. The V100's are from the README of NVlabs/stylegan2-ada-pytorch, the A100's from configs.md in
# NVlabs/stylegan3, and the P100's is one user's report.
PUBLISHED: dict[str, dict[int, float]] = {
    "v100-sxm": {128: 13, 256: 22, 512: 73, 1024: 155},
    "a100": {128: 6.8, 256: 12.5, 512: 41.1, 1024: 90.4},
    "p100": {1024: 455},
}
# The nearest to NVIDIA's trainer: 16 bits in four blocks, no TF32, no Winograd, and none of the fused kernels.
_AS_NVIDIAS = ComputeSettings(precision="fp16", kernels="off")


def estimated(card: str, resolution: int, compute: ComputeSettings, **settings: object) -> float:
    """Returns the s/kimg of the card's own work, without the host's."""
    model = model_typed(card)
    assert model is not None
    shape = ImageShape.square(3, resolution)
    batch = SAMPLES[resolution]
    recipe = make_recipe(RunConfig(batch=batch, **settings), shape)  # type: ignore[arg-type]
    cost = card_cost(recipe, shape, compute, rates_of(model.hardware, model.capability))
    return 1000 * (cost.sample + cost.micro_batch / batch)


def of_published(card: str, resolution: int) -> float:
    return estimated(card, resolution, _AS_NVIDIAS) / PUBLISHED[card][resolution]


def of_counted(card: str, resolution: int) -> float:
    step = step_on(roofline.CARDS[card], has_spare_memory=True, resolution=resolution, samples=SAMPLES[resolution])
    counted = step.total(roofline.CARDS[card].milliseconds) / SAMPLES[resolution]
    return estimated(card, resolution, ComputeSettings(allow_tf32=True), aug="fixed", p=1.0) / counted


@click.command(help=__doc__)
def estimates() -> None:
    rows = [
        {
            "Card": card,
            **{f"{side} px": f"{of_published(card, side):.2f}" if side in known else None for side in SAMPLES},
        }
        for card, known in PUBLISHED.items()
    ]
    click.echo(text_table("The estimate for NVIDIA's trainer, over its published time", rows, words={"Card"}))
    rows = [
        {"Card": card, **{f"{side} px": f"{of_counted(card, side):.2f}" for side in SAMPLES}} for card in roofline.CARDS
    ]
    click.echo(text_table("\nThe estimate for this one, over the sum of its counted launches", rows, words={"Card"}))
