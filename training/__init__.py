"""StyleGAN2-ADA training. Its interface is the commands and the names below: see docs/reference/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from dnnlib.version import VERSION

if TYPE_CHECKING:
    from dnnlib.errors import InputError, NoCardError, ReportedError
    from training.config.run_config import RunConfig
    from training.events import CheckpointSaved, HealthChecked, MetricComputed, SnapshotSaved, Started, Stop, Tick
    from training.extension.functions import Context
    from training.runs.api import plan, train
    from training.runs.results import Run

__all__ = [
    "CheckpointSaved",
    "Context",
    "HealthChecked",
    "InputError",
    "MetricComputed",
    "NoCardError",
    "ReportedError",
    "Run",
    "RunConfig",
    "SnapshotSaved",
    "Started",
    "Stop",
    "Tick",
    "plan",
    "train",
]
__version__ = VERSION

_MODULES = {
    **dict.fromkeys(("InputError", "NoCardError", "ReportedError"), "dnnlib.errors"),
    **dict.fromkeys(("plan", "train"), "training.runs.api"),
    "Context": "training.extension.functions",
    "Run": "training.runs.results",
    "RunConfig": "training.config.run_config",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, since every process of the project imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'training' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES.get(name, "training.events")), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
