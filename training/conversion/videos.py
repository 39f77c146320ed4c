"""Takes frames from a video, each as a player would show it.

`frames` decodes the video and picks the frames, and notices damage and a missing end. `_draw` then turns a picked frame
into an image: deinterlaced, with square pixels, in sRGB, and upright. That is the slow part, so it runs in any thread.
"""

import functools
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
from PIL import Image

from dnnlib.errors import InputError
from training.data.archive import reading
from training.data.colours import CodePoints, in_srgb
from training.data.frames import container, converted, deep_colours

# The containers, by extension. Naming one keeps FFmpeg from taking a file for a playlist, which can name other files.
_FORMATS = {
    "mp4": "mov",
    "m4v": "mov",
    "mov": "mov",
    "mkv": "matroska",
    "webm": "matroska",
    "avi": "avi",
    "mts": "mpegts",
}
# FFmpeg's own decoders ignore WebM's transparency, so these ones are used to read it.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# A transport stream consists of packets of one of these sizes.
_TS_PACKET_BYTES = 188, 192, 204
# An AVI that was written to a pipe claims at least this many frames, since its header could not be corrected.
_AVI_UNKNOWN_FRAMES = 1 << 30
# A complete video may end this much before its header says, plus one frame.
_END_TOLERANCE_SECONDS = 0.1
# A step back in time of more than this means that another recording begins.
_RESTART_SECONDS = 1
# FFmpeg cannot convert these colour matrices to RGB. The keys are their code points in ITU-T H.273.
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
_UNSPECIFIED_TRANSFER = 2
# For each of FFmpeg's field orders, this says whether the top or the bottom field comes first.
_PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}


class Frame(NamedTuple):
    seconds: float
    # This may be called in any thread.
    draw: Callable[[], Image.Image]


class _Decoded(NamedTuple):
    frame: Any
    # This frame holds the transparency, if there is any. It may be `frame` itself.
    alpha: Any = None
    is_damaged: bool = False


class _StreamFormat(NamedTuple):
    """What the container says of all the frames."""

    # This is a pixel's width divided by its height.
    pixel_aspect: float
    # This names the first field of frames that are interlaced but do not say so themselves.
    parity: str | None
    is_avi: bool


def is_video_name(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _FORMATS


def count_frames(name: str, open_file: Callable[[str], IO[bytes]], fps: float) -> int:
    """Estimates how many frames `frames` gives. It is 1 for a video that cannot be read."""
    try:
        with reading(name), open_file(name) as file, container(file, _format(name)) as video:
            rate = min(fps, float(video.streams.video[0].guessed_rate or fps))
            return max(math.ceil(_duration(video) * rate), 1)
    except InputError:
        return 1


def frames(name: str, open_file: Callable[[str], IO[bytes]], fps: float) -> Iterator[Frame]:
    """Yields the first frame of each 1/fps of a second, as a player shows it. None comes twice.

    A damaged part gives one frame that cannot be drawn. A video that is cut short raises after its last frame.
    """
    kind = _format(name)
    with reading(name), open_file(name) as file, container(file, kind) as video:
        if not video.streams.video:
            raise ValueError("it has no pictures")
        stream = video.streams.video[0]
        stream_format = _stream_format(stream, kind)
        clock = _Clock(1 / float(stream.guessed_rate or 25))
        packets = _Packets(video, stream, kind)
        last_slot = -1
        damaged = False
        for before, decoded, after in _with_neighbours(_decode(stream, iter(packets))):
            seconds = clock.seconds(decoded.frame.time)
            if decoded.is_damaged and not damaged:
                yield Frame(seconds, _damaged)
            # The frames that follow a damaged one are built on it, up to the next key frame.
            damaged = decoded.is_damaged or (damaged and not decoded.frame.key_frame)
            # A slot is one 1/fps of a second. The millisecond allows for the rounding of time stamps.
            if not damaged and (slot := math.floor((seconds + 1e-3) * fps)) > last_slot:
                last_slot = slot
                _check_colours(decoded.frame)
                yield Frame(seconds, functools.partial(_draw, decoded, before, after, stream_format))
        packets.check_complete(file, clock.step)
        if last_slot < 0 and not damaged:
            raise ValueError("it has no pictures")


class _Clock:
    """Gives each frame's time since the first. It counts on where joined recordings each start their times again."""

    def __init__(self, step: float) -> None:
        self.step = step
        self._start: float | None = None
        self._latest = -step

    def seconds(self, stamp: float | None) -> float:
        following = self._latest + self.step
        if stamp is not None and (self._start is None or stamp - self._start < self._latest - _RESTART_SECONDS):
            self._start = stamp - following
        self._latest = following if stamp is None or self._start is None else stamp - self._start
        return self._latest


class _Packets:
    """Yields a video's packets, and checks that they reach the announced end. FFmpeg itself reports no early end."""

    def __init__(self, video: Any, stream: Any, kind: str) -> None:
        self._video = video
        self._stream = stream
        self._kind = kind
        self._end = 0.0
        self._is_cut_short = False

    def __iter__(self) -> Iterator[Any]:
        # Matroska gives one duration for all its streams, and the sound may outlast the pictures.
        for packet in self._video.demux() if self._kind == "matroska" else self._video.demux(self._stream):
            if packet.size:
                stamp = max(packet.pts or 0, packet.dts or 0)
                self._end = max(self._end, float((stamp + (packet.duration or 0)) * packet.time_base))
                # In a transport stream the flag also marks the harmless joint of two recordings.
                self._is_cut_short = packet.is_corrupt and self._kind != "mpegts"
            if packet.stream is self._stream and not (packet.size and self._is_cut_short):
                yield packet

    def check_complete(self, file: IO[bytes], step: float) -> None:
        stream = self._stream
        # A transport stream announces no length, so only a partial packet shows that it is cut short.
        if self._kind == "mpegts":
            announced = 0.0
            size = file.seek(0, os.SEEK_END)
            self._is_cut_short = all(size % each for each in _TS_PACKET_BYTES)
        elif self._kind == "matroska":
            announced = _duration(self._video)
        elif self._kind == "avi":
            # FFmpeg shortens an AVI's duration to suit the file, but keeps the header's count of frames.
            announced = float(stream.frames * stream.time_base) if stream.frames < _AVI_UNKNOWN_FRAMES else 0
        else:
            announced = float((stream.duration or 0) * stream.time_base)
        if self._end < announced - step - _END_TOLERANCE_SECONDS:
            raise EOFError(f"it is cut short, at {self._end:.1f} of {announced:.1f} seconds")
        if self._is_cut_short:
            raise EOFError("it is cut short")


def _decode(stream: Any, packets: Iterator[Any]) -> Iterator[_Decoded]:
    import av

    alpha_mode = {name.lower(): value for name, value in stream.metadata.items()}.get("alpha_mode")
    codec = _ALPHA_DECODERS.get(stream.codec_context.name) if alpha_mode == "1" else None
    # Only the transparency is taken from this decoder, since it does not know the container's colour tags.
    alpha_decoder: Any = codec and av.CodecContext.create(codec, "r")
    # Decoding several frames at once would delay one decoder's frames against the other's.
    stream.codec_context.thread_type = "SLICE" if alpha_decoder else "AUTO"
    failure = None
    for packet in packets:
        try:
            found = stream.decode(packet)
            others = alpha_decoder.decode(packet) if alpha_decoder else found
        except av.InvalidDataError as error:
            failure = error
            continue
        for frame, other in zip(found, others, strict=True):
            yield _Decoded(frame, other if _has_alpha(other) else None, frame.is_corrupt or bool(failure))
            failure = None
    if failure:
        raise failure


def _with_neighbours(decoded: Iterator[_Decoded]) -> Iterator[tuple[_Decoded | None, _Decoded, _Decoded | None]]:
    before = current = None
    for after in itertools.chain(decoded, [None]):
        if current:
            yield before, current, after
        before, current = current, after


def _damaged() -> NoReturn:
    raise ValueError("the video is damaged there")


def _duration(video: Any) -> float:
    import av

    return (video.duration or 0) / av.time_base


def _format(name: str) -> str:
    return _FORMATS[name.rpartition(".")[2].lower()]


def _stream_format(stream: Any, kind: str) -> _StreamFormat:
    context = stream.codec_context
    # Some codecs for capture and editing, such as HuffYUV, do not mark their frames as interlaced, so the
    # container's field order decides. PyAV reports that from version 18 on.
    order = getattr(context, "field_order", 0) if context.codec.intra_only else 0
    return _StreamFormat(float(stream.sample_aspect_ratio or 1), _PARITIES.get(order), kind == "avi")


def _check_colours(frame: Any) -> None:
    """Raises if the frame's colours cannot be converted."""
    kind = _UNKNOWN_MATRICES.get(frame.colorspace)
    if frame.color_trc == _UNSPECIFIED_TRANSFER and "DOVI_RPU_BUFFER" in _side_data(frame):
        kind = "Dolby Vision alone"
    if kind:
        raise ValueError(f"its colours are stored as {kind}. Export it as SDR, HLG or HDR10")


def _has_alpha(frame: Any) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _draw(
    decoded: _Decoded, before: _Decoded | None, after: _Decoded | None, stream_format: _StreamFormat
) -> Image.Image:
    """Returns the frame in RGB or RGBA. The frames before and after it help to deinterlace it."""
    frame, alpha, _ = decoded
    points = CodePoints(frame.color_primaries, frame.color_trc)
    side_data = _side_data(frame)
    if parity := "auto" if frame.interlaced_frame else stream_format.parity:
        frame = _deinterlaced(frame, before and before.frame, after and after.frame, parity)
        alpha = frame if alpha is decoded.frame else alpha
    width = round(frame.width * stream_format.pixel_aspect)
    follows_profile = "ICC_PROFILE" in side_data and not points.is_hdr
    if points.is_srgb or follows_profile:
        image = converted(frame, "rgb24", width).to_image()
    else:
        image = in_srgb(deep_colours(frame, width), points)
    if alpha is not None:
        opacity = converted(alpha, "rgba", width).to_ndarray()[..., 3]
        # Screen recorders write AVI with 32 bits a pixel, and leave the last 8 at zero.
        is_padding = stream_format.is_avi and not opacity.any() and np.asarray(image).any()
        if not is_padding and opacity.min() < 255:
            image.putalpha(Image.fromarray(opacity))
    if "DISPLAYMATRIX" in side_data:
        image = _oriented(image, bytes(side_data["DISPLAYMATRIX"]))
    if follows_profile:
        image.info["icc_profile"] = bytes(side_data["ICC_PROFILE"])
    return image


def _side_data(frame: Any) -> dict[str, Any]:
    """Returns the side data by type. Before PyAV 18.1, `frame.side_data` makes a cycle that keeps the frame alive."""
    from av.sidedata.sidedata import SideDataContainer

    entries: Any = SideDataContainer(frame)  # type: ignore[call-arg]
    return {entries[number].type.name: entries[number] for number in range(len(entries))}


def _oriented(image: Image.Image, matrix: bytes) -> Image.Image:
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
