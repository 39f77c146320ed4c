"""The cards as NVML, and so nvidia-smi, sees them. Every quirk of that library stays in this module."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from dnnlib.errors import NoCardError
from gpu_planner.cards import MIG_PROBLEM, PROHIBITED_PROBLEM, Card, Inventory

_MIB = 1 << 20
_EMPTY_MIB = 512  # the driver's own reserve, which version 1 counts as used
_SETTLING_SECONDS = 1.5
_NO_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}


def read_cards() -> Inventory:
    try:
        pynvml.nvmlInit()
        try:
            return Inventory(_settled_cards())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Inventory((), absence=_NO_DRIVER[error.value])
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise NoCardError(
                "The NVIDIA driver and its libraries differ in version, as they do after an update. Reboot the machine."
            ) from error
        raise NoCardError(f"NVML cannot list the cards: {error}. See whether nvidia-smi works.") from error


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def _settled_cards() -> tuple[Card, ...]:
    """While the driver starts it scrubs ECC memory, and an empty card then shows a high load for a moment."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        cards = tuple(_read_card(index) for index in range(pynvml.nvmlDeviceGetCount()))
        doubtful = any(card.obstacle and not card.problem and card.used_mib < _EMPTY_MIB for card in cards)
        if not doubtful or time.monotonic() > deadline:
            return cards
        time.sleep(0.25)


def _read_card(index: int) -> Card:
    """A card that fails is listed with its problem: it must not hide or renumber the others."""
    name, uuid = "unknown", None
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        name = _optional(pynvml.nvmlDeviceGetName, handle) or name
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return Card(index, name, uuid, 0, 0, problem=MIG_PROBLEM)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)  # version 1, which every driver has
        load = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        prohibited = _optional(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED
    except pynvml.NVMLError as error:
        lost = error.value == pynvml.NVML_ERROR_GPU_IS_LOST
        return Card(index, name, uuid, 0, 0, problem="lost: it fell off the bus" if lost else f"unreadable: {error}")
    return Card(
        index,
        name,
        uuid,
        memory_mib=memory.total // _MIB,
        free_mib=memory.free // _MIB,
        utilization=None if load is None else load.gpu,
        capability=capability,
        problem=PROHIBITED_PROBLEM if prohibited else None,
    )


def _optional(query: Callable[[Any], Any], handle: Any) -> Any:
    """None for a field that this card, driver or user does not have."""
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
