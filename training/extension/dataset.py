"""Writes the images of an extension's `dataset()` to a zip in the cache, which training then reads like any other.

So the function runs once on each machine, and not in every loader worker. All of them see the same images, and
checksums, metrics, --subset, --mirror and --resolution work as they do for --data.
"""

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import cache_folder
from dnnlib.terminal import tracked
from training.config.extension_file import ExtensionFile
from training.data.labels import LISTING
from training.extension.loading import blaming, seeded

_CHANNELS = (1, 3, 4)
_PAIRS_HINT = "For labels, return list(zip(images, labels))."


@seeded()
def write_dataset(file: ExtensionFile, function: Callable[[], Any], needs_labels: bool) -> Path:
    """Returns the zip's path, which follows from its contents. So equal images are stored once."""
    assert file.path is not None
    with blaming(file, "dataset"):
        items = function()
    if isinstance(items, str | Mapping) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise _refusal(file, f"must return a sequence, and returned a {type(items).__name__}. {_PAIRS_HINT}")
    cache = cache_folder("extension-datasets")
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=cache) as scratch:
            draft = Path(scratch, "draft.zip")
            with zipfile.ZipFile(draft, "w") as archive:
                digest = _fill(archive, file, items, needs_labels)
            path = cache / digest / f"{file.path.stem}.zip"
            path.parent.mkdir(exist_ok=True)
            # Another run may be reading the same images. It keeps the file that it has opened.
            return draft.replace(path)
    except OSError as error:
        raise ReportedError(
            f"Cannot store the images of dataset() in {cache}: {error.strerror}. SG2_CACHE_DIR sets another place."
        ) from None


def _fill(archive: zipfile.ZipFile, file: ExtensionFile, items: Any, needs_labels: bool) -> str:
    """Adds the images and their labels to the archive, and returns a digest of them."""
    digest = hashlib.sha256()

    def add(name: str, content: bytes) -> None:
        archive.writestr(zipfile.ZipInfo(name), content)
        digest.update(content)

    with blaming(file, "dataset"):
        count = len(items)
    if not count:
        raise _refusal(file, "returned no images.")
    labels = []
    for index in tracked(range(count), count, "images"):
        with blaming(file, f"item {index} of dataset"):
            item = items[index]
        name = f"{index:09}.png"
        try:
            if isinstance(item, tuple | list) and len(item) == 2:
                item, label = item
                labels.append([name, _plain_label(label)])
            content = _as_png(item)
        except (ValueError, TypeError, OSError) as error:
            raise _refusal(file, f"has an unusable item {index}: {error}") from None
        add(name, content)
    if len(labels) < count and (labels or needs_labels):
        reason = "Give all of them one, or none." if labels else f"--cond needs them. {_PAIRS_HINT}"
        raise _refusal(file, f"has labels for {len(labels):,} of its {count:,} images. {reason}")
    add(LISTING, json.dumps({"labels": labels or None}).encode())
    return digest.hexdigest()[:16]


def _as_png(image: Any) -> bytes:
    """Encodes a Pillow image, or an array or tensor of the shape [H, W], [H, W, C] or [C, H, W]."""
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8:
            raise ValueError(f"its pixels are {pixels.dtype}, and must be uint8, from 0 to 255.")
        # No image that can be trained on is as narrow as it has channels, so the layout is never in doubt.
        if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS):
            raise ValueError(
                f"its shape is {list(pixels.shape)}, and must be [H, W], [H, W, C] or [C, H, W], with 1, 3 or 4 "
                f"channels. {_PAIRS_HINT}"
            )
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)
    png = io.BytesIO()
    # Without compression it is quick to write now, and to read in training.
    image.save(png, "PNG", compress_level=0)
    return png.getvalue()


def _plain_label(label: Any) -> Any:
    values = np.asarray(label)
    if values.dtype.kind not in "biuf" or values.ndim > 1:
        raise ValueError(f"its label is {label!r:.40}, and must be a class number or a vector of numbers.")
    return (values.astype(int) if values.dtype.kind == "b" else values).tolist()


def _refusal(file: ExtensionFile, problem: str) -> InputError:
    return InputError(f"--extend {file.path}: dataset {problem}")
