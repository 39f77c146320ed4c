"""Writes a page as one self-contained HTML file, and makes the pictures that go into it."""

import base64
import functools
import hashlib
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from dnnlib.files import atomic_write
from training.rundir.codec import Json

REALS = "reals.png"
AUGMENTED_REALS = "reals_augmented.png"

# An image's width and height.
Size = tuple[int, int]

_SHARED_SCRIPTS = ("elements.js", "scales.js", "chart.js", "findings.js")

# These two limits keep a page's pictures, with the two of reals, under 9.1 MB in base64.
_MAX_FAKE_GRIDS = 32
_MAX_THUMBNAIL_BYTES = 200_000

_MAX_SIDE = 768
# Up to this side, even a picture of noise fits the limit as a PNG.
_MAX_LOSSLESS_SIDE = 256
# The sides and JPEG qualities that a single image goes through until it fits. Even noise fits 3 kB at the last.
_REDUCTIONS = ((256, 88), (256, 70), (192, 70), (128, 70), (96, 60), (64, 50))


def write_page(path: Path, template: str, scripts: tuple[str, ...], data: Json, pictures: Mapping[str, bytes]) -> None:
    """Replaces the file in one step, so that a browser never loads half a page."""
    with atomic_write(path) as file:
        stream_page(file, template, scripts, data, pictures)


def stream_page(
    file: BinaryIO, template: str, scripts: tuple[str, ...], data: Json, pictures: Mapping[str, bytes]
) -> None:
    """Writes the page. `pictures` maps element ids to data URLs. The ids are not escaped, so they must be safe."""
    head, tail = _frame(template, scripts)
    # With every "<" escaped, a name from the user cannot close the script element that holds the JSON.
    text = json.dumps(data, allow_nan=False).replace("<", "\\u003c")
    file.writelines((head, b'<script type="application/json" id="run">', text.encode(), b"</script>\n"))
    # The pictures stay out of the JSON, since encoding them there would take longer than the rest of the page.
    for name, url in pictures.items():
        file.writelines((f'<template id="{name}"><img src="'.encode(), url, b'"></template>\n'))
    file.write(tail)


@functools.cache
def _frame(template: str, scripts: tuple[str, ...]) -> tuple[bytes, bytes]:
    """Returns the page before and after its data. Its security policy admits no script or style but its own."""

    def asset(name: str) -> str:
        return (resources.files("training.report") / "assets" / name).read_text(encoding="utf-8")

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style = asset("page.css")
    script = "\n".join(map(asset, (*_SHARED_SCRIPTS, *scripts)))
    policy = (
        f"default-src 'none'; img-src data:; style-src {source(style)}; script-src {source(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    parts = {"policy": policy, "style": style, "script": script}
    head, tail = re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], asset(template)).split("<!-- run -->")
    return head.encode(), tail.encode()


class Grids:
    """The thumbnails of a run's sample grids: at most `most` of fakes, and the reals. Each is made only once."""

    def __init__(self, folder: Path, most: int = _MAX_FAKE_GRIDS) -> None:
        self._most = most
        self._folder = folder
        self._cache: dict[str, tuple[tuple[int, ...], bytes]] = {}
        self._dropped: set[str] = set()

    def thumbnails(self, files: Collection[str], size: Size, favourites: Collection[float]) -> dict[str, bytes]:
        """Returns data URLs by file name, the fakes in order. Grids at a kimg in `favourites` are never thinned out."""
        fakes = sorted((kimg, name != "fakes_init.png", name) for name in files if (kimg := grid_kimg(name)) >= 0)
        candidates = [(kimg, name) for kimg, _, name in fakes if name not in self._dropped or kimg in favourites]
        names = [*self._thin(candidates, favourites), REALS, AUGMENTED_REALS]
        versions = {name: version for name in names if (version := self._version(name, size))}
        self._cache = {name: entry for name, entry in self._cache.items() if entry[0] == versions.get(name)}
        new = [name for name in versions if name not in self._cache]
        # A continued run needs all of its thumbnails at once, so they are made in parallel.
        with ThreadPoolExecutor(4) as pool:
            for name, url in zip(new, pool.map(lambda n: _thumbnail(self._folder / n, size), new), strict=True):
                self._cache[name] = versions[name], url
        return {name: url for name in versions if (url := self._cache[name][1])}

    def _thin(self, grids: list[tuple[float, str]], favourites: Collection[float]) -> list[str]:
        """Drops the grids that leave the smallest gaps, in the square root of kimg, as early grids differ the most."""

        def worth(place: int) -> tuple[bool, float]:
            before, own, after = (kimg for kimg, _ in grids[place - 1 : place + 2])
            return own in favourites, math.sqrt(after) - math.sqrt(before)

        while len(grids) > self._most:
            _, name = grids.pop(min(range(1, len(grids) - 1), key=worth))
            self._dropped.add(name)
        return [name for _, name in grids]

    def _version(self, name: str, size: Size) -> tuple[int, ...] | None:
        """Returns numbers that change whenever the thumbnail would."""
        version = file_version(self._folder / name)
        return version and (*version, *size)


class Album:
    """A page's single images. Equal ones are stored once, however often they are shown."""

    def __init__(self) -> None:
        self._pictures: dict[str, Image.Image] = {}

    def add(self, picture: Image.Image) -> Json:
        """Returns the id and the size by which a script shows the picture."""
        digest = hashlib.sha256(f"{picture.mode} {picture.size}".encode() + picture.tobytes()).hexdigest()[:16]
        self._pictures[digest] = picture
        return {"id": digest, "width": picture.width, "height": picture.height}

    def urls(self, total_bytes: int) -> dict[str, bytes]:
        """Returns data URLs by id. Each picture is reduced as far as it takes to fit an equal share of the bytes."""
        return {name: _fitted(each, total_bytes // len(self._pictures)) for name, each in self._pictures.items()}


def file_version(path: Path) -> tuple[int, ...] | None:
    """Returns numbers that change whenever the file does, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def grid_kimg(name: str) -> float:
    """Returns the kimg in the name of a sample grid of fakes, or NaN for any other file."""
    match = re.fullmatch(r"fakes(?:_init|([0-9]+(?:\.[0-9]{3})?))\.png", name)
    return float(match[1] or 0) if match else math.nan


def _thumbnail(path: Path, size: Size) -> bytes:
    """Returns a thumbnail as a data URL, or b"" if the file is not a picture."""
    try:
        with Image.open(path, formats=["PNG"]) as grid:
            picture = _opaque(_corner(grid, size))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return b""
    if max(picture.size) <= _MAX_LOSSLESS_SIDE:
        return _url("png", _encode(picture, "PNG"))
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE), Image.Resampling.LANCZOS)
    for quality in (85, 70, 50, 30, 10):
        data = _encode(picture, "JPEG", quality=quality)
        if len(data) <= _MAX_THUMBNAIL_BYTES:
            break
    return _url("jpeg", data)


def _fitted(picture: Image.Image, limit: int) -> bytes:
    """Returns a data URL of a picture in at most `limit` bytes, without loss if that fits."""
    picture = _opaque(picture)
    # PNG is slow and seldom halves a photograph, so it is not tried on a picture that is far too large.
    raw_bytes = picture.width * picture.height * len(picture.getbands())
    if raw_bytes <= 2 * limit and len(data := _encode(picture, "PNG")) <= limit:
        return _url("png", data)
    for side, quality in _REDUCTIONS:
        reduced = picture.copy()
        reduced.thumbnail((side, side), Image.Resampling.LANCZOS)
        if len(data := _encode(reduced, "JPEG", quality=quality, optimize=True)) <= limit:
            break
    return _url("jpeg", data)


def cells_shown(size: Size) -> tuple[int, int]:
    """Returns the columns and rows of a grid that a page shows: from 8 by 8 at 64 px to 2 by 2 at 1024 px."""
    mean = math.sqrt(math.prod(size))
    extent = mean * min(max(round(68 / math.sqrt(mean)), 1), 8)
    columns, rows = (max(round(extent / side), 1) for side in size)
    return columns, rows


def _corner(grid: Image.Image, size: Size) -> Image.Image:
    """Crops a grid to a few samples. If their size is unknown, all stay."""
    if not all(size):
        return grid
    width, height = (side * cells for side, cells in zip(size, cells_shown(size), strict=True))
    return grid.crop((0, 0, min(width, grid.width), min(height, grid.height)))


def _opaque(picture: Image.Image) -> Image.Image:
    return _on_checks(picture) if picture.mode == "RGBA" else picture.convert("L" if picture.mode == "L" else "RGB")


def _on_checks(picture: Image.Image) -> Image.Image:
    """Lays a picture with transparency on a chequerboard, as image editors show it."""
    squares = Image.frombytes("L", (2, 2), bytes([255, 204, 204, 255]))
    step = max(max(picture.size) // 64, 2)
    board = Image.new("RGB", picture.size)
    tile = squares.resize((2 * step, 2 * step), Image.Resampling.NEAREST)
    for left, top in itertools.product(range(0, board.width, 2 * step), range(0, board.height, 2 * step)):
        board.paste(tile, (left, top))
    board.paste(picture, mask=picture)
    return board


def _url(kind: str, data: bytes) -> bytes:
    return f"data:image/{kind};base64,".encode() + base64.b64encode(data)


def _encode(picture: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
