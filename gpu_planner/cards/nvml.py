"""The cards as NVML, and so nvidia-smi, sees them. Every quirk of that library stays in this module."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pynvml

from dnnlib.errors import NoCardError
from gpu_planner.cards.card import (
    DRAIN_PROBLEM,
    LOST_PROBLEM,
    MIG_PROBLEM,
    PROHIBITED_PROBLEM,
    REBOOT_PROBLEM,
    REMAP_PROBLEM,
    RESET_PROBLEM,
    Card,
    Inventory,
)
from gpu_planner.cards.catalogue import Readings, is_listed, with_hardware
from gpu_planner.cards.host import integrated_memory

_MIB = 1 << 20
_IDLE_UTILIZATION = 5
_SETTLING_SECONDS = 1.5
_HISTORY_SECONDS = 10
_DEFAULT_WINDOW_SECONDS = 0.1
_POLL_SECONDS = 0.25
# These releases of driver 535 list each process in 32 bytes. All other drivers, and the binding, use 24.
_RELEASES_WITH_LONG_RECORDS = range(43, 98)
_MAX_PROCESSES = 1024
_NO_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
# These errors are about the whole card, whichever query returns them.
_CARD_ERRORS = {pynvml.NVML_ERROR_GPU_IS_LOST: LOST_PROBLEM, pynvml.NVML_ERROR_RESET_REQUIRED: RESET_PROBLEM}
# The fields are given by number, because older bindings have no names for them. Each maps its values to problems.
_RECOVERY_FIELDS = {
    # This is NVML_FI_DEV_GET_GPU_RECOVERY_ACTION. Its value 5 is about an IMEX domain, and not about the card.
    230: {1: RESET_PROBLEM, 2: REBOOT_PROBLEM, 3: DRAIN_PROBLEM, 4: RESET_PROBLEM, 6: RESET_PROBLEM, 7: REBOOT_PROBLEM},
    # It replaced these two, NVML_FI_DEV_RESET_STATUS and NVML_FI_DEV_DRAIN_AND_RESET_STATUS.
    226: {1: RESET_PROBLEM},
    227: {1: RESET_PROBLEM},
}


def read_cards(window: float | None = None) -> Inventory:
    """Returns the cards, with their mean load and least free memory over `window` seconds. 0 takes one reading.

    By default the watching is brief, and the load comes from the driver's history where it keeps one.
    """
    try:
        with _session():
            readings = [_all_cards() if window == 0 else _settled_cards()]
            end = time.monotonic() + (_DEFAULT_WINDOW_SECONDS if window is None else window)
            while readings[0] and (left := end - time.monotonic()) > 0:
                time.sleep(min(left, _POLL_SECONDS))
                readings.append(_all_cards())
            return Inventory(tuple(_over_time(series, window) for series in zip(*readings, strict=False)))
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Inventory((), absence=_NO_DRIVER[error.value])
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise NoCardError(
                "The NVIDIA driver and its libraries differ in version, as they do after an update. Reboot the machine."
            ) from error
        raise NoCardError(f"NVML cannot list the cards: {error}. See whether nvidia-smi works.") from error


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError), _session():
        return pynvml.nvmlSystemGetDriverVersion()
    return None


def read_processes() -> list[tuple[int, int, int]]:
    """Returns (card, pid, MiB) for each context whose size is known. An empty list does not prove the cards idle."""
    found = []
    branch, _, release = (driver_version() or "").partition(".")
    long_records = branch == "535" and int(release.partition(".")[0]) in _RELEASES_WITH_LONG_RECORDS
    list_processes = _long_process_records if long_records else pynvml.nvmlDeviceGetComputeRunningProcesses
    with suppress(pynvml.NVMLError), _session():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                processes = list_processes(pynvml.nvmlDeviceGetHandleByIndex(index))
                found += [(index, one.pid, one.usedGpuMemory // _MIB) for one in processes if one.usedGpuMemory]
    return found


class _LongProcessRecord(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("usedGpuMemory", ctypes.c_longlong), ("rest", ctypes.c_char * 16))


def _long_process_records(handle: Any) -> list[_LongProcessRecord]:
    records = (_LongProcessRecord * _MAX_PROCESSES)()
    count = ctypes.c_uint(_MAX_PROCESSES)
    library = ctypes.CDLL("libnvidia-ml.so.1")
    if status := library.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), records):
        raise pynvml.NVMLError(status)
    # A size of -1 means that it is not available.
    return [record for record in records[: count.value] if record.usedGpuMemory > 0]


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _over_time(series: Sequence[Card], window: float | None) -> Card:
    """Merges one card's readings into one. Past load does not count against a card that is idle and empty now."""
    now = series[-1]
    earlier = [card for card in series if not card.problem]
    if now.problem or window == 0 or ((now.utilization or 0) <= _IDLE_UTILIZATION and now.is_empty):
        return now
    loads = _history(now.index, window) or [card.utilization for card in earlier if card.utilization is not None]
    free_mib = min(card.free_mib for card in earlier)
    return replace(now, free_mib=free_mib, utilization=round(statistics.fmean(loads)) if loads else None)


def _history(index: int, window: float | None) -> list[int]:
    """Returns the driver's own samples of the load, or none if they cover only the end of the watched window."""
    # The samples are stamped in microseconds.
    since = (time.time() - (window or _HISTORY_SECONDS)) * 1e6
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        _, samples = pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
        if window is None or any(0 < sample.timeStamp <= since for sample in samples):
            return [sample.sampleValue.uiVal for sample in samples if sample.timeStamp >= since]
    return []


def _all_cards() -> tuple[Card, ...]:
    return tuple(_read_card(index) for index in range(pynvml.nvmlDeviceGetCount()))


def _settled_cards() -> tuple[Card, ...]:
    """Reads the cards, retrying briefly if an empty one looks busy, as it does while a starting driver scrubs ECC."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        cards = _all_cards()
        doubtful = any(card.obstacle and not card.problem and card.is_empty for card in cards)
        if not doubtful or time.monotonic() > deadline:
            return cards
        time.sleep(_POLL_SECONDS)


def _read_card(index: int) -> Card:
    """Reads one card. One that fails is returned with its problem, so that it does not hide or renumber the others."""
    name = "unknown"
    uuid = fault = None
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        fault = _recovery_problem(handle)
        # A card that no longer gives its name may still be named by UUID in CUDA_VISIBLE_DEVICES.
        try:
            name = _optional(pynvml.nvmlDeviceGetName, handle) or name
        finally:
            # A Jetson leaves the prefix out.
            uuid = "GPU-" + pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")
        if fault := fault or _remap_problem(handle):
            return Card(index, name, uuid, 0, 0, problem=fault)
        # The answer has the current mode, and the one that applies after a reset.
        mig_modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
        if mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return Card(index, name, uuid, 0, 0, problem=MIG_PROBLEM)
        load = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        temperature = _optional(lambda card: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU), handle)
        prohibited = _optional(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED
        card = Card(
            index,
            name,
            uuid,
            memory_mib=0,
            free_mib=0,
            utilization=None if load is None else load.gpu,
            capability=capability,
            problem=PROHIBITED_PROBLEM if prohibited else None,
            temperature=temperature,
        )
        card = _with_memory(card, handle)
        return with_hardware(card) if is_listed(card) else with_hardware(card, _readings(handle))
    except pynvml.NVMLError as error:
        problem = fault or _CARD_ERRORS.get(error.value) or f"unreadable: {error}"
        return Card(index, name, uuid, 0, 0, problem=problem)


def _with_memory(card: Card, handle: Any) -> Card:
    # NVML has no size for such a card, and only the host knows how much page cache it can drop.
    if card.shares_host_memory:
        memory_mib, free_mib = integrated_memory()
        return replace(card, memory_mib=memory_mib, free_mib=free_mib)
    # This is version 1 of the call, which every driver has.
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return replace(card, memory_mib=memory.total // _MIB, free_mib=memory.free // _MIB)


def _recovery_problem(handle: Any) -> str | None:
    """Returns what the driver wants done before the card is used again, or None if it wants nothing or cannot say."""
    for field, problems in _RECOVERY_FIELDS.items():
        try:
            (answer,) = pynvml.nvmlDeviceGetFieldValues(handle, [field])
            # The call can succeed while the field fails.
            status = answer.nvmlReturn
        except pynvml.NVMLError as error:
            status = error.value
        if problem := _CARD_ERRORS.get(status) if status else problems.get(answer.value.uiVal):
            return problem
    return None


def _remap_problem(handle: Any) -> str | None:
    """Only a remapping that has failed counts. One that is pending does not affect new work."""
    *_, failed = _optional(pynvml.nvmlDeviceGetRemappedRows, handle) or (False,)
    return REMAP_PROBLEM if failed else None


def _readings(handle: Any) -> Readings:
    def top_clock(kind: int) -> int | None:
        return _optional(lambda card: pynvml.nvmlDeviceGetMaxClockInfo(card, kind), handle)

    return Readings(
        cores=_optional(pynvml.nvmlDeviceGetNumGpuCores, handle),
        core_mhz=top_clock(pynvml.NVML_CLOCK_SM),
        bus_bits=_optional(pynvml.nvmlDeviceGetMemoryBusWidth, handle),
        memory_mhz=top_clock(pynvml.NVML_CLOCK_MEM),
    )


def _optional(query: Callable[[Any], Any], handle: Any) -> Any:
    """Returns `query(handle)`, or None for a field that this card, driver or user does not have."""
    try:
        return query(handle)
    except pynvml.NVMLError as error:
        if error.value in _CARD_ERRORS:
            raise
        return None
