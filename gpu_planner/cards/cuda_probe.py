"""A script that prints, as JSON, the cards in CUDA's order.

It runs in a process of its own, because cuInit fixes the visible cards for good. None of its calls makes a context.
"""

import ctypes
import json
import uuid
from typing import Any

# These are error codes and attribute numbers from the driver's API. The attributes are the major and minor capability.
_NO_DEVICE = 100
_STUB_LIBRARY = 34
_CAPABILITY_ATTRIBUTES = (75, 76)


def _probe() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"error": "libcuda.so.1 is missing", "installed": False}

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    def integer(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        call(function, ctypes.byref(result), *arguments)
        return result.value

    def describe(device: int) -> dict[str, Any]:
        raw = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2" if hasattr(driver, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid", raw, device)
        capability = [integer("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY_ATTRIBUTES]
        return {"uuid": f"GPU-{uuid.UUID(bytes=raw.raw)}", "capability": capability}

    if status := driver.cuInit(0):
        return {
            "error": f"cuInit failed with CUDA error {status}",
            "installed": status not in (_NO_DEVICE, _STUB_LIBRARY),
        }
    try:
        cards = [describe(integer("cuDeviceGet", ordinal)) for ordinal in range(integer("cuDeviceGetCount"))]
        return {"cards": cards, "version": integer("cuDriverGetVersion")}
    except (RuntimeError, AttributeError) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print(json.dumps(_probe()))
