"""Counts the instructions that the filters and the warp take on a P100, in their disassembled code."""

import importlib.util
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from torch_utils.kernels.calls import THREADS, Defines
from torch_utils.kernels.cuda import compile_cubin, cuda_source, torchs_nvrtc
from torch_utils.ops.upfirdn2d import GEOMETRIES, UpFirDnCall
from training.augment.geometry import position_matrices
from training.augment.transforms import draw_parameters
from training.config.augpipe import PIPES
from training.draws import Draws

# Each filter has its kernel's entry point, and its (factor up, factor down, number of taps).
_FILTERS = {
    "blur": ("planar", (1, 1, 4)),
    "blur and activation": ("finishing", (1, 1, 4)),
    "downsampling": ("planar", (1, 2, 4)),
    "upsampling": ("finishing", (2, 1, 4)),
    "low-pass down": ("planar", (1, 2, 12)),
    "low-pass up": ("planar", (2, 1, 12)),
}
# A block of the warp's adjoint covers this many pixels of the doubled image. See DOUBLED in warp.cu.
_DOUBLED_PIXELS = 42**2
_SIDE = 1024
_MAPS = 1000


def find_nvdisasm() -> str | None:
    """Returns an nvdisasm, if this environment can compile for Pascal. Torch's CUDA builds bring one with Triton."""
    triton = importlib.util.find_spec("triton")
    folder = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin"
    program = (folder and shutil.which("nvdisasm", path=folder)) or shutil.which("nvdisasm")
    return program if program and torchs_nvrtc().version < (13, 0) else None


def count_instructions() -> dict[str, float]:
    """Returns the instructions for each output in float16, with every branch taken. The warp's are for each pixel."""
    found = {}
    for name, (entry, geometry) in _FILTERS.items():
        code = _disassemble("upfirdn2d", torch.float16, UpFirDnCall.variants[GEOMETRIES.index(geometry)])
        tile = UpFirDnCall(torch.float16, down=geometry[1], tap_count=geometry[2]).planar_tile
        found[name] = _executed(code[f"upfirdn2d_{entry}"], []) / math.prod(tile)
    code = _disassemble("warp", torch.float32, ())
    return found | {"warp's adjoint": _adjoint(code["warp_adjoint"])}


def _adjoint(code: str) -> float:
    """Returns the mean over the augmentation's maps at p = 1. A loop runs as often as its longest thread needs it to.

    Every block tests nine reflections. It works on as many as the map's area covers, and a tenth more for the edges.
    """
    draws = Draws(0, 0, "count", tuple(range(_MAPS)), torch.device("cpu"), torch.float64)
    linear = position_matrices(draw_parameters(PIPES["bgc"], 1, _SIDE, draws), _MAPS)[:, :2, :2]
    columns, rows = np.ceil(2 * np.abs(np.linalg.inv(linear)).sum(2)).T
    copies = 1.1 * np.abs(np.linalg.det(linear))
    instructions, loops = _parse(code)
    skipping = next(place for place, text in enumerate(instructions) if place > loops[0].start and "BRA" in text)
    tests = 9 * (skipping + 1 - loops[0].start)
    trips = zip(copies, [math.ceil(_DOUBLED_PIXELS / THREADS)] * _MAPS, rows, columns, strict=True)
    return tests + float(np.mean([_executed(code, list(each)) for each in trips]))


def _executed(code: str, trips: list[float]) -> float:
    """Returns the instructions of one thread, given how often each loop runs, in the order in which they start."""
    instructions, loops = _parse(code)
    times = np.ones(len(instructions))
    for loop, count in zip(loops, trips, strict=True):
        times[loop] *= count
    return float(times.sum())


def _parse(code: str) -> tuple[list[str], list[slice]]:
    instructions: list[str] = []
    labels, loops = {}, []
    for label, text in re.findall(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/(.*)", code, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(text)
        target = re.search(r"BRA `\((\S+)\)", text)
        # A branch backwards closes a loop. The branch to itself with which all code ends is not one.
        if target and labels.get(target[1], len(instructions)) < len(instructions) - 1:
            loops.append(slice(labels[target[1]], len(instructions)))
    return instructions, sorted(loops, key=lambda loop: loop.start)


def _disassemble(source: str, dtype: torch.dtype, defines: Defines) -> dict[str, str]:
    """Returns the code of each entry."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compile_cubin(cuda_source(source, dtype, defines), "sm_60")[0])
        file.flush()
        listing = subprocess.check_output([str(find_nvdisasm()), "--print-code", file.name], text=True)
    return dict(re.findall(r"^\.text\.(\w+):\n(.*?)(?=^//---|\Z)", listing, re.MULTILINE | re.DOTALL))
