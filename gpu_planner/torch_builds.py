"""Which build of PyTorch suits which cards. run.py uses this, so it must need only the standard library."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from dnnlib.errors import InputError
from dnnlib.spelling import TORCH_INDEX, pip_install
from gpu_planner.cards.card import Capability


@dataclass(frozen=True)
class Build:
    name: str
    # Each entry has the arguments of one `pip install`. They are tried in order.
    sources: tuple[tuple[str, ...], ...]

    @property
    def install_line(self) -> str:
        return pip_install(*self.sources[0])


# A wheelhouse or mirror that pip is set up with comes first. PyPI's own wheel, last, is a CUDA download.
CPU = Build("cpu", (("torch==2.13.0+cpu",), ("torch==2.13.0", "--index-url", f"{TORCH_INDEX}/cpu"), ("torch==2.13.0",)))
# The last builds with code for Pascal and Volta: 2.14.1 on PyTorch's index, 2.7.1 on PyPI.
_CUDA_126 = Build("cu126", (("torch==2.14.1+cu126", "--index-url", f"{TORCH_INDEX}/cu126"), ("torch==2.7.1",)))
_CUDA_128 = Build("cu128", (("torch==2.9.1",),))
_CUDA_130 = Build("cu130", (("torch==2.14.1+cu130", "--index-url", f"{TORCH_INDEX}/cu130"), ("torch==2.14.1",)))

_MAXWELL = (5, 0)
_TURING = (7, 5)
_BLACKWELL = (10, 0)


def suitable_build(capabilities: Collection[Capability], driver_cuda: tuple[int, int] | None) -> Build:
    """Returns the build that has code for all those cards and runs on a driver for CUDA `driver_cuda`."""
    if not capabilities:
        return CPU
    oldest = min(capabilities)
    newest = max(capabilities)
    if oldest < _MAXWELL:
        raise InputError("No supported build of torch has code for capability {}.{}; it takes 5.0.".format(*oldest))
    if oldest < _TURING and newest >= _BLACKWELL:
        raise InputError(
            "No build of torch has code for both capability {}.{} and {}.{}. ".format(*oldest, *newest)
            + "Choose one kind of card with CUDA_VISIBLE_DEVICES."
        )
    if driver_cuda and driver_cuda < (12, 0):
        raise InputError(
            "The NVIDIA driver supports CUDA {}.{}, and torch needs CUDA 12. ".format(*driver_cuda)
            + "Install driver 525.60.13 or newer (for Pascal, 580 at most)."
        )
    if oldest >= _TURING and (driver_cuda is None or driver_cuda >= (13, 0)):
        return _CUDA_130
    return _CUDA_128 if newest >= _BLACKWELL else _CUDA_126


def has_code_for(architectures: Iterable[str], capability: Capability) -> bool:
    """Says whether a build with those `torch.cuda.get_arch_list()` entries runs on such a card."""
    for entry in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", entry):
            built = int(match[2]), int(match[3])
            # A suffix of "a" marks code for exactly one architecture. "compute" is PTX, which the driver compiles for
            # any later card. Other code runs on later cards of the same major version.
            if match[4] == "a":
                fits = built == capability
            elif match[1] == "compute" and not match[4]:
                fits = built <= capability
            else:
                fits = built[0] == capability[0] and built <= capability
            if fits:
                return True
    return False
