"""What --dedupe takes for a copy, and what it must keep."""

import shutil
from unittest import mock

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.commands import assert_refused
from tests.support.datasets import photo, save, sources_of, written
from training.conversion.copies import Signatures, signature_of


def test_among_many_images_every_copy_is_found_and_nothing_else():
    signatures = Signatures()
    images = [photo(number) for number in range(500)]
    images += [image.resize((48, 32)) for image in images[:100]]
    for place, image in enumerate(images):
        signatures.add(place, signature_of(image, None))
    copies = signatures.copies(lambda places: [(place, images[place]) for place in places])
    assert {place: copy.original for place, copy in copies.items()} == {500 + n: n for n in range(100)}


def sprite(side, eye, eye_side):
    image = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(image).ellipse((12, 6, 52, 46), (240, 180, 120), "black")
    ImageDraw.Draw(image).rectangle((20, 44, 44, 62), (200, 20, 20), "black")
    image = image.resize((side, side), Image.Resampling.NEAREST)
    image.paste(eye, (side // 2, side // 3, side // 2 + eye_side, side // 3 + eye_side))
    return image


@pytest.mark.parametrize(("side", "eye_side", "kind"), [(64, 1, "png"), (64, 2, "jpg"), (1024, 3, "png")])
def test_sprites_that_differ_in_an_eye_stay_and_the_copy_of_each_goes(tool, side, eye_side, kind):
    eyes = ["black", "blue", "green", "white"]
    for eye in eyes:
        save(sprite(side, eye, eye_side), f"in/{eye}.{kind}", quality=90)
    save(sprite(side, "white", eye_side), "in/white2.jpg", quality=80)
    shutil.copy(f"in/green.{kind}", f"in/green2.{kind}")
    assert "Found 2 duplicates, 1 exact and 1 near" in tool("--dry-run --resolution 8").stdout
    assert sources_of(written(tool("--dedupe --resolution 8"))[1]) == [f"{eye}.{kind}" for eye in eyes]


@pytest.mark.parametrize("colour", ["white", "black"])
def test_glyphs_that_differ_only_in_alpha_stay_and_invisible_colours_do_not_count(tool, colour):
    def glyph(letter, hidden):
        mask = Image.new("L", (64, 64))
        ImageDraw.Draw(mask).text((32, 32), letter, 255, ImageFont.load_default(48), "mm")
        image = Image.new("RGB", (64, 64), hidden)
        image.paste(colour, mask=mask.point(lambda value: 255 * bool(value)))
        image.putalpha(mask)
        return image

    for letter in "CGOQ":
        save(glyph(letter, colour), f"in/{letter}.png")
    save(glyph("O", "red"), "in/O2.png")
    assert sources_of(written(tool("--alpha --dedupe --resolution 8"))[1]) == [f"{letter}.png" for letter in "CGOQ"]


def test_without_room_to_compare_copies_only_dedupe_fails(tool):
    save(photo(0), "in/a.png")
    save(photo(0), "in/b.jpg")
    with mock.patch("tempfile.tempdir", "absent"):
        assert_refused(tool("--dedupe"), "Set TMPDIR", status=1)
        result = tool()
    assert len(written(result)[0]) == 2 and "Set TMPDIR" in result.stdout


def test_thumbnails_that_are_copies_need_no_resolution(tool):
    for side in 128, 64, 32:
        save(photo(0, (128, 128)).resize((side, side)), f"in/{side}.png")
    assert "Found 2 duplicates" in tool("--dry-run").stderr
    assert sources_of(written(tool("--dedupe"))[1]) == ["128.png"]
