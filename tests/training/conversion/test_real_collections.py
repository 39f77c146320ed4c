"""Folders as people really have them: copies, thumbnails, phones' pictures, videos, tables and deep images."""

import gc
import json
import os
import shutil
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from dnnlib.errors import InputError
from tests.support import REFERENCE
from tests.support.commands import assert_refused, eventually, inputs_for
from tests.support.datasets import labels_of, put, written
from tests.support.pictures import png_file
from training.conversion.copies import Signatures, signature_of
from training.conversion.videos import frames
from training.data.archive import Archive
from training.data.dataset import open_dataset
from training.inference.media import write_video


def photo(number, size=(96, 64)):
    """Soft blots of colour, the same for each number."""
    blots = np.random.default_rng(number).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)


def save(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(name, **options)


def sources_of(listing):
    return [name for _, name in listing["sources"]]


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


TABLES = {
    "plain": b"a.png,cat\nb.png,dog\nc.png,cat\n",
    "German Excel": "Datei;Klasse\r\na.png;cat\r\nb.png;dog\r\nc.png;cat\r\n;\r\n".encode("utf-8-sig"),
    "Unicode text": "file\tclass\r\nc\tcat\r\nB.PNG\tdog \r\nC:\\in\\a.png\tcat".encode("utf-16"),
    "class first": b"class,file\ncat,a.png\ndog,b.png\ncat\0,c.png\n",
    "Mac": b'sep=,\r"a.png","cat",\r"b.png","dog",\r"c.png","cat",',
    "name in the middle": b"id,filename,species\n1,a.png,cat\n2,b.png,dog\n3,c.png,cat\n",
    "pandas, shuffled": b",file,kind\n7,c.png,cat\n0,a.png,cat\n4,b.png,dog\n",
    "R": b'"file" "kind"\n"1" "a.png" "cat"\n"2" "b.png" "dog"\n"3" "c.png" "cat"\n',
    "spaces": b"a.png cat\nb.png   dog\nc.png cat\n",
    "name and path": b"a,cat,data/a.png\nb,dog,data/b.png\nc,cat,data/c.png\n",
    "one headed label": b"Pets, 2024\nsplit,image,Label\ntest,x,dog\ntest,a,cat\ntrain,b,dog\ntrain,c,cat\n",
    "absent images first": b"".join(b"%d.png;cat\n" % n for n in range(99)) + b"a.png;cat\nb.png;dog\nc.png;cat",
}


@pytest.fixture
def three(tool):
    for number, name in enumerate("abc"):
        save(photo(number, (8, 8)), f"in/{name}.png")


@pytest.mark.parametrize("table", TABLES)
def test_a_table_gives_the_same_classes_however_it_was_saved(tool, three, table):
    Path("labels.csv").write_bytes(TABLES[table])
    _, listing = written(tool("--labels labels.csv"))
    assert (labels_of(listing), listing["class_names"]) == ([0, 1, 0], ["cat", "dog"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a.png,x\nb.png,y", "does not name 1 image: in/c.png"),
        ("a.png,x\nb.png,\nc.png,y", "line 2 gives b.png no class"),
        ("a.png,1\nb.png,#DIV/0!\nc.png,0", "line 2 gives b.png no class"),
        ("a.png,x\na.png,y", "line 2 gives a.png a second class"),
        ("a.png,Cat\nb.png,cat\nc.png,cat", "differ only in case"),
        ("a.png,1\nb.png,0.5\nc.png,0", "0.5 is neither"),
        ("file,kind,age\na.png,x,1\nb.png,y,2\nc.png,x,3", "2 (kind) with 'x', 3 (age) with '1'"),
        ("a.png,x,p\nb.png,y,q\nc.png,x,p", "Give --label-column"),
        ("file,label\na.png,x\nb.png,big, red\nc.png,x", "line 3 has 3 columns, but there are 2 headings"),
        (",file,kind\n0,a.png,\n1,b.png,\n2,c.png,", "line 2 gives a.png no class"),
        ("id,file,label\n5,a.png,\n6,b.png,\n7,c.png,", "line 2 gives a.png no class"),
        ("a.png:x\nb.png:y\nc.png:x", "It begins 'a.png:x'"),
    ],
)
def test_an_ambiguous_table_is_refused_by_its_line(tool, three, text, words):
    Path("labels.csv").write_text(text)
    assert_refused(tool("--labels labels.csv"), words)


@pytest.mark.parametrize("column", ["Age", "3"])
@pytest.mark.parametrize("top", ["file label age", "3\nlabel age"], ids=["headed", "as CelebA"])
def test_a_column_is_chosen_by_its_heading_or_its_number(tool, three, top, column):
    Path("labels.txt").write_text(f"{top}\na.png x 2\nb.png y 0\nc.png x 1\n")
    assert_refused(tool("--labels labels.txt --label-column breed"), "breed", "2 (label) with 'x', 3 (age)")
    assert labels_of(written(tool(f"--labels labels.txt --label-column {column}"))[1]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("names", "text", "classes"),
    [
        ("0 1 2", ",id,label\n0,2,x\n1,0,y\n2,1,z", "y z x"),
        ("0 1 2", "n,file,kind\n0,2.png,x\n1,0.png,y\n2,1.png,z", "y z x"),
        ("0 1 2", ",kind,label\n0,p,x\n1,p,y\n2,q,z", "x y z"),
        ("01 02 03", "01 Boeing 707\n02 A300\n03 Cessna 172", "Boeing_707 A300 Cessna_172"),
        ("a my_b c", "a.png x\nmy b.png y\nc.png z", "x y z"),
    ],
)
def test_row_numbers_and_spaces_are_not_taken_for_what_they_are_not(tool, names, text, classes):
    for name in names.split():
        save(photo(0, (8, 8)), f"in/{name.replace('_', ' ')}.png")
    Path("labels.csv").write_text(text)
    _, listing = written(tool("--labels labels.csv"))
    found = {name: listing["class_names"][n] for name, n in zip(sources_of(listing), labels_of(listing), strict=True)}
    assert [found[f"{name.replace('_', ' ')}.png"].replace(" ", "_") for name in names.split()] == classes.split()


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


def test_a_row_never_labels_a_file_of_that_name_in_another_folder(tool):
    for number, name in enumerate(["cats/1.png", "dogs/3.png"]):
        save(photo(number, (8, 8)), f"in/{name}")
    Path("labels.csv").write_text("dogs/3.png,dog\ndogs/1.png,dog\n")
    assert_refused(tool("--labels labels.csv"), "does not name 1 image: in/cats/1.png")
    Path("labels.csv").write_text("cats/1.png,cat\ndogs/1.png,dog\n/old/place/dogs/3.png,dog\n")
    result = tool("--labels labels.csv")
    assert labels_of(written(result)[1]) == [0, 1] and "1 row named no image: dogs/1.png" in result.stdout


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


def test_thumbnails_that_are_copies_need_no_resolution(tool):
    for side in 128, 64, 32:
        save(photo(0, (128, 128)).resize((side, side)), f"in/{side}.png")
    assert "Found 2 duplicates" in tool("--dry-run").stderr
    assert sources_of(written(tool("--dedupe"))[1]) == ["128.png"]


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
