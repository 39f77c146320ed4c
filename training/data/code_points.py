"""Finds the code points by which a still image declares its colours, which Pillow passes over, and applies them."""

import io
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from training.data.colours import CodePoints, in_srgb
from training.data.frames import first_frame
from training.data.levels import is_deep, values_of

_PNG_CHUNK = re.compile(rb"\0\0\0\x04cICP(.)(.)\0(.)", re.DOTALL)
_ICC_TAG = re.compile(rb"cicp\0\0\0\0(.)(.)", re.DOTALL)


def declared_points(image: Any) -> CodePoints | None:
    """Returns the code points that decide the image's colours, if any do. Call this before the image is decoded."""
    if image.format == "PNG" and image.tile:  # Its chunk overrides any profile.
        image.fp.seek(0)
        if chunk := _PNG_CHUNK.search(image.fp.read(image.tile[0][2])):
            return CodePoints(ord(chunk[1]), ord(chunk[2]), chunk[3] != b"\0")
    if profile := image.info.get("icc_profile"):  # Its own curves serve for anything but HDR.
        tag = _ICC_TAG.search(profile)
        return points if tag and (points := CodePoints(ord(tag[1]), ord(tag[2]))).is_hdr else None
    box = image.info.get("nclx_profile")
    if image.format == "AVIF" and image.tile:
        with suppress(ValueError, EOFError, SyntaxError, RuntimeError):  # libheif refuses some that Pillow reads.
            box = _as_heif(image).info.get("nclx_profile")
    return CodePoints(box["color_primaries"], box["transfer_characteristics"]) if box else None


def colours_by_points(image: Image.Image, points: CodePoints) -> Image.Image:
    """Returns the colours in sRGB, from all the bits that the file has. Call this before the image is decoded."""
    values = _deep_values(image)
    if values is None:
        values = np.asarray(image.convert("RGB"))
    return in_srgb(np.dstack([values] * 3) if values.ndim == 2 else values[..., :3], points)


def _deep_values(image: Any) -> NDArray[np.uint16] | None:
    """Pillow keeps 8 bits of a colour, which in HDR would put a pure colour out by tens of levels."""
    if image.format == "HEIF":
        values = np.array(_as_heif(image))
        if values.ndim == 3 and values.shape[2] == 2:  # grey and alpha
            values = values[..., 0]
        return values if values.dtype == np.uint16 else None
    if image.format == "AVIF":
        image.fp.seek(0)
        values = first_frame(image.fp.read(), "mov")
        return values if values.shape[1::-1] == image.size else None  # FFmpeg gives only one tile of several.
    return values_of(image).astype(np.uint16) if image.format == "PNG" and is_deep(image) else None


def _as_heif(image: Any) -> Any:
    """Reads the boxes of HEIC or AVIF, which share a container."""
    import pi_heif

    image.fp.seek(0)
    return pi_heif.open_heif(io.BytesIO(image.fp.read()), convert_hdr_to_8bit=False)
