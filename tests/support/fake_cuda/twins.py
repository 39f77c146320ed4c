"""A kernel's twin is its CUDA source, built for the host. The fake driver runs it in the cubin's place."""

import functools
import os
import re
from unittest import mock

from dnnlib.files import cache_folder, cache_key
from tests.support import ROOT
from tests.support.fake_cuda.libraries import build, driver_library, sources_key
from tests.support.fake_cuda.machine import FakeCard, machine
from torch_utils.kernels.cuda import CudaBackend, CudaDevice
from torch_utils.kernels.sources import source_files

STREAM = 0x7F00_1234_5678  # wider than an int, as real handles are
SANITIZE = ("-fsanitize=address,alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover=all")


def compile_for_host(source, architecture=None, flags=()):
    """Returns the twin's path."""
    entries = re.findall(r"__launch_bounds__\(THREADS[^)]*\) (\w+)\(", source)
    text = "\n".join(['#include "host_cuda.h"', source, *(f"EXPORT({entry})" for entry in entries)])
    path = cache_folder("fake-gpus") / f"{cache_key((text, flags, source_files(), sources_key()))}.so"
    return bytes(build(path, text, f"-I{ROOT / 'torch_utils/kernels/csrc'}", *flags))


def emulated_device(ordinal=0):
    cards = [FakeCard(), FakeCard("Tesla P40", 24576, (6, 1), 1)]
    with mock.patch.dict(os.environ, machine(cards)):
        return CudaDevice(ordinal, str(driver_library()))


@functools.cache
def emulated_backend(flags=()):
    """The real launch code and the twins, for CPU tensors."""
    return CudaBackend(emulated_device(), lambda: STREAM, functools.partial(compile_for_host, flags=flags))
