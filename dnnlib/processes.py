"""Ties child processes and temporary folders to the life of this process, even if it ends by SIGKILL."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dnnlib.errors import ReportedError

_MIN_FREE_BYTES = 64 << 20
_MEMORY_FOLDER = "/dev/shm"
_PR_SET_PDEATHSIG = 1
# This shell script waits in the background for a line from this process. If its input closes first, the process has
# been killed, and it runs the commands that stand in for {}.
_WATCHER_SCRIPT = "exec 3<&0; {{ trap '' HUP TERM USR1 USR2; read -r _ <&3 || {{ {}; }}; }} >/dev/null 2>&1 &"
# The removal is tried twice, since processes that are dying may still be making files.
_REMOVE_SCRIPT = 'rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'


def die_with_parent() -> None:
    """Has Linux kill this process when its parent dies. Unlike a watching thread, that works even if it is stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@contextmanager
def if_killed(script: str, argument: str, folder: Path | None = None) -> Iterator[None]:
    """Has the shell run `script` in `folder`, with `argument` as $0, if this process is killed during the block."""
    reading, writing = os.pipe()
    try:
        command = ["/bin/sh", "-c", _WATCHER_SCRIPT.format(script), argument]
        subprocess.run(command, stdin=reading, cwd=folder, start_new_session=True, check=False)
        yield
    finally:
        os.write(writing, b"\n")
        os.close(reading)
        os.close(writing)


def temporary_folder(prefix: str, size: int = _MIN_FREE_BYTES) -> Path:
    """Makes a folder in TMPDIR, or in memory if there are not `size` bytes free there."""
    full = shutil.disk_usage(tempfile.gettempdir()).free < size
    in_memory = full and os.access(_MEMORY_FOLDER, os.W_OK)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=_MEMORY_FOLDER if in_memory else None))


@contextmanager
def private_folder(prefix: str) -> Iterator[Path]:
    """Yields a temporary folder that is removed even after SIGKILL."""
    try:
        folder = temporary_folder(prefix)
    except OSError as error:
        raise ReportedError(f"Cannot make a temporary folder: {error.strerror}. TMPDIR says where.") from None
    with if_killed(_REMOVE_SCRIPT, str(folder)):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
