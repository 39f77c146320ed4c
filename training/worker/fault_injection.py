"""The hook through which tests and benchmarks make a real rank crash, hang or slow down.

SG2_FAULT_INJECTOR names a Python file with a function for each point below. `tests/support/faults.py` is that file.
"""

import functools
import os
import runpy
from typing import Any, Literal

INJECTOR_VARIABLE = "SG2_FAULT_INJECTOR"

_load = functools.cache(runpy.run_path)


def fault_point(name: Literal["before_opening_device", "before_step"], *arguments: Any) -> None:
    """Calls the injector's function of that name. Without an injector, as in every real run, it does nothing."""
    if path := os.environ.get(INJECTOR_VARIABLE):
        _load(path)[name](*arguments)
