"""Writes frames as mp4 or as GIF."""

import itertools
import math
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

from PIL import Image

from dnnlib.errors import InputError, ReportedError
from training.commands.outputs import output_file
from training.config.sizes import spell_size
from training.data.frames import converted

FPS = 25

_MAX_GIF_FPS = 50  # A GIF counts hundredths of a second, and browsers ignore a single one.
_MAX_GIF_PIXELS = 1 << 30  # Pillow holds all the frames.
_BT_601 = 6  # FFmpeg's number for the colour space. Players guess it wrongly unless it is named.


def check_video(path: Path, frames: int, size: tuple[int, int], fps: float) -> None:
    """Refuses a video that its format cannot hold, before any of it is drawn."""
    if path.suffix.lower() != ".gif":
        return
    if fps > _MAX_GIF_FPS:
        raise InputError(f"A GIF can have {_MAX_GIF_FPS} frames a second at most. Write mp4, or lower --fps.")
    if frames > (most := _MAX_GIF_PIXELS // math.prod(size)):
        raise InputError(
            f"A GIF of {spell_size(*size)} px may have {most:,} frames, and this would have {frames:,}. "
            "Write mp4, or lower --frames."
        )


def write_video(path: Path, frames: Iterable[Image.Image], fps: float = FPS) -> None:
    """Writes a GIF or an mp4, by the extension. Any transparency is laid on white."""
    from training.data.images import on_background

    (_write_gif if path.suffix.lower() == ".gif" else _write_mp4)(path, map(on_background, frames), fps)


def _write_mp4(path: Path, frames: Iterable[Image.Image], fps: float) -> None:
    import av  # This takes 0.1 s, which --help does without.

    rest = iter(frames)
    first = next(rest)
    try:
        with output_file(path) as file, av.open(f"file:{file.name}", "w", "mp4", {"movflags": "+faststart"}) as video:
            stream = video.add_stream("h264", Fraction(fps).limit_denominator(1001), {"crf": "17"})
            encoder = stream.codec_context
            encoder.width, encoder.height = first.size
            encoder.pix_fmt = "yuv420p"
            encoder.colorspace = _BT_601
            for frame in itertools.chain([first], rest):
                video.mux(stream.encode(converted(av.VideoFrame.from_image(frame.convert("RGB")), encoder.pix_fmt)))
            video.mux(stream.encode())
    except av.FFmpegError as error:
        raise ReportedError(f"Cannot write {path}: {error.strerror}.") from None


def _write_gif(path: Path, frames: Iterable[Image.Image], fps: float) -> None:
    rest = (frame.convert("P", palette=Image.Palette.ADAPTIVE) if frame.mode == "RGB" else frame for frame in frames)
    with output_file(path) as file:
        first, *others = rest
        # Each frame begins at the nearest hundredth of a second, so that the whole keeps the rate.
        starts = [10 * round(100 * frame / fps) for frame in range(len(others) + 2)]
        durations = [end - start for start, end in itertools.pairwise(starts)]
        first.save(
            file, "GIF", save_all=True, append_images=others, duration=durations if others else durations[0], loop=0
        )
