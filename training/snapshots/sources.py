"""Finds the file that a flag names: a path, a URL, a point of a run, or one of NVIDIA's pretrained networks."""

import os
from pathlib import Path

from dnnlib.downloads import local_file
from dnnlib.errors import InputError
from training.rundir.points import snapshot_at, split_point

# These weights are under NVIDIA's non-commercial licence.
_PRETRAINED_URL = "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/transfer-learning-source-nets/"
PRETRAINED = {
    "ffhq256": "ffhq-res256-mirror-paper256-noaug.pkl",
    "ffhq512": "ffhq-res512-mirror-stylegan2-noaug.pkl",
    "ffhq1024": "ffhq-res1024-mirror-stylegan2-noaug.pkl",
    "celebahq256": "celebahq-res256-mirror-paper256-kimg100000-ada-target0.5.pkl",
    "lsundog256": "lsundog-res256-paper256-kimg100000-noaug.pkl",
}


def find_snapshot(source: str) -> Path:
    """Returns the snapshot that `--resume` names. Unlike `snapshot_file`, it knows the names in PRETRAINED."""
    folder, point = split_point(source)
    if point is not None:
        return snapshot_at(folder, point).absolute()
    path = local_file(_PRETRAINED_URL + PRETRAINED[source] if source in PRETRAINED else source)
    if not os.path.isfile(path):
        raise InputError(
            f"--resume {source}: there is no such file or folder, and it is none of latest, {', '.join(PRETRAINED)}."
        )
    return path.absolute()


def snapshot_file(flag: str, source: str) -> Path:
    """Returns the snapshot that a path, a URL, RUN, RUN@best or RUN@KIMG names."""
    folder, point = split_point(source)
    if source and os.path.isdir(folder):
        try:
            return snapshot_at(folder, "latest" if point is None else point)
        except InputError as error:
            raise InputError(f"{flag} {source}: {error}") from None
    path = local_file(source)
    if not os.path.exists(path) or os.path.isdir(path):
        raise InputError(f"{flag} {source}: there is no such file.")
    return path
