import gc
import gzip
import io
import json
import os
import pickle
import pty
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT, public_file
from tests.support.commands import assert_refused, python
from tests.support.datasets import labels_of, put, written
from tests.support.pictures import png_file, shown_png
from training.conversion.convert import Conversion
from training.conversion.items import Item
from training.conversion.output import Output
from training.data.dataset import open_dataset

NAMES = ["cat/0.png", "cat/young/1.PNG", "dög/2.png", "ant/3.png"]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
SORTED = PIXELS[[3, 0, 1, 2]]


@pytest.fixture
def source(tmp_path):
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        put(tmp_path / "in" / name, png_file(pixels, 8, 2))
    for clutter in "__MACOSX/cat/0.png cat/._0.png .ipynb_checkpoints/0.png cat/Thumbs.db".split():
        put(tmp_path / "in" / clutter, b"clutter")
    return tmp_path / "in"


def idx_files(folder, images, labels, pack=gzip.compress):
    put(folder / "train-labels-idx1-ubyte.gz", pack(struct.pack(">II", 0x801, len(labels)) + bytes(labels)))
    put(folder / "train-images-idx3-ubyte.gz", pack(struct.pack(">4I", 0x803, *images.shape) + images.tobytes()))
    return folder / "train-images-idx3-ubyte.gz"


def blank_idx(folder, count):
    return idx_files(folder, np.zeros((count, 28, 28), np.uint8), [1] * count)


def cifar_file(path, batches):
    with tarfile.open(path, "w:gz") as archive:
        for number, data in batches.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/data_batch_{number}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def python_2_batch(rows, labels):
    """With the opcodes of the published files, whose strings are bytes."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R(K\1K%cM\0\x0c\x86" % len(rows)
        + b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        + b"\x89T%b%btb" % (struct.pack("<I", rows.size), rows.tobytes())
    )
    return b"\x80\2}(U\4data%bU\6labels](%beu." % (array, b"".join(b"K%c" % label for label in labels))


def test_a_folder_becomes_numbered_uncompressed_pngs(tool, source):
    result = tool()
    images, listing = written(result)
    assert np.array_equal(images, SORTED) and listing["labels"] is None
    assert [name for _, name in listing["sources"]] == sorted(NAMES)
    members = zipfile.ZipFile("out.zip").infolist()
    assert [member.filename for member in members] == [f"00000/img0000000{i}.png" for i in range(4)] + ["dataset.json"]
    assert {member.compress_type for member in members} == {zipfile.ZIP_STORED}
    assert "4 images, 8x8, RGB, without labels" in result.stdout and "cat/Thumbs.db" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize("dest", ["new/deep/folder", "empty", "new/out.ZIP", "in/out.zip"])
def test_training_reads_what_was_written(tool, source, tmp_path, dest):
    (tmp_path / "empty").mkdir()
    assert tool(f"--dest {dest} --labels-from-folders").returncode == 0
    dataset = open_dataset(tmp_path / dest, cond=True)
    assert np.array_equal(dataset.read(range(4)), SORTED.transpose(0, 3, 1, 2))
    assert dataset.labels.values.tolist() == [0, 1, 1, 2] and not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("values", [[3, 0, 7.0, 3], [[0.1, 1], [2, 3], [4, 5], [6, 1e-9]]])
def test_labels_from_windows_inside_a_zips_top_folder_carry_over_unchanged(tool, source, values):
    entries = [[name.replace("/", "\\"), value] for name, value in zip(NAMES, values, strict=True)]
    (source / "dataset.json").write_text(json.dumps({"labels": entries}), encoding="utf-16")
    shutil.make_archive("in", "zip", ".", "in")
    images, listing = written(tool("--source in.zip --max-images 3"))
    assert np.array_equal(images, SORTED[:3]) and labels_of(listing) == [values[3], values[0], values[1]]


@pytest.mark.parametrize(
    ("folders", "labels", "classes"),
    [
        (["top/b", "top/a/x", "top/a/y"], [0, 0, 1], ["a", "b"]),
        (["10", "9", "0"], [0, 2, 1], ["0", "9", "10"]),
        (["e\u0301", "f", "é"], [1, 0, 1], ["f", "é"]),
    ],
    ids=["nested", "numbers", "from macOS"],
)
def test_folders_give_the_classes(tool, tmp_path, folders, labels, classes):
    for folder in folders:
        put(tmp_path / "in" / folder / "image.png", png_file(PIXELS[0], 8, 2))
    _, listing = written(tool("--labels-from-folders"))
    assert (labels_of(listing), listing["class_names"]) == (labels, classes)


@pytest.mark.parametrize(
    ("colour_last", "flags", "channels", "behind"),
    [
        (False, "", 1, (255, 255, 255)),
        (False, "--background #404040", 1, (64, 64, 64)),
        (False, "--background 0,177,64", 3, (0, 177, 64)),
        (True, "--background black", 3, (0, 0, 0)),
    ],
)
def test_a_dataset_is_grey_only_if_all_that_is_shown_is(tool, tmp_path, colour_last, flags, channels, behind):
    files = [png_file(PIXELS[0, ..., :2], 8, 4)] + [png_file(PIXELS[1], 8, 2)] * colour_last
    for number, data in enumerate(files):
        put(tmp_path / "in" / f"{number}.png", data)
    assert np.array_equal(written(tool(flags))[0], np.round([shown_png(data, behind) for data in files]))
    assert open_dataset(tmp_path / "out.zip").shape.channels == channels


@pytest.mark.parametrize(
    ("flags", "region"),
    [
        ("--width 8 --height 8", np.s_[:, :]),
        ("--transform center-crop --resolution 8", np.s_[:, 8:24]),
        ("--transform center-crop-wide --resolution 8x4", np.s_[6:10, :]),  # round(8 * 16 / 32) rows
    ],
)
def test_a_transform_averages_the_region_that_it_keeps(tool, tmp_path, flags, region):
    pixels = np.random.default_rng(1).integers(0, 256, (16, 32, 3))
    put(tmp_path / "in" / "wide.png", png_file(pixels, 8, 2))
    result, kept = tool(f"{flags} --resize-filter box"), pixels[region]
    height = min(8, len(kept))
    means = kept.reshape(height, len(kept) // height, 8, -1, 3).mean((1, 3))
    expected = np.pad(means, [((8 - height) // 2,) * 2, (0, 0), (0, 0)])
    assert np.abs(written(result)[0][0] - expected).max() <= 1  # each direction rounds
    assert ("Stretched 1 image: wide.png" in result.stdout) == (kept.shape[1] // 8 != len(kept) // height)


def test_the_tool_and_train_py_crop_and_resize_alike(tool, tmp_path):
    put(tmp_path / "in" / "tall.png", png_file(np.random.default_rng(2).integers(0, 256, (30, 19, 3)), 8, 2))
    images, _ = written(tool("--transform center-crop --resolution 8x8"))
    assert np.array_equal(images.transpose(0, 3, 1, 2), open_dataset(tmp_path / "in", resolution=8).read([0]))


def test_center_crop_wide_drops_the_narrow_and_the_flat(tool, tmp_path):
    for number, size in enumerate([(8, 7), (3, 8), (4, 8), (8, 32)]):
        put(tmp_path / "in" / f"{number}.png", png_file(np.full((*size, 1), number), 8, 0))
    result = tool("--transform center-crop-wide --resolution 8x4")
    assert written(result)[0][:, 4, 4, 0].tolist() == [2] and "Left out 3 images" in result.stdout


def test_one_run_names_every_fault_with_its_flag_and_those_flags_work(tool, source, tmp_path):
    unreadable = {f"page{i}.jpg": b"<html>" for i in range(30)} | {
        "zz-cut.png": png_file(PIXELS[0], 8, 2)[:100],
        "huge.png": png_file([[[0]]], 1, 0, size=(10**5, 10**5)),
        "\x1b[2J.png": b"",
    }
    odd = {"0-first.png": png_file(np.zeros((16, 16, 1), int), 8, 0), "wide.png": png_file(PIXELS[0, :5], 8, 2)}
    for name, data in (unreadable | odd).items():
        put(source / name, data)
    result = tool("--dest new/out.zip")
    listed, message = result.stderr.split("Error: ")
    assert [line.split()[0] for line in listed.splitlines()] == [ascii(name)[1:-1] for name in sorted(unreadable | odd)]
    assert "33 images. Give --skip-bad" in message and "2 images. Give --transform center-crop" in message
    assert result.returncode == tool("--skip-bad").returncode == 2 and os.listdir(tmp_path) == ["in"]
    images, _ = written(tool("--skip-bad --transform center-crop --resolution 8"))
    assert len(images) == 6 and np.array_equal(images[1:5], SORTED)


def test_labels_stay_with_their_images_when_one_is_skipped(tool, source):
    (source / "cat/0.png").write_bytes(b"")
    images, listing = written(tool("--skip-bad --labels-from-folders"))
    assert np.array_equal(images, SORTED[[0, 2, 3]])
    assert listing["labels"] == [[f"00000/img0000000{number}.png", number] for number in range(3)]


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({}, "--source absent", "no such file"),
        ({"notes.txt": b"words"}, "--source notes.txt", "neither a folder nor a complete zip"),
        ({}, "--source in/ant --labels-from-folders", "two or more folders"),
        ({"in/stray.png": b""}, "--labels-from-folders", "stray.png"),
        ({"in/dataset.json": b'{"labels": [["ant/3.png", 0]'}, "", "not valid JSON"),
        ({"in/dataset.json": b'{"labels": [["ant/3.png", 0]]}'}, "", "no label for 3 images: cat/0.png"),
        ({"in/dataset.json": b'{"Labels": []}'}, "", 'the key "labels"'),
        ({"in/dataset.json": b'{"labels": [["ant/3.png", 100000]]}'}, "--max-images 1", "99,999"),
        ({"out.zip": b"precious"}, "", "exists already"),
        ({"out/precious": b"precious"}, "--dest out", "holds precious"),
        ({"file": b"precious"}, "--dest file/out.zip", "cannot write"),
        ({}, "--resolution 100x100", "can have is 96x96"),
        ({}, "--resolution 8x16 --transform center-crop-wide", "not wide"),
        ({}, "--resolution 16x8 --transform center-crop-wide", "4 too small"),
        ({}, "--label-column 2", "without --labels"),
        ({}, "--resolution big", "such as 256x256"),
        ({}, "--resolution 8 --width 8", "either"),
        ({}, "--transform center-crop", "needs a size"),
        ({}, "--background #00000080", "opaque colour"),
        ({}, "--background 300,0,0", "opaque colour"),
        ({"a.tar.gz": b"<html>"}, "--source a.tar.gz", "cannot be read"),
        ({"a-images-idx3-ubyte.gz": b"<html>"}, "--source a-images-idx3-ubyte.gz", "MNIST's format"),
        ({"a_lmdb/data.mdb": b"<html>"}, "--source a_lmdb", "data.mdb cannot be read"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(tool, source, tmp_path, files, flags, words):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    for name, data in files.items():
        put(tmp_path / name, data)
    before = contents()
    assert_refused(tool(flags), words)
    assert contents() == before


@pytest.mark.parametrize(("dest", "rival"), [("out.zip", "out.zip"), ("empty", "empty/dataset.json")])
def test_a_file_that_appears_meanwhile_is_not_overwritten(tool, source, tmp_path, monkeypatch, dest, rival):
    (tmp_path / "empty").mkdir()
    run = Conversion.run
    monkeypatch.setattr(
        Conversion, "run", lambda *args, **named: put(tmp_path / rival, b"precious") or run(*args, **named)
    )
    assert_refused(tool(f"--dest {dest}"), "exists already")
    assert (tmp_path / rival).read_bytes() == b"precious" and not list(tmp_path.rglob("00000"))


@pytest.mark.parametrize("pack", [gzip.compress, bytes], ids=["packed", "unpacked"])
def test_mnist_is_padded_with_black_and_keeps_its_labels(tool, tmp_path, pack):
    digits = np.random.default_rng(3).integers(0, 256, (3, 28, 28), np.uint8)
    images, listing = written(tool(f"--source {idx_files(tmp_path, digits, [5, 0, 4], pack)}"))
    assert np.array_equal(images[..., 0], np.pad(digits, [(0, 0), (2, 2), (2, 2)])) and labels_of(listing) == [5, 0, 4]


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: gzip.compress(gzip.decompress(data)[:-1]), "cut short"),
        ("train-images-idx3-ubyte.gz", lambda data: data[:-8] + bytes(8), "CRC"),
        ("train-labels-idx1-ubyte.gz", lambda data: struct.pack(">II", 0x801, 2), "each of 3 images"),
        ("train-labels-idx1-ubyte.gz", None, "No such file"),
    ],
)
def test_damaged_mnist_files_are_named(tool, tmp_path, name, spoil, words):
    path, damaged = blank_idx(tmp_path, 3), tmp_path / name
    damaged.write_bytes(spoil(damaged.read_bytes())) if spoil else damaged.unlink()
    assert_refused(tool(f"--source {path}"), f"{name} cannot be read", words)


def test_cifar_comes_in_the_order_of_its_batches_however_they_were_pickled(tool):
    pictures = np.random.default_rng(4).integers(0, 256, (10, 32, 32, 3), np.uint8)
    rows = pictures.transpose(0, 3, 1, 2).reshape(5, 2, 3072)  # all of the red, then green, then blue
    batches = {
        4: python_2_batch(rows[3], [6, 7]),
        3: pickle.dumps({b"data": rows[2], b"labels": [4, 5]}, 2),
        2: pickle.dumps({"data": np.asfortranarray(rows[1]), "labels": [2, 3]}, 4),
        5: pickle.dumps({"data": rows[4], "labels": [8, 9]}, 5),
        1: pickle.dumps({"data": np.asfortranarray(rows[0]), "labels": [0, 1]}, 5),
    }
    cifar_file("cifar-10-python.tar.gz", batches)
    images, listing = written(tool("--source cifar-10-python.tar.gz"))
    assert np.array_equal(images, pictures) and labels_of(listing) == list(range(10))


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (b"cos\nmkdir\n(Vran\ntR.", "os.mkdir"),
        (pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [1]}), "does not hold 32 px images"),
        (python_2_batch(np.zeros((1, 3072), np.uint8), [1]), "lacks data_batch_2"),
    ],
    ids=["code", "too few labels", "one batch"],
)
def test_any_other_tar_is_refused_and_nothing_in_it_runs(tool, batch, words):
    cifar_file("cifar-10-python.tar.gz", {1: batch})
    assert_refused(tool("--source cifar-10-python.tar.gz"), words)
    assert os.listdir() == ["cifar-10-python.tar.gz"]


@pytest.fixture
def lsun(tmp_path):
    with lmdb.open(str(tmp_path / "cat_lmdb")) as database, database.begin(write=True) as transaction:
        for key, pixels in zip([b"b", b"c", b"d", b"a"], PIXELS, strict=True):
            transaction.put(key, png_file(pixels, 8, 2))
        transaction.put(b"broken", b"")
    return tmp_path / "cat_lmdb"


def test_lmdb_comes_in_the_order_of_its_keys(tool, lsun):
    result = tool(f"--source {lsun} --skip-bad --max-images 4")
    assert np.array_equal(written(result)[0], SORTED[:3]) and result.stderr == "broken is not an image\n"


def test_lmdb_that_is_cut_short_or_lacks_its_library_is_refused(tool, lsun, monkeypatch):
    os.truncate(lsun / "data.mdb", (lsun / "data.mdb").stat().st_size - 1)
    assert_refused(tool(f"--source {lsun}"), "cut short")
    monkeypatch.setitem(sys.modules, "lmdb", None)
    assert_refused(tool(f"--source {lsun}"), f"{sys.executable} -m pip install lmdb")


def test_other_peoples_files_convert_alike_alone_and_mixed(tool, tmp_path):
    paths, flags = sorted(public_file("images").iterdir()), "--resolution 32 --resize-filter box"
    mixed, _ = written(tool(f"--source {public_file('images')} {flags}"))
    shown = dict(zip((path.name for path in paths), mixed, strict=True))
    for path in paths:
        put(tmp_path / path.name / path.name, path.read_bytes())
        (alone,), _ = written(tool(f"--source {path.name} --dest {path.name}.zip {flags}"), f"{path.name}.zip")
        assert np.array_equal(alone, shown[path.name])
        if path.suffix == ".png":
            assert np.abs(alone - shown_png(path.read_bytes())).max() <= (1 if path.stem == "basn2c16" else 0.51)
    for name in "hopper.webp", "hopper_orientation_6.jpg":  # one photograph, compressed in three ways
        assert np.abs(shown[name] - shown["hopper.gif"]).mean() < 5


def test_images_overtake_each_other_but_arrive_in_order_and_few_are_taken_ahead():
    taken, received, second_opened = [], [], threading.Event()

    def open_image(number):
        if number == 0:
            assert second_opened.wait(60)
        second_opened.set()
        return Image.new("L", (8, 8))

    def items():
        for number in range(100):
            taken.append(number - len(received))
            yield Item("image", lambda number=number: open_image(number), number)

    for result in Conversion((8, 8), 1, None, (0, 0, 0), None, 0).run(items(), 2, encode=True):
        received.append(result.item.label)
    assert received == list(range(100)) and max(taken) <= 8


def test_nothing_but_a_zips_index_stays_in_memory_for_each_image(tool, tmp_path, monkeypatch):
    add, blocks = Output.add, []

    def counting_add(output, *arguments):
        if output._count in (1100, 3100):  # the progress bar keeps its last thousand steps
            gc.collect()
            getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # they hold some thousand names
            blocks.append(sys.getallocatedblocks())
        add(output, *arguments)

    monkeypatch.setattr(Output, "add", counting_add)
    assert tool(f"--source {blank_idx(tmp_path, 3101)} --workers 1 --dest out").returncode == 0
    assert blocks[1] - blocks[0] < 1000  # half an object for each image
    assert Path("out/00000/img00000999.png").exists() and Path("out/00001/img00001000.png").exists()


@pytest.mark.parametrize(("number", "dest"), [(signal.SIGINT, "out.zip"), (signal.SIGTERM, ".")])
def test_a_terminal_shows_progress_and_a_signal_leaves_nothing(tmp_path, number, dest):
    path, folder = blank_idx(tmp_path, 10_000), tmp_path / "out"
    folder.mkdir()
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, ROOT / "dataset_tool.py", "--source", path, "--dest", dest],
        cwd=folder,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(terminal)
        seen = b""
        while b"Converting" not in seen or not os.listdir(folder):
            seen += os.read(screen, 4096)
        process.send_signal(number)
    os.close(screen)
    assert process.returncode == 128 + number and b"/10000" in seen and not os.listdir(folder)


def test_a_full_disk_gets_one_message_and_leaves_nothing(tmp_path):
    path = blank_idx(tmp_path / "in", 200)
    code = (
        "import resource, dataset_tool; resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); dataset_tool.main()"
    )
    assert_refused(python("-c", code, "--source", path, "--dest", tmp_path / "out.zip"), "cannot write", status=1)
    assert os.listdir(tmp_path) == ["in"]


def test_the_tool_does_without_torch_and_without_a_utf8_locale(source, tmp_path):
    listing = {"labels": [[name, number] for number, name in enumerate(NAMES)]}
    (source / "dataset.json").write_text(json.dumps(listing))
    code = "import sys; sys.modules['torch'] = None; import dataset_tool; dataset_tool.main()"
    env = {"HOME": str(tmp_path), "LC_ALL": "C", "PYTHONUTF8": "0"}
    images, listing = written(python("-c", code, "--source=~/in", "--dest=~/out.zip", env=env), tmp_path / "out.zip")
    assert np.array_equal(images, SORTED) and labels_of(listing) == [3, 0, 1, 2]
