"""Writes pictures as PNG, singly or in grids, and frames as mp4 or GIF."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from dnnlib.errors import InputError, ReportedError
from training.config.sizes import spell_size
from training.data.frames import converted
from training.data.images import on_background
from training.inference.outputs import output_file

DEFAULT_FPS = 25

_SAVING_THREADS = 4
_MAX_GRID_PIXELS = 1 << 28
# A GIF counts time in hundredths of a second, and browsers ignore a delay of only one.
_MAX_GIF_FPS = 50
# Pillow holds all the frames of a GIF in memory while it writes them.
_MAX_GIF_PIXELS = 1 << 30
# This is FFmpeg's number for the colour space. Players guess wrongly unless the file names it.
_BT_601 = 6


def save_png(image: Image.Image, path: Path) -> None:
    with output_file(path) as file:
        image.save(file, "PNG")


@contextmanager
def background_saver() -> Iterator[Callable[[Image.Image, Path], None]]:
    """Yields a `save_png` that works in the background, since a card draws far faster than a core compresses."""
    pending: collections.deque[Future[None]] = collections.deque()

    def save(image: Image.Image, path: Path) -> None:
        pending.append(pool.submit(save_png, image, path))
        if len(pending) > 2 * _SAVING_THREADS:
            pending.popleft().result()

    with ThreadPoolExecutor(_SAVING_THREADS) as pool:
        yield save
    for future in pending:
        future.result()


class ImageGrid:
    """A grid of pictures of one size. Its empty cells are black, or transparent if the pictures have alpha."""

    def __init__(self, rows: int, columns: int, size: tuple[int, int], mode: str) -> None:
        if rows * columns * math.prod(size) > _MAX_GRID_PIXELS:
            raise InputError(
                f"A grid of {rows:,} x {columns:,} images of {spell_size(*size)} px is over the limit of "
                f"{_MAX_GRID_PIXELS // 10**6} megapixels. Use fewer seeds."
            )
        self.image = Image.new(mode, (columns * size[0], rows * size[1]))
        self._size = size

    def put(self, picture: Image.Image, row: int, column: int) -> None:
        self.image.paste(picture, (column * self._size[0], row * self._size[1]))


def tiled(pictures: Iterator[Image.Image], rows: int, columns: int) -> Iterator[Image.Image]:
    """Yields a grid of each `rows * columns` pictures, which fill it row by row."""
    for first in pictures:
        grid = ImageGrid(rows, columns, first.size, first.mode)
        for place, picture in enumerate([first, *itertools.islice(pictures, rows * columns - 1)]):
            grid.put(picture, *divmod(place, columns))
        yield grid.image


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


def write_video(path: Path, frames: Iterable[Image.Image], fps: float = DEFAULT_FPS) -> None:
    """Writes a GIF or an mp4, by the extension. Any transparency is laid on white."""
    write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
    write(path, map(on_background, frames), fps)


def _write_mp4(path: Path, frames: Iterable[Image.Image], fps: float) -> None:
    # This import takes 0.1 s, which only a command that writes an mp4 should spend.
    import av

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
