"""Sources for the dataset tool, and what it has made of them."""

import json
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.pictures import shown_png


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def written(result, path="out.zip"):
    """The images, each [side, side, 3], and dataset.json."""
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(path) as archive:
        *images, listing = map(archive.read, archive.namelist())
    return np.array([shown_png(image) for image in images]).round(), json.loads(listing)


def labels_of(listing):
    return [label for _, label in listing["labels"]]


def photo(number, size=(96, 64)):
    """Soft blots of colour, the same for each number."""
    blots = np.random.default_rng(number).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)


def save(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(name, **options)


def sources_of(listing):
    return [name for _, name in listing["sources"]]


def save_pictures(folder, pixels):
    """Writes [N, channels, height, width] as 00.png and so on."""
    for place, image in enumerate(pixels):
        save(image.transpose(1, 2, 0).squeeze(), folder / f"{place:02}.png")
    return folder


def landscapes(count):
    """[count, 3, 16, 16]: a blue sky over dark green ground, with a sun on the left, each a little different."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[:16, :16]
    images = []
    for horizon, sun_x, sun_y in random.uniform([7, 2, 2], [11, 6, 5], (count, 3)):
        sky, ground, sun = random.normal([[130, 170, 230], [30, 90, 30], [240, 220, 90]], 12)[:, :, None, None]
        image = np.where(np.hypot(x - sun_x, y - sun_y) < 2.5, sun, np.where(y < horizon, sky, ground))
        images.append(image + random.normal(0, 10, (16, 16)))
    return np.array(images).clip(0, 255).astype(np.uint8)
