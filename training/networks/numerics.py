"""How a card computes a network. This changes the result by rounding only, so it is no part of the network."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    dtype: torch.dtype
    layout: torch.memory_format

    def convert(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=self.layout).contiguous(memory_format=self.layout)


@dataclass(frozen=True)
class Numerics:
    half: torch.dtype | None = None  # for the blocks that may use 16 bits; None keeps the weights' dtype there too
    half_layout: torch.memory_format = torch.contiguous_format
    full_layout: torch.memory_format = torch.contiguous_format

    @classmethod
    def for_inference(cls, device: torch.device, force_fp32: bool) -> "Numerics":
        return cls(torch.float16 if device.type == "cuda" and not force_fp32 else None)

    def block_format(self, use_fp16: bool, full: torch.dtype) -> Format:
        return Format(self.half, self.half_layout) if use_fp16 and self.half else Format(full, self.full_layout)
