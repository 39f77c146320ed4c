"""A sheet of some of a dataset's images, evenly spread, each with the name of its source."""

import math
from pathlib import Path

from PIL import Image, ImageDraw

from dnnlib.files import atomic_write
from dnnlib.text import printable
from training.data.images import on_background

_MAX_IMAGES = 96
_CELL_SIDE = 128
_CAPTION_HEIGHT = 16
_GAP = 6
_PAPER_COLOUR = (232, 232, 232)


class ContactSheet:
    """Keeps an even sample of images whose number is not known: whenever it has too many, it drops every other one."""

    def __init__(self) -> None:
        self._cells: list[tuple[Image.Image, str]] = []
        self._stride = 1
        self._count = 0

    def add(self, image: Image.Image, caption: str) -> None:
        if self._count % self._stride == 0:
            scale = _CELL_SIDE / max(image.size)
            size = round(scale * image.width), round(scale * image.height)
            small = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
            self._cells.append((on_background(small, (190, 190, 190)), printable(caption)))
        self._count += 1
        if len(self._cells) > 2 * _MAX_IMAGES:
            self._cells = self._cells[::2]
            self._stride *= 2

    def save(self, path: Path) -> None:
        count = min(len(self._cells), _MAX_IMAGES)
        cells = [self._cells[index * len(self._cells) // count] for index in range(count)]
        width, height = cells[0][0].width + _GAP, cells[0][0].height + _CAPTION_HEIGHT + _GAP
        columns = min(math.ceil(math.sqrt(1.4 * count * height / width)), count)
        sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(count / columns) * height + _GAP), _PAPER_COLOUR)
        draw = ImageDraw.Draw(sheet)
        for index, (image, caption) in enumerate(cells):
            row, column = divmod(index, columns)
            left, top = _GAP + column * width, _GAP + row * height
            sheet.paste(image, (left, top))
            shown = caption[-40:]
            # A long name loses its beginning, since its end says the most.
            while len(shown) > 3 and draw.textlength(shown) > image.width:
                shown = f"..{shown[3:]}"
            draw.text((left, top + image.height + 2), shown, "black")
        with atomic_write(path) as file:
            sheet.save(file, "PNG")
