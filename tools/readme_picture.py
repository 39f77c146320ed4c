"""Redraws the README's clothes from a run of its first command: the top left of each of the run's sample grids."""

from pathlib import Path

import click
from PIL import Image, ImageDraw, ImageFont

from dnnlib.version import SOURCE_ROOT

_CORNER = (0, 0, 7 * 32, 5 * 32)
_ZOOM = 2
_GAP = 16
_CAPTION = 30


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(run: Path) -> None:
    width, height = (_ZOOM * side for side in _CORNER[2:])
    picture = Image.new("L", (2 * width + _GAP, height + _CAPTION), "white")
    draw = ImageDraw.Draw(picture)
    for place, (caption, grid) in enumerate([("Real", run / "reals.png"), ("Generated", max(run.glob("fakes0*.png")))]):
        left = place * (width + _GAP)
        corner = Image.open(grid).crop(_CORNER)
        picture.paste(corner.resize((width, height), Image.Resampling.BICUBIC), (left, _CAPTION))
        draw.text((left + width // 2, _CAPTION // 2), caption, "black", ImageFont.load_default(18), "mm")
    picture.save(SOURCE_ROOT / "docs/pictures/clothes.png", optimize=True)


if __name__ == "__main__":
    main()
