"""Turns a decoded frame of a video into the picture that a player shows."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from training.data.colours import CodePoints, in_srgb
from training.data.frames import converted, deep_colours

# FFmpeg cannot bring these to RGB. They are listed by their code points.
_UNKNOWN_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "a matrix that follows from its primaries",
    13: "a matrix that follows from its primaries",
    14: "ICtCp",
    15: "Dolby Vision's IPT",
    16: "YCgCo",
    17: "YCgCo",
}
_UNSPECIFIED = 2
_PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # by FFmpeg's field order


class Decoded(NamedTuple):
    frame: Any
    alpha: Any = None  # a frame with the transparency, if there is any. It may be the same one.
    is_damaged: bool = False


class Manner(NamedTuple):
    """What the container says of all the frames."""

    stretch: float  # the width of a pixel, for a height of 1
    parity: str | None  # the first field, if the frames are interlaced without saying so themselves
    is_avi: bool


def manner_of(stream: Any, kind: str) -> Manner:
    context = stream.codec_context
    # Some codecs for capture and editing, such as HuffYUV, have no flag for it. PyAV tells the order from version 18.
    order = getattr(context, "field_order", 0) if context.codec.intra_only else 0
    return Manner(float(stream.sample_aspect_ratio or 1), _PARITIES.get(order), kind == "avi")


def check_colours(frame: Any) -> None:
    """Raises if the frame's colours cannot be converted."""
    kind = _UNKNOWN_MATRICES.get(frame.colorspace)
    if frame.color_trc == _UNSPECIFIED and "DOVI_RPU_BUFFER" in _side_data(frame):
        kind = "Dolby Vision alone"
    if kind:
        raise ValueError(f"its colours are stored as {kind}. Export it as SDR, HLG or HDR10")


def has_alpha(frame: Any) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def shown(decoded: Decoded, before: Decoded | None, after: Decoded | None, manner: Manner) -> Image.Image:
    """Returns RGB or RGBA. The frames before and after it help to deinterlace it."""
    frame, alpha, _ = decoded
    points = CodePoints(frame.color_primaries, frame.color_trc)
    side_data = _side_data(frame)
    if parity := "auto" if frame.interlaced_frame else manner.parity:
        frame = _deinterlaced(frame, before and before.frame, after and after.frame, parity)
        alpha = frame if alpha is decoded.frame else alpha
    width = round(frame.width * manner.stretch)
    follows_profile = "ICC_PROFILE" in side_data and not points.is_hdr
    if points.is_srgb or follows_profile:
        image = converted(frame, "rgb24", width).to_image()
    else:
        image = in_srgb(deep_colours(frame, width), points)
    if alpha is not None:
        opacity = converted(alpha, "rgba", width).to_ndarray()[..., 3]
        # Screen recorders write AVI with 32 bits a pixel, and leave the last 8 at zero.
        is_padding = manner.is_avi and not opacity.any() and np.asarray(image).any()
        if not is_padding and opacity.min() < 255:
            image.putalpha(Image.fromarray(opacity))
    if "DISPLAYMATRIX" in side_data:
        image = _placed(image, bytes(side_data["DISPLAYMATRIX"]))
    if follows_profile:
        image.info["icc_profile"] = bytes(side_data["ICC_PROFILE"])
    return image


def _side_data(frame: Any) -> dict[str, Any]:
    """Before PyAV 18.1, a frame's own `side_data` keeps the frame in memory until the garbage is collected."""
    from av.sidedata.sidedata import SideDataContainer

    entries: Any = SideDataContainer(frame)  # type: ignore[call-arg]
    return {entries[number].type.name: entries[number] for number in range(len(entries))}


def _placed(image: Image.Image, matrix: bytes) -> Image.Image:
    """Applies a display matrix, which takes (x, y) to (a x + c y, b x + d y): any mirroring, and then a turn."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if a * d < b * c:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        a, b = -a, -b
    return image.rotate(round(-math.degrees(math.atan2(b, a))), Image.Resampling.BICUBIC, expand=True)


def _deinterlaced(frame: Any, before: Any, after: Any, parity: str) -> Any:
    """Returns the frame at the time of its first field. Only the frames that are taken pass through the filter."""
    from av.filter import Graph

    def layout(one: Any) -> str:
        return (
            f"video_size={one.width}x{one.height}:pix_fmt={one.format.name}:time_base=1/25:"
            f"colorspace={one.colorspace}:range={one.color_range}"
        )

    earlier, later = ([one] if one and layout(one) == layout(frame) else [] for one in (before, after))
    graph = Graph()
    graph.threads = 1
    bwdif = graph.add("bwdif", mode="send_frame", parity=parity)
    graph.link_nodes(graph.add("buffer", layout(frame)), bwdif, graph.add("buffersink")).configure()
    for one in *earlier, frame, *later, None:
        graph.vpush(one)
    return [graph.vpull() for _ in range(len(earlier) + 1)][-1]
