"""Reads and writes the NumPy files that hold projected ws and directions."""

import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.files import user_path
from training.inference.outputs import output_file

Floats = NDArray[np.float32]

_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class Latents:
    """The ws of a file. Whether they fit the network is known only once that has been loaded."""

    ws: Floats  # [N, num_ws, w_dim] or [N, 1, w_dim]
    # The flag and its value, for messages.
    source: str

    def for_network(self, num_ws: int, w_dim: int) -> Floats:
        """Returns ws [N, num_ws, w_dim]. A lone w serves all the layers."""
        if self.ws.shape[1:] not in ((num_ws, w_dim), (1, w_dim)):
            raise InputError(
                f"{self.source}: as [N, num_ws, w_dim] it has the shape {list(self.ws.shape)}. This network takes "
                f"[N, {num_ws}, {w_dim}], or [N, 1, {w_dim}] with one w for all its layers."
            )
        ws = np.broadcast_to(self.ws, (len(self.ws), num_ws, w_dim))
        if ws.nbytes > _MAX_BYTES:
            raise InputError(f"{self.source}: with a w for each layer, it is over the limit of {_MAX_BYTES >> 30} GiB.")
        return ws


def write_ws(path: Path, ws: Floats, key: str = "w") -> None:
    with output_file(path) as file:
        np.savez(file, **{key: ws})  # type: ignore[arg-type]


def read_latents(name: str) -> Latents:
    """Reads a file of `--projected-w`."""
    return Latents(_read_ws(name, "--projected-w", "w"), f"--projected-w {name}")


def read_direction(text: str) -> Latents:
    """Reads the one row that `--direction FILE:N` names."""
    name, _, row = text.rpartition(":")
    if not (name and row.isdecimal()):
        raise InputError(f"--direction {text}: expected a file and a row, such as directions.npz:0.")
    directions = _read_ws(name, "--direction", "directions")
    if int(row[:9]) >= len(directions):
        raise InputError(f"--direction {text}: that file has 0 to {len(directions) - 1}.")
    return Latents(directions[int(row)][None], f"--direction {text}")


def _read_ws(name: str, flag: str, key: str) -> Floats:
    """Reads the array `key` of an .npz, or a bare .npy, and returns it with three axes."""
    try:
        ws = _read_array(user_path(name), key)
    except Exception as error:
        # zipfile, its decompressors and NumPy each raise errors of their own for a damaged file.
        wanted = f"an intact .npy file of numbers, nor an .npz file with an array named {key}"
        raise InputError(f"{flag} {name}: {getattr(error, 'strerror', None) or f'it is neither {wanted}'}.") from None
    if ws is None:
        raise InputError(f"{flag} {name}: {key} is over the limit of {_MAX_BYTES >> 30} GiB.")
    if not 1 <= ws.ndim <= 3 or not ws.size or ws.dtype.kind not in "fiu":
        raise InputError(f"{flag} {name}: {key} must be numbers [N, num_ws, w_dim], not {ws.dtype} {list(ws.shape)}.")
    if not -1e30 < float(ws.min()) <= float(ws.max()) < 1e30:
        raise InputError(f"{flag} {name}: {key} has values that are not finite.")
    return ws.astype(np.float32).reshape((1, 1, *ws.shape)[-3:])


def _read_array(path: Path, key: str) -> NDArray[Any] | None:
    """Returns None if the array is too large."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        size = path.stat().st_size
        is_bare = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        file.seek(0)
        if not is_bare:
            archive = stack.enter_context(zipfile.ZipFile(file))
            file, size = stack.enter_context(archive.open(f"{key}.npy")), archive.getinfo(f"{key}.npy").file_size
        return None if size > _MAX_BYTES else np.lib.format.read_array(file, allow_pickle=False)
