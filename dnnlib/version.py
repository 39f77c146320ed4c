"""The version number, which the packaging, the commands and a run's manifest all read.

Where the project's code lies, and a digest that tells one copy of it from another.
"""

import functools
import hashlib
from pathlib import Path

VERSION = "0.1.0"


SOURCE_ROOT = Path(__file__).parents[1]  # holds all the project's packages: a checkout, or site-packages


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for package in ("dnnlib", "gpu_planner", "metrics", "torch_utils", "training"):
        for path in sorted((SOURCE_ROOT / package).rglob("*")):
            if path.suffix in (".py", ".h", ".cu", ".cpp"):
                digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]
