"""The pictures that go into the page of diagnose.py. test_report_in_browser.py tests what comes out of it."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from tests.support.diagnoses import diagnosis, grey
from training.report.diagnosis import LeakExample, Match, Neighbour, write_diagnosis


def page_of(**changes):
    write_diagnosis(file := io.BytesIO(), diagnosis(**changes))
    return file.getvalue()


def pictures_in(page):
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(rb'src="data:.*?,(.*?)"', page)]


def test_a_real_is_stored_once_however_many_fakes_it_is_near():
    matches = [Match(n, None, grey(n), False, [Neighbour("a.png", grey(200), False, 1)]) for n in range(3)]
    stored = pictures_in(page_of(matches=matches, some_reals=[grey(200), grey(200, (8, 32))]))
    assert [(each.getpixel((0, 0)), each.width) for each in stored] == [(0, 16), (200, 16), (1, 16), (2, 16), (200, 8)]


@pytest.mark.parametrize("shape", [(32, 32), (16, 32, 3)], ids=["grey", "wide"])
def test_small_images_keep_their_pixels(shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    (stored,) = pictures_in(page_of(some_fakes=[Image.fromarray(pixels)]))
    assert np.array_equal(stored, pixels)


def test_what_is_transparent_shows_a_chequerboard_and_not_its_hidden_colour():
    (stored,) = pictures_in(page_of(some_fakes=[Image.new("RGBA", (16, 16), (255, 0, 0, 0))]))
    assert {colour for _, colour in stored.getcolors()} == {(255, 255, 255), (204, 204, 204)}


@pytest.mark.thorough
def test_the_most_pictures_of_noise_with_the_longest_names_fit_fifteen_megabytes():
    random, name = np.random.default_rng(0), "\udcff" * 255

    def noise():
        return Image.fromarray(random.integers(2, size=(128, 128), dtype=np.uint8) * 255)

    page = page_of(
        matches=[
            Match(n, name, noise(), True, [Neighbour(name, noise(), False, 1) for _ in "abcd"]) for n in range(256)
        ],
        leaks=[LeakExample(n, noise(), "turned", name, noise()) for n in range(16)],
        some_fakes=[noise() for _ in range(64)],
        some_reals=[noise() for _ in range(64)],
    )
    assert len(pictures_in(page)) == 256 * 5 + 16 * 2 + 64 * 2 and len(page) < 15e6
