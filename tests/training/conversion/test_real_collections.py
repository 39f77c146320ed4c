"""Folders as people really have them: thumbnails, phones' pictures, videos, several sources and deep images."""

import gc
import json
import os
import shutil
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dnnlib.errors import InputError
from tests.support import REFERENCE
from tests.support.commands import assert_refused, eventually, inputs_for
from tests.support.datasets import labels_of, photo, put, save, sources_of, written
from tests.support.pictures import png_file
from training.conversion.videos import frames
from training.data.archive import Archive
from training.data.dataset import open_dataset
from training.inference.media import write_video


@pytest.fixture
def messy(tool):
    for copy in range(7):
        save(photo(0), f"in/beach ({copy}).png")
    for copy, quality in enumerate((60, 90)):
        save(photo(0), f"in/beach mail {copy}.jpg", quality=quality)
    save(photo(0).resize((192, 128), Image.Resampling.LANCZOS), "in/beach original.png")
    for number in range(1, 6):
        save(photo(number, (24, 16)), f"in/thumbs/{number}.jpg")
    shutil.copy(REFERENCE / "phone.heic", "in/phone.HEIC")
    save(photo(7), "in/web.avif")
    write_video(Path("in/clip.mp4"), [photo(10 + frame // 10) for frame in range(30)], 10)


def test_a_messy_folder_gives_the_right_dataset_and_says_what_it_did(tool, messy):
    result = tool("--dedupe --min_size 32 --fps 1 --transform center-crop --resolution 48x32")
    images, listing = written(result)
    stills = [f"clip.mp4#t={second}.000" for second in range(3)]
    assert sources_of(listing) == ["beach original.png", *stills, "phone.HEIC", "web.avif"]
    for image, number in zip(images, (0, 10, 11, 12, 6, 7), strict=True):
        assert np.abs(image - np.asarray(photo(number, (48, 32)))).mean() < 5
    for words in ("Left out 9 duplicates", "Left out 5 images under 32 px", "3 frames from 1 video", "6 images, 48x32"):
        assert words in result.stdout
    assert Image.open("out-contact-sheet.png").width > 128


def test_a_dry_run_reports_copies_enlargements_and_videos_and_writes_nothing(tool, messy):
    said = tool("--dry-run --resolution 48x32").stdout
    for words in (
        "Found 9 duplicates",
        "Enlarged 5 images: thumbs/1.jpg",
        "Ignored 1 video",
        "Would write out.zip: 17",
    ):
        assert words in said
    assert os.listdir() == ["in"]


def test_a_new_run_does_not_pass_over_heic_files_in_silence(tool, three):
    shutil.copy(REFERENCE / "phone.heic", "in/a.heic")
    assert len(inputs_for("--data in --dry-run --subset 3").dataset) == 3
    shutil.copy(REFERENCE / "phone.heic", "in/d.HEIC")
    with pytest.raises(InputError, match=r"leave out its 1 HEIC file: d\.HEIC"):
        inputs_for("--data in --dry-run --subset 3")
    assert len(open_dataset(Path("in"))) == 3  # as a run that has begun opens it


def test_every_source_is_used_and_may_be_a_class(tool):
    for number, name in enumerate(["cats/a.png", "dogs/a.png", "dogs/b.png"]):
        save(photo(number, (8, 8)), name)
    _, listing = written(tool("--source dogs --source cats --labels-from-folders"))
    assert (sources_of(listing), labels_of(listing)) == (["dogs/a.png", "dogs/b.png", "cats/a.png"], [1, 1, 0])
    assert_refused(tool("--source dogs --source ./dogs --dest b.zip"), "twice")


@pytest.mark.parametrize(
    ("flags", "margin"), [("", [255] * 3), ("--background black", [0] * 3), ("--alpha", [255] * 3 + [0])]
)
def test_padding_keeps_the_whole_picture(tool, flags, margin):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)
    save(pixels, "in/a.png")
    assert tool(f"--transform pad --resolution 16 {flags}").returncode == 0
    image = open_dataset(Path("out.zip"), alpha="--alpha" in flags).read([0])[0].transpose(1, 2, 0)
    assert np.array_equal(image[4:12, :, :3], pixels) and (image[:4] == margin).all() and (image[12:] == margin).all()


def test_quoted_classes_are_taken_and_empty_ones_are_named_when_converting_and_training(tool, three):
    Path("in/dataset.json").write_text(json.dumps({"labels": [["a.png", "1"], ["b.png", "2"], ["c.png", 7]]}))
    result = tool()
    assert labels_of(written(result)[1]) == [1, 2, 7] and "0, 3, 4, 5, 6" in result.stdout
    assert any("0, 3, 4, 5, 6" in note for note in inputs_for("--data out.zip --cond 1 --dry-run --subset 3").notes)


@pytest.mark.parametrize(
    ("name", "kind", "low", "high"),
    [
        ("tif", "f4", 300, 1400),
        ("tif", "u2", 0, 40),
        ("png", "u2", 0, 4095),
        ("tif", "f4", -1, 1),
        ("png", "rgb", 0, 4095),
    ],
)
def test_deep_images_share_one_range_which_must_be_given_where_the_usual_would_lose_them(tool, name, kind, low, high):
    whole = np.linspace(low, high, 64).reshape(8, 8)
    values = np.array([whole, (whole + low) / 2]).astype("u2" if kind == "rgb" else kind)
    for number, image in enumerate(values):
        if kind == "rgb":
            put(Path(f"in/{number}.png"), png_file(np.dstack([image] * 3), 16, 2))
        else:
            save(image, f"in/{number}.{name}")
    assert_refused(tool(), f"--range {low}:{high}")
    with pytest.raises(InputError, match=f"--range {low}:{high}"):
        inputs_for("--data in --dry-run --subset 2")
    for dest, flag in ("a.zip", "auto"), ("b.zip", f"{low}:{high}"):
        images, listing = written(tool(f"--range={flag} --dest {dest}"), dest)
        assert np.abs(images[..., 0] - 255 * (values.astype(float) - low) / (high - low)).max() <= 0.51
        assert listing["range"] == [low, high]


def test_deflate64_is_named_once(tool, three):
    data = bytearray(Path(shutil.make_archive("in", "zip", "in")).read_bytes())
    for member in zipfile.ZipFile("in.zip").infolist():
        struct.pack_into("<H", data, member.header_offset + 8, 9)
        struct.pack_into("<H", data, data.rindex(member.filename.encode()) - 36, 9)
    Path("in.zip").write_bytes(data)
    result = tool("--source in.zip")
    assert_refused(result, "Deflate64")
    assert result.stderr.count("\n") == 1 and "--skip-bad" not in result.stderr


@pytest.mark.parametrize("flags", ["--labels-from-folders", "--labels labels.csv"])
def test_sources_of_one_name_are_told_apart(tool, flags):
    for number, folder in enumerate("ab"):
        save(photo(number, (8, 8)), f"{folder}/imgs/0.png")
    Path("labels.csv").write_text("/data/b/imgs/0.png,y\na/imgs/0.png,x\n")
    _, listing = written(tool(f"--source a/imgs --source b/imgs {flags}"))
    assert (sources_of(listing), labels_of(listing)) == (["a/imgs/0.png", "b/imgs/0.png"], [0, 1])


def test_a_contact_sheet_is_not_trained_on(tool, three):
    assert tool("--dest both/a").returncode == tool("--dest both/b").returncode == 0
    assert len(open_dataset(Path("both"))) == 6


def test_a_16_bit_ppm_has_a_range_too(tool):
    values = np.arange(192).reshape(8, 8, 3) % 41
    put(Path("in/a.ppm"), b"P6 8 8 65535\n" + values.astype(">u2").tobytes())
    assert_refused(tool(), "--range 0:40")
    assert np.abs(written(tool("--range auto"))[0][0] - values * 255 / 40).max() <= 0.51


def test_reading_and_writing_videos_leaves_no_threads_that_could_hang_a_fork(tool):
    def threads():
        gc.collect()
        return set(os.listdir("/proc/self/task"))

    def convert():
        before = threads()
        write_video(Path("clip.mp4"), [photo(0)] * 3)
        assert len(list(frames("clip.mp4", Archive(Path()).open, 25))) == 3
        return eventually(lambda: threads() <= before, 10)

    with ThreadPoolExecutor(1) as fresh:  # PyAV keeps them for each thread.
        assert fresh.submit(convert).result()
