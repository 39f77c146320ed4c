"""Sizes that follow from a network's options. Needs no torch."""

import math


def block_sides(resolution: int) -> list[int]:
    """4, 8, ... up to the resolution."""
    return [1 << power for power in range(2, resolution.bit_length())]


def block_widths(resolution: int, channel_base: int, channel_max: int) -> dict[int, int]:
    return {side: min(channel_base // side, channel_max) for side in block_sides(resolution)}


def may_use_fp16(side: int, resolution: int, num_fp16_res: int) -> bool:
    """The `num_fp16_res` largest blocks may, but never the 4x4 one."""
    return side > 4 and side << num_fp16_res > resolution


def group_sizes(batch: int, group: int | None) -> list[int]:
    """The minibatch-stddev groups: as few as `group` allows, and differing by at most one, the larger first."""
    count = math.ceil(batch / group) if group else 1
    return [batch // count + (place < batch % count) for place in range(count)]
