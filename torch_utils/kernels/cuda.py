"""Compiles the CUDA kernels for a card when they are first used, and launches them.

`CudaBackend` does that with two thin wrappers. `Nvrtc` compiles source to a cubin with the library that comes with
torch, so no CUDA toolkit is needed. `CudaDevice` loads a cubin and launches its kernels through the driver, in the
context that torch uses.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path
from typing import Any

import torch

from torch_utils.kernels.calls import SCALAR_NAMES, THREADS, Call, Defines, KernelError, Launch
from torch_utils.kernels.sources import cached_build, source_files, with_defines

_HANDLE_OUT = POINTER(c_void_p)
# These are the driver's functions that are called, with the types of their arguments.
_DRIVER_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE_OUT, c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_HANDLE_OUT,),
    "cuModuleLoadData": (_HANDLE_OUT, c_char_p),
    "cuModuleGetFunction": (_HANDLE_OUT, c_void_p, c_char_p),
    # It takes the function, the grid's and the block's three sizes, shared bytes, the stream, parameters and extras.
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}
# These are the driver's numbers for the two attributes that make up a card's compute capability.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
# NVIDIA's wheels put each major version of NVRTC in these folders, under site-packages.
_WHEEL_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}


class CudaDevice:
    def __init__(self, ordinal: int, library: str = "libcuda.so.1") -> None:
        try:
            self._driver = ctypes.CDLL(library)
            for name, arguments in _DRIVER_SIGNATURES.items():
                getattr(self._driver, name).argtypes = arguments
        except (OSError, AttributeError) as error:
            raise KernelError(f"the CUDA driver cannot be loaded: {error}") from error
        device = c_int()
        major = c_int()
        minor = c_int()
        self._context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.architecture = f"sm_{major.value}{minor.value}"

    def load(self, cubin: bytes) -> c_void_p:
        module = c_void_p()
        self._call_in_context("cuModuleLoadData", byref(module), cubin)
        return module

    def function(self, module: c_void_p, name: str) -> c_void_p:
        function = c_void_p()
        self._call_in_context("cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch(self, function: c_void_p, blocks: int, threads: int, stream: int, argument: ctypes.Structure) -> None:
        """Queues a kernel that takes one struct by value. The driver copies it before returning."""
        parameters = (c_void_p * 1)(ctypes.addressof(argument))
        self._call_in_context("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, None)

    def _call_in_context(self, function: str, *arguments: Any) -> None:
        """Calls the driver with this card's context current.

        Autograd's threads may have no current context, and a program with several cards may have another card's.
        """
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            self._call(function, *arguments)
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise KernelError(f"{function} failed with {name.value.decode() if name.value else f'error {status}'}")


class Nvrtc:
    def __init__(self, major: int) -> None:
        self._library = _load_nvrtc(major)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        numbers = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", *map(ctypes.byref, numbers))
        self.version = numbers[0].value, numbers[1].value

    def compile(self, source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
        """Returns the cubin and the compiler's log."""
        program = ctypes.c_void_p()
        included = len(headers), _strings(list(headers.values())), _strings(list(headers))
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernels.cu", *included)
        try:
            status = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status:
                raise KernelError("NVRTC {}.{} failed: ".format(*self.version) + (log.strip() or f"status {status}"))
            return self._fetch("CUBIN", program), log
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, content)
        return content.raw

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise KernelError(f"{function} failed: {self._library.nvrtcGetErrorString(status).decode()}")


@functools.cache
def torchs_nvrtc() -> Nvrtc:
    """Returns the NVRTC of torch's own CUDA version: the driver that runs torch can load what that one compiles."""
    return Nvrtc(int((torch.version.cuda or "12").split(".")[0]))


def _load_nvrtc(major: int) -> ctypes.CDLL:
    name = f"libnvrtc.so.{major}"
    folders = (Path(root, _WHEEL_FOLDERS.get(major, f"nvidia/cu{major}/lib")) for root in sys.path)
    folder = next((folder for folder in folders if (folder / name).exists()), None)
    try:
        # Without a wheel, as under conda or with a system's own torch, the loader's search path has it.
        if folder is None:
            return ctypes.CDLL(name)
        # NVRTC opens its builtins by their name alone, which finds them only if they are loaded already.
        for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(folder / name))
    except OSError as error:
        raise KernelError(f"NVRTC cannot be loaded: {error}") from error


def _strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def cuda_source(name: str, dtype: torch.dtype, defines: Defines) -> str:
    return with_defines(f"{name}.cu", (("SCALAR", SCALAR_NAMES[dtype]), ("THREADS", THREADS), *defines))


def compile_cubin(source: str, architecture: str) -> tuple[bytes, str]:
    """Returns the cubin, and a log of each kernel's registers and spills. PTX would need a driver as new as NVRTC."""
    headers = {name: text for name, text in source_files().items() if name.endswith(".h")}
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--ptxas-options=-v"]
    return torchs_nvrtc().compile(source, headers, options)


def cached_cubin(source: str, architecture: str) -> bytes:
    settings = (source, torchs_nvrtc().version)
    return cached_build(f"{architecture}.cubin", settings, lambda: compile_cubin(source, architecture)[0]).read_bytes()


class CudaBackend:
    def __init__(
        self, device: CudaDevice, stream: Callable[[], int], compiler: Callable[[str, str], bytes] = cached_cubin
    ) -> None:
        self._device = device
        self._stream = stream
        self._compiler = compiler
        self._modules: dict[str, c_void_p] = {}
        self._functions: dict[tuple[str, torch.dtype, Defines], c_void_p] = {}

    @classmethod
    def on(cls, device: torch.device) -> "CudaBackend":
        return cls(CudaDevice(device.index), lambda: torch.cuda.current_stream(device).cuda_stream)

    def run(self, call: Call) -> None:
        launch = call.cuda_launch()
        key = launch.entry, call.dtype, launch.defines
        if key not in self._functions:
            self._functions[key] = self._load(call, launch)
        self._device.launch(self._functions[key], launch.blocks, THREADS, self._stream(), call)

    def _load(self, call: Call, launch: Launch) -> c_void_p:
        source = cuda_source(call.source, call.dtype, launch.defines)
        if source not in self._modules:
            self._modules[source] = self._device.load(self._compiler(source, self._device.architecture))
        return self._device.function(self._modules[source], launch.entry)
