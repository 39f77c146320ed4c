"""Stand-ins for NVIDIA's libraries, and a CUDA backend that runs the real kernel source through them on the host."""

import functools
import hashlib
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from filelock import FileLock

from dnnlib.files import cache_folder
from tests.support import ROOT
from torch_utils.ops.cuda_backend import CudaBackend
from torch_utils.ops.cuda_driver import CudaDevice

HERE = Path(__file__).parent
STREAM = 0x7F00_1234_5678  # wider than an int, as real handles are
SANITIZE = ("-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all")


@dataclass
class FakeCard:
    name: str = "Tesla P100"
    memory_mib: int = 16384
    capability: tuple = (6, 0)
    fastest_first: int = 0  # CUDA lists lower numbers first
    used_mib: int = 0
    load: int = 0
    state: str = "ok"


def fake_uuid(index):
    return f"GPU-{index + 10:02x}3f2a00-1111-2222-3333-44445555{index:04x}"


def build(name, source, *flags):
    path = cache_folder("standins") / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            includes = [f"-I{HERE}", f"-I{ROOT / 'torch_utils/ops/csrc'}"]
            command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", *includes, *flags]
            subprocess.run([*command, "-xc++", "-", "-o", path, "-ldl"], input=source.encode(), check=True)
    return path


@functools.cache
def driver_library():
    build("libnvidia-ml.so.1", (HERE / "nvml.cpp").read_text())
    return build("libcuda.so.1", (HERE / "cuda.cpp").read_text())


def machine(cards, **settings):
    """The environment variables under which a new process finds those cards, in that PCI order."""
    lines = (
        f"{c.name}|{fake_uuid(index)} {c.state} {c.memory_mib} {c.used_mib} {c.load} "
        f"{c.capability[0]} {c.capability[1]} {c.fastest_first}"
        for index, c in enumerate(cards)
    )
    libraries = os.pathsep.join(filter(None, [str(driver_library().parent), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": libraries, "STANDIN_CARDS": "\n".join(lines), **settings}


def fake_torch(cuda="12.6", architectures="sm_60 sm_86"):
    """The environment variables under which torch claims to be such a build. See fake_card."""
    return {"PYTHONPATH": str(HERE / "fake_card"), "FAKE_TORCH_CUDA": cuda, "FAKE_TORCH_ARCHITECTURES": architectures}


def compile_for_host(source, architecture, flags=()):
    entries = re.findall(r"__launch_bounds__\(THREADS[^)]*\) (\w+)\(", source)
    text = "\n".join(['#include "host_cuda.h"', source, *(f"EXPORT({entry})" for entry in entries)])
    return bytes(build(f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:16]}.so", text, *flags))


def emulated_device(ordinal=0):
    cards = [FakeCard(), FakeCard("Tesla P40", 24576, (6, 1), 1)]
    with mock.patch.dict(os.environ, machine(cards)):
        return CudaDevice(ordinal, str(driver_library()))


@functools.cache
def emulated_backend(flags=()):
    return CudaBackend(emulated_device(), lambda: STREAM, functools.partial(compile_for_host, flags=flags))
