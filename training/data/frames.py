"""Opens files with FFmpeg, and converts its frames between pixel formats."""

import io
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:  # The commands' --help does without NumPy.
    from numpy.typing import NDArray


def container(file: IO[bytes], kind: str) -> Any:
    import av  # This takes 0.1 s.

    # Tags come in any code page. From version 19 PyAV allows for that by itself, and has dropped the keyword.
    lenient: Any = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(file, "r", kind, **lenient)


def converted(frame: Any, pixel_format: str, width: int | None = None) -> Any:
    """Leaves no threads behind. A frame's own methods keep some for good, which can hang a forked process."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter().reformat(frame, width, format=pixel_format)


def deep_colours(frame: Any, width: int | None = None) -> "NDArray[Any]":
    """Returns red, green and blue in 16 bits, [height, width, 3]."""
    return converted(frame, "rgb48le", width).to_ndarray()


def first_frame(data: bytes, kind: str) -> "NDArray[Any]":
    """Decodes a still image to 16-bit colours."""
    with container(io.BytesIO(data), kind) as file:
        return deep_colours(next(file.decode(file.streams.best("video"))))
