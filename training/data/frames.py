"""Opens files with FFmpeg, and converts its frames between pixel formats."""

import io
from typing import IO, TYPE_CHECKING, Any

# NumPy is not imported here, so that the commands' --help stays quick.
if TYPE_CHECKING:
    from numpy.typing import NDArray


def container(file: IO[bytes], kind: str) -> Any:
    """Opens the file for reading, as the format that FFmpeg calls `kind`."""
    # PyAV takes 0.1 s to import, and most datasets do not need it.
    import av

    # A video's tags may be in any code page. PyAV tolerates that from version 19 on, and no longer has the keyword.
    lenient: Any = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(file, "r", kind, **lenient)


def converted(frame: Any, pixel_format: str, width: int | None = None) -> Any:
    """Converts a frame. Its own methods would leave threads running for good, which can hang a forked process."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter().reformat(frame, width, format=pixel_format)


def deep_colours(frame: Any, width: int | None = None) -> "NDArray[Any]":
    """Returns red, green and blue in 16 bits, [height, width, 3]."""
    return converted(frame, "rgb48le", width).to_ndarray()


def first_frame(data: bytes, kind: str) -> "NDArray[Any]":
    """Decodes a still image to 16-bit colours."""
    with container(io.BytesIO(data), kind) as file:
        return deep_colours(next(file.decode(file.streams.best("video"))))
