"""How much a rank puts through the networks at once. This decides memory and speed, and never the result."""

from dataclasses import dataclass

from training.networks.sizes import block_widths
from training.recipe import Recipe

# Up to so many activations in a turn, counting one layer of each block, doubling a pass costs about 0.5 GiB at most.
_SMALL = 1 << 26


@dataclass(frozen=True)
class Pacing:
    micro_batch: int
    regulariser_micro_batch: int
    joint: bool = False  # reals and fakes share the discriminator's passes; all ranks must agree


def choose_pacing(recipe: Recipe, resolution: int, micro_batch: int) -> Pacing:
    widths = block_widths(resolution, recipe.channel_base, recipe.channel_max)
    if micro_batch * sum(side * side * width for side, width in widths.items()) > _SMALL:
        return Pacing(micro_batch, max(1, micro_batch // 2))  # a second derivative takes about twice the memory
    # Among several ranks the reals go first, while the generator's gradient is on its way. And a rank that takes turns
    # has been asked to spare memory.
    return Pacing(micro_batch, micro_batch, joint=micro_batch == recipe.batch)


def drawing_turn(resolution: int, micro_batch: int) -> int:
    """For the sample sheet. Of small images it has hundreds, which without a graph take little memory."""
    return micro_batch * (4 if resolution <= 64 else 1)
