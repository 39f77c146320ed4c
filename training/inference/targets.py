"""Finds and reads the pictures that projector.py is to match. Importing this does not import torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.spelling import as_typed
from training.config.sizes import ImageShape
from training.data.archive import Archive, naming
from training.data.images import decode, is_heif_name, is_image_name, opened
from training.data.levels import Survey, is_deep


def find_targets(names: Sequence[str], outdir: Path) -> dict[str, Path]:
    """Returns each picture with the folder for its results. Of several, each has a folder that is named after it."""
    if len(names) == 1 and not os.path.isdir(user_path(names[0])):
        folders = {names[0]: outdir}
    else:
        stems = {picture: Path(picture).stem for name in names for picture in _pictures_of(name)}
        are_unique = len({stem.casefold() for stem in stems.values()}) == len(stems)
        folders = {
            picture: outdir / (stem if are_unique else f"{index:03}-{stem}")
            for index, (picture, stem) in enumerate(stems.items())
        }
    # Each is decoded once now, so that a bad picture is refused before any wait for a card.
    for picture in folders:
        read_target(picture, ImageShape(1, 1, 1))
    return folders


def read_target(name: str, shape: ImageShape) -> NDArray[np.uint8]:
    """Returns the picture's centre, resized, as pixels [height, width, channels]."""

    def open_file(path: str) -> IO[bytes]:
        return user_path(path).open("rb")

    with naming("--target"):
        survey = Survey()
        with opened(name, open_file) as image:
            if is_deep(image):
                survey.add(image)
        survey.check(f"Convert {name} with {as_typed('dataset_tool.py')}")
        with opened(name, open_file) as image:
            return decode(image, shape).transpose(1, 2, 0)


def _pictures_of(name: str) -> list[str]:
    if not os.path.isdir(folder := user_path(name)):
        return [name]
    with naming(f"--target {name}"):
        paths = [folder / member for member in Archive(folder).names() if is_image_name(member) or is_heif_name(member)]
        pictures = [str(path) for path in paths if not _is_earlier_result(path)]
        if not pictures:
            raise InputError("it holds no images")
    return pictures


def _is_earlier_result(path: Path) -> bool:
    return path.name in ("proj.png", "target.png") and path.with_name("projected_w.npz").exists()
