"""Turns an image file into the pixels that a viewer shows."""

import functools
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from dnnlib.errors import InputError
from training.config.sizes import ImageShape
from training.data.archive import reading
from training.data.colours import colours_by_points, declared_points, in_srgb
from training.data.levels import DEEP_MODES, Range, is_deep, to_bytes, usual_range

Colour = tuple[int, int, int]

# The limit is above the largest photographs: pixel-shift cameras reach 406 million pixels.
MAX_PIXELS = 500_000_000
WHITE = (255, 255, 255)
# dataset_tool.py leaves a contact sheet with this ending beside a dataset. It is never trained on.
SHEET_ENDING = "-contact-sheet.png"

_GREY_MODES = ("1", "L", "LA", *DEEP_MODES)
# For each layout of a grey PNG with under 8 bits, this is what one of its levels is worth in 8 bits.
_GREY_STEPS: dict[object, int] = {"1": 255, "L;2": 85, "L;4": 17}
# Pillow knows these formats' extensions, but cannot decode them by itself.
_UNDECODABLE_FORMATS = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "HEIF", "MPEG", "WMF"}
# For each EXIF orientation, this is what sets the picture upright.
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow enforces the limit, since it also checks the frames and tiles within a file. It refuses at twice its setting.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
# The metadata that editors write can outgrow Pillow's default limit of 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Pillow warns of large images and flawed metadata, but does not name the file, so nobody could act on that.
warnings.filterwarnings("ignore", module=r"PIL\.")


class Header(NamedTuple):
    width: int
    height: int
    grey: bool
    # The format allows transparency, although no pixel need use it.
    transparent: bool = False
    # The image has more than 8 bits.
    deep: bool = False


@functools.cache
def _formats() -> dict[str, str]:
    extensions = Image.registered_extensions()
    return {
        suffix: name for suffix, name in extensions.items() if name in Image.OPEN and name not in _UNDECODABLE_FORMATS
    }


def is_image_name(name: str) -> bool:
    """Says whether training reads such a file. It skips HEIC, or a continued run's dataset could grow."""
    return f".{name.rpartition('.')[2].lower()}" in _formats() and not name.endswith(SHEET_ENDING)


def is_heif_name(name: str) -> bool:
    return name.lower().endswith((".heic", ".heif", ".hif"))


def open_image(file: IO[bytes], heif: bool = False) -> Image.Image:
    """Opens an image, and reads only its header."""
    formats = list(dict.fromkeys(["PNG", "JPEG", *_formats().values()]))
    return Image.open(file, formats=[*formats, _heif_format()] if heif else formats)


@functools.cache
def _heif_format() -> str:
    import pi_heif

    pi_heif.register_heif_opener()
    return "HEIF"


@contextmanager
def opened(name: str, open_file: Callable[[str], IO[bytes]]) -> Iterator[Image.Image]:
    """Opens an image. Any failure, here or while the block decodes it, becomes an InputError that names it."""
    with reading(name), open_file(name) as file:
        try:
            with open_image(file, is_heif_name(name)) as image:
                yield image
        except UnidentifiedImageError:
            raise InputError(f"{name} is not an image") from None
        except Image.DecompressionBombError:
            raise InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels") from None


def header_of(image: Image.Image, background: Colour = WHITE) -> Header:
    """Returns the size and greyness of the picture as a viewer shows it, without decoding it."""
    # Without the first test, Pillow would decode a whole PNG to look for EXIF at its end.
    sideways = "exif" in image.info and _orientation(image) >= 5
    tinted = len(set(background)) > 1 and image.has_transparency_data
    width, height = reversed(image.size) if sideways else image.size
    return Header(width, height, _is_grey(image) and not tinted, image.has_transparency_data, is_deep(image))


def picture(image: Image.Image, channels: int, background: Colour = WHITE, levels: Range | None = None) -> Image.Image:
    """Returns the first frame: upright, in 8-bit sRGB or grey, without metadata, and opaque unless it has 4 channels.

    `levels` are the values that become black and white in an image of more than 8 bits.
    """
    mode = "L" if channels == 1 else "RGB"
    # These read the file again, so they come before Pillow decodes and closes it.
    points = declared_points(image)
    colours = to_bytes(image, levels) if levels and is_deep(image) else None
    layout = _png_layout(image)
    if points and not points.is_srgb:
        colours = in_srgb(np.asarray(colours.convert("RGB")), points) if colours else colours_by_points(image, points)
    shown, alpha = _colours_and_alpha(image, layout)
    shown = shown if colours is None else colours.convert(shown.mode)
    if not points and (profile := image.info.get("icc_profile")) and (transform := _to_srgb(profile, shown.mode)):
        shown = transform.apply(shown)
    shown = shown.convert(mode)
    if channels == 4:
        shown.putalpha(255 if alpha is None else alpha.convert("L"))
    elif alpha is not None:
        shown = Image.composite(shown, Image.new("RGB", shown.size, background).convert(mode), alpha)
    # Pillow has already rotated a TIFF, and removed its tag.
    if (transpose := _ORIENTATIONS.get(_orientation(image))) is not None:
        shown = shown.transpose(transpose)
    shown.info = {}
    return shown


def middle(image: Image.Image, width: int, height: int) -> Image.Image:
    """Crops the image to that size, around its centre."""
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def covering(image: Image.Image, width: int, height: int) -> Image.Image:
    """Crops the image to its largest middle part of those proportions."""
    scale = min(image.width / width, image.height / height)
    return middle(image, max(round(scale * width), 1), max(round(scale * height), 1))


def on_background(image: Image.Image, background: Colour = WHITE) -> Image.Image:
    """Returns an RGBA image as RGB, and any other as it is."""
    if image.mode != "RGBA":
        return image
    return Image.composite(image.convert("RGB"), Image.new("RGB", image.size, background), image.getchannel("A"))


def decode(image: Image.Image, shape: ImageShape) -> NDArray[np.uint8]:
    """Returns pixels of that shape. An image of another size is cropped to its middle, and resized."""
    image = picture(image, shape.channels)
    if image.size != (shape.width, shape.height):
        image = covering(image, shape.width, shape.height).resize((shape.width, shape.height), Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(shape.height, shape.width, shape.channels).transpose(2, 0, 1)


def _png_layout(image: Image.Image) -> object:
    """Returns how a PNG stores its pixels, which the mode does not tell. Pillow forgets it on decoding."""
    return image.tile[0][3] if isinstance(image, PngImagePlugin.PngImageFile) and image.tile else None


def _is_grey(image: Image.Image) -> bool:
    return image.mode in _GREY_MODES or _png_layout(image) == "LA;16B"


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        # Broken EXIF fails in many ways, and viewers ignore it.
        return 1


def _colours_and_alpha(image: Image.Image, layout: object) -> tuple[Image.Image, Image.Image | None]:
    """Decodes the image to L, RGB or CMYK. Returns that, and its alpha channel if it has any transparency."""
    colour_mode = "CMYK" if image.mode == "CMYK" else "RGB"
    mode = "L" if _is_grey(image) else colour_mode
    image.load()
    key = image.info.get("transparency")
    if image.mode in DEEP_MODES:
        return to_bytes(image, usual_range(image)), None if key is None else Image.fromarray(np.asarray(image) != key)
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode), None
    # Pillow brings a PNG's pixels to 8 bits, but not the colour that stands for transparency.
    if key is not None and layout == "RGB;16B":
        image.info["transparency"] = tuple(part >> 8 for part in key)
    elif key is not None and (step := _GREY_STEPS.get(layout)):
        image.info["transparency"] = min(255, key * step)
    image = image.convert("RGBA")
    return image.convert(mode), image.getchannel("A")


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from an ICC profile to sRGB, or None if the profile is sRGB already.

    It is also None for a profile that is broken or for another mode, which viewers ignore.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # The many profiles of sRGB differ by a rounding, and their pixels should stay exactly as they are.
    probe = Image.frombytes(mode, (1024, 1), np.random.RandomState(0).bytes(4096))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
