"""What every kind of source is turned into: a stream of items, each of which is one image that can be opened."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from training.data.labels import Label


class Item(NamedTuple):
    name: str
    # This may be called in any thread.
    open: Callable[[], AbstractContextManager[Image.Image]]
    label: Label | None = None
    is_video_frame: bool = False


@dataclass(frozen=True)
class Source:
    # The count is an estimate if there are videos.
    count: int
    # Each call starts from the first item again.
    items: Callable[[], Iterator[Item]]
    # This yields enough of the items to tell what all are like, such as one frame of each video.
    headers: Callable[[], Iterator[Item]] | None = None
    labelled: bool = False
    class_names: Sequence[str] = ()
    notes: Sequence[str] = ()
