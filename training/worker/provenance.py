"""The software and the processor that a rank runs on. The launcher uses this too, so torch is imported on demand."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import PIL

from dnnlib.version import SOURCE_ROOT, VERSION, source_digest
from gpu_planner.cards.nvml import driver_version


def versions(on_cards: bool) -> dict[str, object]:
    import torch

    found: dict[str, object] = {
        "stylegan2-hetero": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "pillow": PIL.__version__,
    }
    if on_cards:
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else None
        found |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "nccl": nccl}
        found["driver"] = driver_version()
    return found


def source() -> dict[str, str | None]:
    """Returns the code's git revision and its digest, which also tells edited and installed copies apart."""
    return {"revision": _revision() if (SOURCE_ROOT / ".git").exists() else None, "digest": source_digest()}


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    except OSError:
        lines = []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _revision() -> str | None:
    try:
        answer = subprocess.run(
            ["git", "-C", SOURCE_ROOT, "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if answer.returncode else answer.stdout.strip()
