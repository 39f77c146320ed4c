from unittest import mock

import pytest
import torch

from tests.support.commands import inputs_for, placement_for
from training.config.run_config import ComputeSettings
from training.networks.numerics import Numerics, usual_numerics
from training.planning import trial_steps

NCHW, NHWC, CPU, GIB = torch.contiguous_format, torch.channels_last, torch.device("cpu"), 2**30


@pytest.mark.parametrize(
    ("flags", "capability", "expected"),
    [
        ({}, (6, 0), (torch.float16, NCHW, NCHW)),
        ({}, (7, 0), (torch.float16, NHWC, NCHW, 32)),
        ({"precision": "fp16"}, (7, 0), (torch.float16, NHWC, NCHW)),
        ({"allow_tf32": True}, (7, 5), (torch.float16, NHWC, NCHW, 32)),
        ({"allow_tf32": True, "precision": "bf16"}, (8, 6), (torch.bfloat16, NHWC, NHWC)),
        ({"nhwc": True}, (6, 1), (torch.float16, NHWC, NCHW)),
        ({"nhwc": False, "allow_tf32": True}, (8, 6), (torch.float16, NCHW, NCHW, 32)),
        ({}, None, (None, NHWC, NHWC)),
        ({"nhwc": False}, None, (None, NCHW, NCHW)),
    ],
)
def test_precision_and_layout_suit_the_card_unless_flags_say_otherwise(flags, capability, expected):
    assert usual_numerics(ComputeSettings(**flags), capability) == Numerics(*expected)


@pytest.mark.parametrize(
    ("flags", "capability", "gib", "slowdown", "half"),
    [
        ("", (6, 1), 23, 2.0, None),
        ("", (6, 1), 23, 1.1, torch.float16),
        ("", (6, 1), 6, 2.0, torch.float16),  # fp32 would not fit
        ("", (8, 6), 23, 2.0, torch.float16),
        ("--precision fp16", (6, 1), 23, 2.0, torch.float16),
    ],
)
def test_pascal_takes_fp32_only_where_it_is_faster_and_fits(monkeypatch, flags, capability, gib, slowdown, half):
    monkeypatch.setattr(trial_steps, "_time_convolutions", lambda *given: slowdown if given[-1].half else 1.0)
    command = f"--resolution 1024 --batch 4 --rig p40 {flags}"
    assert trial_steps.prefers_fp32(inputs_for(command), placement_for(command), CPU, capability, gib * GIB) == (
        half is None
    )


def test_the_trial_times_the_16_bit_blocks_in_the_dtype_asked_for(monkeypatch):
    spy = mock.Mock(wraps=trial_steps.conv2d)
    monkeypatch.setattr(trial_steps, "conv2d", spy)
    assert trial_steps._time_convolutions(inputs_for("--cmax 4"), 2, CPU, Numerics(torch.float16)) > 0
    seen = {(tuple(call.args[0].shape), call.args[0].dtype) for call in spy.call_args_list}
    assert seen == {((2, 4, side, side), torch.float16) for side in (8, 16, 32)}


def test_tensor_cores_take_16_bits_from_32_px_unless_the_network_forbids_them():
    numerics = usual_numerics(ComputeSettings(), (7, 0))

    def halves(allowed):
        formats = numerics.block_formats({side: side in allowed for side in (8, 16, 32, 64, 128)}, torch.float32)
        return [format.dtype == torch.float16 for format in formats]

    assert (halves({128}), halves({16, 32, 64, 128}), halves(())) == ([0, 0, 1, 1, 1], [0, 1, 1, 1, 1], [0] * 5)
