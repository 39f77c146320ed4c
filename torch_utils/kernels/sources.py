"""The kernels' source files, and the cache of what is built from them."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from dnnlib.files import atomic_write, cache_folder, cache_key
from torch_utils.kernels.calls import Defines

_LOCK_TIMEOUT_SECONDS = 120


@functools.cache
def source_files() -> dict[str, str]:
    paths = sorted(Path(__file__).with_name("csrc").iterdir())
    return {path.name: path.read_text(encoding="utf-8") for path in paths if path.suffix in (".h", ".cu", ".cpp")}


def with_defines(name: str, defines: Defines) -> str:
    lines = [f"#define {macro} {value}" for macro, value in defines]
    return "\n".join([*lines, f'#line 1 "{name}"', source_files()[name]])


def cached_build(name: str, settings: object, build: Callable[[], bytes]) -> Path:
    """Returns the file that `build` makes from the current sources and `settings`, built if missing or damaged."""
    path = cache_folder("kernels") / f"{cache_key((source_files(), settings))}-{name}"
    if _is_intact(path):
        return path
    with ExitStack() as stack:
        # The lock only spares ranks from building the same file at once. The system frees it when its holder dies,
        # and since the file appears by a rename, going on without the lock is safe too.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(f"{path}.lock", timeout=_LOCK_TIMEOUT_SECONDS))
        if not _is_intact(path):
            content = build()
            with atomic_write(path) as file:
                # A checksum can be appended, since ELF loaders ignore whatever follows the file's own data.
                file.write(content + hashlib.sha256(content).digest())
    return path


def _is_intact(path: Path) -> bool:
    """Says whether the file matches the checksum at its end. Loading a truncated library would kill the process."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]
