"""Estimates a launch's time on a card: the longest of what its arithmetic, its bytes and its instructions take.

The convolutions' rates are fitted to NVIDIA's published times on the V100 and the A100, and to one user's on a P100.
The P40's and the RTX 3090's are guesses. `baseline_ms` is NVIDIA's trainer in the same model, with its defaults.
"""

from typing import NamedTuple

import torch

from torch_utils.counting import Work
from torch_utils.ops.upfirdn2d import UpFirDnCall
from torch_utils.ops.warp import WarpCall

# A kernel that only moves bytes reaches this fraction of the peak bandwidth.
_BANDWIDTH_EFFICIENCY = 0.85
_MIN_LAUNCH_MS = 0.004

# These are the instructions for each output value, or for the warp each pixel. `benchmarks.sass` counts them, and a
# test keeps this table in step with it.
INSTRUCTIONS = {
    "blur": 35,
    "blur and activation": 53,
    "downsampling": 38,
    "upsampling": 25,
    "low-pass down": 185,
    "low-pass up": 39,
    "warp": 6200,
    "warp's adjoint": 4200,
}
# These are for the short filter on sm_86, by its factors up and down.
_CHANNELS_LAST_INSTRUCTIONS = {(1, 1): 69, (2, 1): 21, (1, 2): 61}


class CardModel(NamedTuple):
    capability: tuple[int, int]
    # This is the peak in float32.
    peak_tflops: float
    gb_per_sec: int
    # The library's convolutions reach these rates without tensor cores, and with them in 16 bits and in TF32.
    plain_tflops: float
    half_tflops: float
    tf32_tflops: float
    # They reach this fraction of the peak bandwidth.
    convolution_bandwidth: float
    # NVIDIA's trainer takes this long for a mean step at 1024 px with 4 samples.
    baseline_ms: int

    def on_tensor_cores(self, work: Work) -> bool:
        return self._tflops(work) != self.plain_tflops

    def milliseconds(self, work: Work) -> float:
        share = self.convolution_bandwidth if work.name.startswith("convolution") else _BANDWIDTH_EFFICIENCY
        return max(
            _MIN_LAUNCH_MS,
            work.flops / (1e9 * self._tflops(work)),
            work.traffic_bytes / (1e6 * share * self.gb_per_sec),
            _instructions(work) / (1e9 * self.peak_tflops / 2),
        )

    def _tflops(self, work: Work) -> float:
        return (self.half_tflops if work.dtype == torch.float16 else self.tf32_tflops) or self.plain_tflops


CARDS = {
    "P100": CardModel((6, 0), 9.3, 732, 6.63, 0, 0, 0.060, 1820),
    "P40": CardModel((6, 1), 11.8, 347, 7.13, 0, 0, 0.137, 1819),
    "V100": CardModel((7, 0), 14, 900, 10.9, 53.2, 0, 0.291, 612),
    "RTX 3090": CardModel((8, 6), 35.6, 936, 15.7, 46.5, 24, 0.251, 559),
    "A100": CardModel((8, 0), 19.5, 1555, 17.9, 136, 72, 0.434, 361),
}


def is_convolution(work: Work) -> bool:
    """Says whether a launch belongs to a convolution. A few small products of other layers count too."""
    return work.name in ("convolution", "convolution_backward", "winograd", "mm", "bmm", "baddbmm_")


def _instructions(work: Work) -> int:
    call = work.call
    if isinstance(call, WarpCall):
        return call.samples * call.height * call.width * INSTRUCTIONS["warp's adjoint" if call.adjoint else "warp"]
    if not isinstance(call, UpFirDnCall):
        return 0
    outputs = call.outer * call.inner * call.out_height * call.out_width
    if call.inner > 1:
        return outputs * _CHANNELS_LAST_INSTRUCTIONS[call.up, call.down]
    if call.tap_count > 4:
        return outputs * INSTRUCTIONS["low-pass up" if call.up > 1 else "low-pass down"]
    blur = "blur and activation" if call.factors.rows else "blur"
    return outputs * INSTRUCTIONS["upsampling" if call.up > 1 else "downsampling" if call.down > 1 else blur]
