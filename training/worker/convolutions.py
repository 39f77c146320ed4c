"""Lets a rank use Winograd's convolutions, where its device may gain by them."""

import logging
from collections.abc import Sequence

import torch

from dnnlib.errors import first_line, ran_out_of_memory
from dnnlib.files import Memo
from dnnlib.version import source_digest
from torch_utils.kernels.calls import KernelError
from torch_utils.kernels.dispatch import kernels_for
from torch_utils.ops import selfcheck
from torch_utils.ops.conv_choice import Chooser, TimedChoice, choosers, suits_a_card, suits_the_cpu
from torch_utils.ops.enabling import naming_faults
from training.config.run_config import ComputeSettings
from training.networks.numerics import uses_tensor_cores

_log = logging.getLogger(__name__)


def enable_winograd(name: str, device: torch.device, dtypes: Sequence[torch.dtype], compute: ComputeSettings) -> None:
    """Checks Winograd's convolutions for those dtypes that have no tensor cores, and lets each shape choose.

    The kernels must be enabled. Float64 is for checking results, and so keeps the library's convolutions.
    """
    choose: Chooser = suits_the_cpu
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        dtypes = [dtype for dtype in dtypes if not uses_tensor_cores(compute, capability, dtype)]
        choose = suits_a_card if compute.deterministic or compute.nobench else TimedChoice(device, _memo(device))
    dtypes = [dtype for dtype in dtypes if dtype != torch.float64]
    try:
        with naming_faults(device):
            for dtype in dtypes:
                selfcheck.check_winograd(kernels_for(device, dtype), device, dtype)
    except KernelError as error:
        if ran_out_of_memory(error):
            raise
        _log.warning(f"{name} does without Winograd's convolutions: {first_line(error)}")
        return
    if dtypes:
        choosers[device] = lambda problem, *ways: problem.dtype in dtypes and choose(problem, *ways)


def _memo(device: torch.device) -> Memo:
    card = torch.cuda.get_device_properties(device)
    versions = torch.__version__, torch.backends.cudnn.version(), source_digest()
    return Memo("convolutions", (str(card.uuid), versions))
