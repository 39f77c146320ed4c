"""Converts colours to sRGB where a file declares them by code points, as HDR and wide-gamut files do.

Code points are the numbers that ITU-T H.273 gives to primaries and transfer curves. Videos have them, and so do PNG,
AVIF and HEIC, where Pillow ignores them. FFmpeg's scaler could convert them too, but it takes over a second to set up,
and it either clips HDR's highlights or dims the whole picture.
"""

import functools
import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from training.data.frames import first_frame
from training.data.levels import is_deep, values_of

_Floats = NDArray[np.floating[Any]]

# These are code points of transfer curves.
_PQ = 16
_HLG = 18
# These are code points of primaries.
_BT709 = 1
_BT2020 = 9
_XYZ = 10

# ITU-R BT.2408 gives white paper this brightness in HDR. It becomes sRGB's white.
_WHITE_NITS = 203
# HLG is converted as a display of this peak brightness would show it, with the gamma that goes with that peak.
_HLG_PEAK_NITS = 1000
_HLG_GAMMA = 1.2
# HDR's light is kept as it is up to this fraction of white. All brighter light is compressed into the rest.
_KNEE = 0.75
# Converting this many pixels at a time bounds the memory, and keeps them in the cache.
_STRIP_PIXELS = 1 << 16
_MAX_16_BITS = 65535

# These find the code points in a PNG's cICP chunk, and in an ICC profile's cicp tag.
_PNG_CHUNK = re.compile(rb"\0\0\0\x04cICP(.)(.)\0(.)", re.DOTALL)
_ICC_TAG = re.compile(rb"cicp\0\0\0\0(.)(.)", re.DOTALL)

_D65 = 0.3127, 0.3290
_ILLUMINANT_C = 0.310, 0.316
# For each code point, these are the chromaticities (x, y) of red, green, blue and white.
_PRIMARIES = {
    _BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060), _D65),
    4: ((0.67, 0.33), (0.21, 0.71), (0.14, 0.08), _ILLUMINANT_C),  # NTSC of 1953
    5: ((0.64, 0.33), (0.29, 0.60), (0.15, 0.06), _D65),  # PAL
    6: ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), _D65),  # SMPTE 170M
    7: ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), _D65),  # SMPTE 240M
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), _ILLUMINANT_C),  # film
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _D65),
    _XYZ: ((1, 0), (0, 1), (0, 0), (1 / 3, 1 / 3)),
    11: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), (0.314, 0.351)),  # DCI-P3
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), _D65),  # Display P3
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077), _D65),  # EBU 3213
}
# Bradford's matrix takes XYZ to the space in which one white is adapted to another.
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def _from_srgb(signal: _Floats) -> _Floats:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: _Floats) -> _Floats:
    root = signal ** (32 / 2523)
    return 10_000 / _WHITE_NITS * (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def _from_hlg(signal: _Floats) -> _Floats:
    """Returns the scene's light. The display's depends on all three colours."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


# Each curve takes the signal to linear light, with white at 1. Any curve that is not listed, such as BT.709's, is
# treated as sRGB's, as browsers do.
_CURVES: dict[int, Callable[[_Floats], _Floats]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    9: lambda signal: (signal > 0) * 10 ** (2 * (signal - 1)),
    10: lambda signal: (signal > 0) * 10 ** (2.5 * (signal - 1)),
    _PQ: _from_pq,
    17: lambda signal: 52.37 / 48 * signal**2.6,
    _HLG: _from_hlg,
}


class CodePoints(NamedTuple):
    primaries: int
    transfer: int
    # This is false if the red, green and blue values span only 16 to 235, of 255.
    full_range: bool = True

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def gamut(self) -> int:
        """The primaries, or the usual ones if they are not given."""
        return self.primaries if self.primaries in _PRIMARIES else _BT2020 if self.is_hdr else _BT709

    @property
    def is_srgb(self) -> bool:
        return self.gamut == _BT709 and self.transfer not in _CURVES and self.full_range


def in_srgb(values: NDArray[Any], points: CodePoints) -> Image.Image:
    """Converts unsigned values of 8 or 16 bits, [height, width, 3]."""
    to_light = _light_table(points, np.iinfo(values.dtype).max)
    matrix = _gamut_matrix(points.gamut)
    luminance = _to_xyz(points.gamut)[1].astype(np.float32)
    result = np.empty(values.shape, np.uint8)
    rows = max(_STRIP_PIXELS // values.shape[1], 1)
    for top in range(0, len(values), rows):
        light = to_light.take(values[top : top + rows].transpose(2, 0, 1))  # [3, rows, width]
        if points.transfer == _HLG:
            light *= _HLG_PEAK_NITS / _WHITE_NITS * np.einsum("c,chw->hw", luminance, light) ** (_HLG_GAMMA - 1)
        # einsum is used because a matrix product would start threads of its own.
        light = np.einsum("dc,chw->dhw", matrix, light)
        if points.is_hdr:
            # Highlights are compressed by one factor for all three colours, which keeps their hue.
            peak = np.maximum(light.max(0), _KNEE)
            light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
        steps = (light.clip(0, 1) * _MAX_16_BITS).astype(np.uint16)
        result[top : top + rows] = _srgb_table().take(steps).transpose(1, 2, 0)
    return Image.fromarray(result)


@functools.lru_cache(16)
def _light_table(points: CodePoints, top: int) -> NDArray[np.float32]:
    values = np.arange(top + 1)
    signal = values / top if points.full_range else ((values * 256 / (top + 1) - 16) / 219).clip(0, 1)
    return _CURVES.get(points.transfer, _from_srgb)(signal).astype(np.float32)


@functools.cache
def _srgb_table() -> NDArray[np.uint8]:
    """Returns the nearest level of sRGB for each of 65,536 steps of light."""
    borders = _from_srgb((np.arange(255) + 0.5) / 255)
    return np.searchsorted(borders, (np.arange(_MAX_16_BITS + 1) + 0.5) / _MAX_16_BITS).astype(np.uint8)


@functools.cache
def _to_xyz(gamut: int) -> _Floats:
    *colours, white = (np.array([x, y, 1 - x - y]) for x, y in _PRIMARIES[gamut])
    columns = np.stack(colours, 1)
    return columns * np.linalg.solve(columns, white / white[1])


@functools.cache
def _gamut_matrix(gamut: int) -> NDArray[np.float32]:
    """Returns the matrix from those primaries to sRGB's. It adapts their white to sRGB's too."""
    source, target = _BRADFORD @ _to_xyz(gamut), _BRADFORD @ _to_xyz(_BT709)
    return np.linalg.solve(target, source * (target.sum(1) / source.sum(1))[:, None]).astype(np.float32)


def declared_points(image: Any) -> CodePoints | None:
    """Returns the code points that decide the image's colours, if any do. Call this before the image is decoded."""
    # A PNG's chunk overrides any ICC profile.
    if image.format == "PNG" and image.tile:
        image.fp.seek(0)
        if chunk := _PNG_CHUNK.search(image.fp.read(image.tile[0][2])):
            return CodePoints(ord(chunk[1]), ord(chunk[2]), chunk[3] != b"\0")
    # A profile's own curves are right for anything but HDR, so only then do its code points count.
    if profile := image.info.get("icc_profile"):
        tag = _ICC_TAG.search(profile)
        return points if tag and (points := CodePoints(ord(tag[1]), ord(tag[2]))).is_hdr else None
    box = image.info.get("nclx_profile")
    if image.format == "AVIF" and image.tile:
        # libheif refuses some AVIF files that Pillow reads. Those are taken as sRGB.
        with suppress(ValueError, EOFError, SyntaxError, RuntimeError):
            box = _as_heif(image).info.get("nclx_profile")
    return CodePoints(box["color_primaries"], box["transfer_characteristics"]) if box else None


def colours_by_points(image: Image.Image, points: CodePoints) -> Image.Image:
    """Returns the colours in sRGB, from all the bits that the file has. Call this before the image is decoded."""
    values = _deep_values(image)
    if values is None:
        values = np.asarray(image.convert("RGB"))
    return in_srgb(np.dstack([values] * 3) if values.ndim == 2 else values[..., :3], points)


def _deep_values(image: Any) -> NDArray[np.uint16] | None:
    """Returns 16-bit values, if it has them. Pillow's 8 bits would put a pure HDR colour out by tens of levels."""
    if image.format == "HEIF":
        values = np.array(_as_heif(image))
        # Two channels are grey and alpha.
        if values.ndim == 3 and values.shape[2] == 2:
            values = values[..., 0]
        return values if values.dtype == np.uint16 else None
    if image.format == "AVIF":
        image.fp.seek(0)
        values = first_frame(image.fp.read(), "mov")
        # Of an image that is stored in tiles, FFmpeg gives only one tile.
        return values if values.shape[1::-1] == image.size else None
    return values_of(image).astype(np.uint16) if image.format == "PNG" and is_deep(image) else None


def _as_heif(image: Any) -> Any:
    """Reads the boxes of HEIC or AVIF, which share a container."""
    import pi_heif

    image.fp.seek(0)
    return pi_heif.open_heif(io.BytesIO(image.fp.read()), convert_hdr_to_8bit=False)
