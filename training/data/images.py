"""Turns an image file into the pixels that a viewer shows."""

import functools
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_NO_PICTURES = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow lists these, but cannot decode them
_BACKGROUND = "white"  # behind transparent pixels


class Header(NamedTuple):
    width: int
    height: int
    grey: bool


@functools.cache
def _formats() -> dict[str, str]:
    extensions = Image.registered_extensions()
    return {suffix: name for suffix, name in extensions.items() if name in Image.OPEN and name not in _NO_PICTURES}


def is_image_name(name: str) -> bool:
    return f".{name.rpartition('.')[2].lower()}" in _formats()


def open_image(file: IO[bytes]) -> Image.Image:
    """Reads the header only."""
    return Image.open(file, formats=list(dict.fromkeys(["PNG", "JPEG", *_formats().values()])))


def header_of(image: Image.Image) -> Header:
    return Header(image.width, image.height, image.mode in _GREY_MODES)


def decode(image: Image.Image, channels: int, side: int) -> NDArray[np.uint8]:
    """[channels, side, side]. Another size is cropped to its middle square, and resized."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 0..255, not scale them
        values = np.asarray(image, np.float32)
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (side, side):
        crop = min(image.size)
        left, top = (image.width - crop) // 2, (image.height - crop) // 2
        image = image.crop((left, top, left + crop, top + crop)).resize((side, side), Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(side, side, channels).transpose(2, 0, 1)
