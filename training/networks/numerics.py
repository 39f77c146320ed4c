"""How a card computes a network. This changes the result by rounding only, so it is no part of the network."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Numerics:
    half: torch.dtype | None = None  # for the blocks that may use 16 bits; None keeps the weights' dtype there too
    half_layout: torch.memory_format = torch.contiguous_format
    full_layout: torch.memory_format = torch.contiguous_format

    @classmethod
    def for_inference(cls, device: torch.device, force_fp32: bool) -> "Numerics":
        return cls(torch.float16 if device.type == "cuda" and not force_fp32 else None)

    def enter_block(self, x: Tensor, use_fp16: bool, full: torch.dtype) -> Tensor:
        dtype, layout = (self.half, self.half_layout) if use_fp16 and self.half else (full, self.full_layout)
        return x.to(dtype, memory_format=layout).contiguous(memory_format=layout)
