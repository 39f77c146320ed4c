"""Reads "deep" images, which have more than 8 bits, and finds the one range of values that becomes 0 to 255."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from dnnlib.errors import InputError
from training.data.frames import first_frame

DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")

# A dataset whose values span less than this fraction of the usual range would come out almost flat.
_MIN_USED_FRACTION = 1 / 8


class Range(NamedTuple):
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.9g}:{self.high:.9g}"


@dataclass
class Survey:
    """The values of a dataset's deep images, and the ranges that their formats suggest."""

    found: Range | None = None
    usual: tuple[Range, ...] = ()

    def add(self, image: Image.Image) -> None:
        values = values_of(image)
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        if finite.size:
            low, high = self.found or (math.inf, -math.inf)
            self.found = Range(min(low, float(finite.min())), max(high, float(finite.max())))
        self.usual = tuple(dict.fromkeys([*self.usual, usual_range(image, values)]))

    def measured(self) -> Range | None:
        """Returns the range of the values that were found, widened by 1 if they are all equal."""
        return self.found and Range(self.found.low, self.found.high + (self.found.high == self.found.low))

    def check(self, advice: str) -> None:
        """Raises unless all images have one usual range, which clips nothing and is used well enough.

        `advice` begins the sentence that names --range.
        """
        if self.found is None:
            return
        low, high = self.found
        usual = max(self.usual, key=lambda one: one.high)
        if low < usual.low or high > usual.high:
            fault = f"the usual range, {usual}, would clip them"
        elif high - low < _MIN_USED_FRACTION * (usual.high - usual.low):
            levels = math.floor(255 * (high - low) / (usual.high - usual.low)) + 1
            fault = f"the usual range, {usual}, would keep only {levels} of 256 levels"
        elif len(self.usual) > 1:
            fault = "their formats or values suggest different ranges"
        else:
            return
        raise InputError(
            f"its images of more than 8 bits have values from {low:.9g} to {high:.9g}, and {fault}. "
            f"{advice} --range {self.measured()}, or another range"
        )


def is_deep(image: Image.Image) -> bool:
    """Says whether it has over 8 bits. Ask before it is decoded, when Pillow cuts colours to 8 bits and forgets."""
    return image.mode in DEEP_MODES or _has_deep_colours(image)


def usual_range(image: Image.Image, values: NDArray[Any] | None = None) -> Range:
    """Returns the range that the image's format suggests. For floats it is a guess from the values."""
    tiff = getattr(image, "tag_v2", {})
    if image.mode == "F":
        return Range(
            0, 1 if np.nan_to_num(values_of(image) if values is None else values, posinf=0).max() <= 1 else 255
        )
    unsigned = tiff.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
    return Range(0, 2 ** tiff.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1 if unsigned else 65535)


def to_bytes(image: Image.Image, levels: Range) -> Image.Image:
    """Returns the colours of a deep image in 8 bits. A value that is not finite counts as the lowest."""
    values = values_of(image)
    values = np.where(np.isfinite(values), values, levels.low)
    precision: Any = np.float32 if levels.low == 0 else np.float64
    scaled = ((values.astype(precision) - levels.low) * (255 / (levels.high - levels.low))).round().clip(0, 255)
    inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray((255 - scaled if inverted else scaled).astype(np.uint8))


def values_of(image: Image.Image) -> NDArray[Any]:
    """Returns a deep image's values, as the file has them."""
    if image.mode not in DEEP_MODES:
        return _deep_colours(image)
    values = np.asarray(image)
    tiff = getattr(image, "tag_v2", {})
    unsigned = image.mode != "F" and tiff.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
    # Pillow holds 32-bit integers as signed ones, even where the file's are not.
    return values.astype(np.uint32) if unsigned else values


def _has_deep_colours(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA") or not tiles:
        return False
    if image.format == "PPM":
        # The decoder's last argument is the largest value that the header allows.
        return tiles[0][0] != "raw" and tiles[0][3][-1] > 255
    layout = tiles[0][3] if isinstance(tiles[0][3], str) else tiles[0][3][0]
    return ";16" in layout


def _deep_colours(image: Any) -> NDArray[np.uint16]:
    """Decodes 16-bit colours with FFmpeg, since Pillow keeps only their high bytes."""
    image.fp.seek(0)
    values = first_frame(image.fp.read(), f"{image.format.lower()}_pipe")
    # Pillow applies a TIFF's orientation as it decodes, and FFmpeg does not, so it is applied here.
    orientation = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation, 1)
    values = values.swapaxes(0, 1) if orientation >= 5 else values
    flips = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(values, flips)
