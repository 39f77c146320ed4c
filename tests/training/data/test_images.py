"""Each kind of file gives the picture that a viewer shows, through train.py's reader and through the tool's."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from dnnlib.errors import InputError
from tests.support.pictures import SWATCHES, linear_profile, png_file, shown_png, signal_of
from training.data.dataset import open_dataset
from training.data.images import header_of, open_image, picture

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (8, 8, 3), np.uint8)
WIDE = RANDOM.integers(0, 256, (8, 16, 3), np.uint8)


def saved(image, kind, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def shown(data, **options):
    return np.asarray(picture(open_image(io.BytesIO(data)), 3, **options)).astype(int)


def orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


@pytest.mark.parametrize(
    ("colour_type", "channels", "depth"),
    [(0, 1, depth) for depth in (1, 2, 4, 8, 16)]
    + [(3, 1, depth) for depth in (1, 2, 4, 8)]
    + [(*kind, depth) for kind in [(2, 3), (4, 2), (6, 4)] for depth in (8, 16)],
)
@pytest.mark.parametrize("keyed", [False, True], ids=["plain", "tRNS"])
def test_every_kind_of_png_is_shown_as_its_specification_says(colour_type, channels, depth, keyed):
    random = np.random.default_rng(depth)
    samples = random.integers(0, 2**depth, (8, 8, channels))
    samples[0, 0] = np.maximum(samples[0, 0], 1)  # a key of 0 is the same at every depth
    chunks = {"PLTE": random.bytes(3 << depth)} if colour_type == 3 else {}
    if keyed and colour_type < 4:
        chunks["tRNS"] = random.bytes(1 << depth) if colour_type == 3 else samples[0, 0].astype(">u2").tobytes()
    data, background = png_file(samples, depth, colour_type, **chunks), (10, 200, 90)
    # Pillow keeps the high byte of 16-bit colour and alpha, which can each be a level out.
    tolerance = 0.51 if depth < 16 or colour_type == 0 else 1 if colour_type == 2 else 2
    assert np.abs(shown(data, background=background) - shown_png(data, background)).max() <= tolerance
    assert header_of(open_image(io.BytesIO(data))).grey == (colour_type in (0, 4))


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
@pytest.mark.parametrize(
    ("number", "stored"),
    [
        (2, WIDE[:, ::-1]),
        (3, WIDE[::-1, ::-1]),
        (4, WIDE[::-1]),
        (5, WIDE.swapaxes(0, 1)),
        (6, np.rot90(WIDE)),
        (7, WIDE[::-1, ::-1].swapaxes(0, 1)),
        (8, np.rot90(WIDE, -1)),
    ],
)
def test_exif_turns_the_picture_and_its_size_once(kind, options, number, stored):
    data = saved(stored, kind, exif=orientation(number), **options)
    assert np.array_equal(shown(data), WIDE)
    assert header_of(open_image(io.BytesIO(data)))[:2] == (16, 8)


@pytest.mark.parametrize(
    "options",
    [
        {"exif": b"Exif\0\0nonsense"},
        {"icc_profile": b"nonsense"},
        {"icc_profile": linear_profile("GRAY")},
        {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
    ],
    ids=["broken EXIF", "broken profile", "profile of another mode", "sRGB"],
)
def test_metadata_that_says_nothing_changes_no_pixel(options):
    assert np.array_equal(shown(saved(WIDE, "PNG", **options)), WIDE)


def test_an_editors_megabytes_of_metadata_do_no_harm():
    assert np.array_equal(shown(png_file(PIXELS, 8, 2, zTXt=b"History\0\0" + zlib.compress(bytes(3 << 20)))), PIXELS)


@pytest.mark.parametrize(("mode", "space"), [("RGB", "RGB "), ("RGBA", "RGB "), ("P", "RGB "), ("L", "GRAY")])
def test_an_embedded_profile_is_brought_to_srgb(mode, space):
    image = Image.fromarray(PIXELS // 2 + 64).convert(mode, palette=Image.Palette.ADAPTIVE)
    expected = 255 * (1.055 * (np.asarray(image.convert("RGB")) / 255) ** (1 / 2.4) - 0.055)
    assert np.abs(shown(saved(image, "PNG", icc_profile=linear_profile(space))) - expected).max() <= 1


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 16), (9, 18), (12, 16), (12, 13), (1, 8), (1, 5)])
@pytest.mark.parametrize("full_range", [True, False])
def test_code_points_in_a_png_are_brought_to_srgb_and_override_a_profile(tmp_path, primaries, transfer, full_range):
    signal = signal_of([SWATCHES] * 8, primaries, transfer)
    samples = np.round(signal * 65535 if full_range else 256 * (16 + 219 * signal)).astype(int)
    profile = b"linear\0\0" + zlib.compress(linear_profile("RGB "))
    data = png_file(samples, 16, 2, cICP=bytes([primaries, transfer, 0, full_range]), iCCP=profile)
    (tmp_path / "a.png").write_bytes(data)
    errors = np.abs(open_dataset(tmp_path).read([0])[0, :, 0].T - SWATCHES).max(1)
    is_bright = SWATCHES.max(1) == 255  # These make room for HDR's highlights.
    assert errors[~is_bright].max() <= 1 and errors[is_bright].max() <= (16 if transfer >= 16 else 1)


def test_highlights_keep_their_order_and_their_hue():
    signal = np.stack([signal_of([(255, 255, 255), (255, 128, 0)], 9, 16, gain) for gain in (1, 2, 5)])
    whites, oranges = shown(png_file((signal * 65535).astype(int), 16, 2, cICP=bytes([9, 16, 0, 1]))).swapaxes(0, 1)
    assert (np.diff(whites, axis=0) > 0).all() and np.abs(oranges[:, 1] / oranges[:, 0] - 128 / 255).max() < 0.01


@pytest.mark.parametrize("alpha", [False, True])
def test_code_points_leave_grey_grey_and_keep_transparency(alpha):
    level = round(255 * signal_of([128] * 3, 9, 18)[0])
    data = png_file([[[level, 51][: 1 + alpha]]], 8, 4 * alpha, cICP=bytes([9, 18, 0, 1]))
    assert np.abs(shown(data, background=(0, 0, 0)) - (128 * 0.2 if alpha else 128)).max() <= 1


def test_code_points_in_a_profile_decide_for_hdr():
    samples = np.round(255 * signal_of([SWATCHES[:1]], 9, 18)).astype(np.uint8)
    profile = linear_profile("RGB ") + b"cicp\0\0\0\0" + bytes([9, 18, 0, 1])
    assert np.abs(shown(saved(samples, "TIFF", icc_profile=profile)) - SWATCHES[0]).max() <= 2


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 18), (12, 13)])
def test_code_points_in_an_avif_are_brought_to_srgb(primaries, transfer):
    samples = np.round(255 * signal_of(np.full((8, 8, 3), SWATCHES[0]), primaries, transfer)).astype(np.uint8)
    data = saved(samples, "AVIF", quality=100).replace(b"nclx\0\1\0\x0d", b"nclx\0%c\0%c" % (primaries, transfer))
    assert np.abs(shown(data) - SWATCHES[0]).max() <= 4


@pytest.mark.parametrize(("kind", "options"), [("GIF", {}), ("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_an_animation_gives_its_first_frame(kind, options):
    later = [Image.fromarray(255 - PIXELS)]
    assert np.array_equal(shown(saved(PIXELS, kind, save_all=True, append_images=later, **options)), PIXELS)


def test_premultiplied_alpha_is_not_multiplied_again():
    straight, premultiplied = (struct.pack("<HHIH", 338, 3, 1, kind) for kind in (2, 1))  # TIFF's ExtraSamples
    data = saved(Image.new("RGBA", (8, 8), (102, 51, 0, 102)), "TIFF").replace(straight, premultiplied)
    assert np.abs(shown(data) - (102 + 153, 51 + 153, 153)).max() <= 1


@pytest.mark.parametrize(
    ("bits", "zero_is_black", "data"),
    [
        (12, 1, bytes.fromhex("000333cccfff")),
        (16, 0, bytes.fromhex("ffffcccc33330000")),
        (32, 1, bytes.fromhex("0000000033333333ccccccccffffffff")),
    ],
)
def test_a_deep_grey_tiff_is_scaled_as_its_tags_say(bits, zero_is_black, data):
    tags = {256: 4, 257: 1, 258: bits, 262: zero_is_black, 273: 8, 279: len(data)}  # 4x1, with the data at byte 8
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    file = b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + directory + bytes(4)
    assert shown(file)[0, :, 0].tolist() == [0, 51, 204, 255]


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (PIXELS, "BMP", PIXELS),
        (PIXELS[..., 0].astype(">u2") * 257, "TIFF", PIXELS[..., :1]),
        (PIXELS[..., 0].astype(np.float32) / 255, "TIFF", PIXELS[..., :1]),
        (Image.new("CMYK", (8, 8), (255, 0, 102, 0)), "TIFF", (0, 255, 153)),
        (Image.new("CMYK", (8, 8), (255, 0, 102, 0)), "JPEG", (0, 255, 153)),
    ],
    ids=["BMP", "16 bits", "floats", "CMYK TIFF", "CMYK JPEG"],
)
def test_other_formats_keep_their_colours(image, kind, expected):
    assert (shown(saved(image, kind)) == expected).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")  # pytest resets the module's filter
@pytest.mark.parametrize(("side", "message"), [(22_000, "cannot be read"), (23_000, "limit of 500 megapixels")])
def test_the_limit_on_pixels_is_ours_and_not_pillows(tmp_path, side, message):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(saved(PIXELS, "PNG"))
    (tmp_path / "c.png").write_bytes(png_file([[[0]]], 1, 0, size=(side, side))[:-20])
    with pytest.raises(InputError, match=f"c.png.*{message}"):
        open_dataset(tmp_path, resolution=8).read([2])
