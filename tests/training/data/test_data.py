import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from dnnlib.errors import InputError
from tests.support import public_file
from training.data.archive import Archive
from training.data.dataset import SAMPLE, open_dataset
from training.data.loader import batch_indices
from training.worker.grids import Grid

NAMES = ["a/0.png", "a/1.PNG", "b/é.bmp", "c.png"]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "set"
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    for clutter in ("__MACOSX/a/0.png", "a/._0.png", ".ipynb_checkpoints/0.png", "Thumbs.db", "notes.pdf"):
        (root / clutter).parent.mkdir(parents=True, exist_ok=True)
        (root / clutter).write_text("not an image")
    label(root, [2, 0, 5, 2])
    return root


def label(root, values, names=NAMES, encoding="utf-8"):
    text = json.dumps({"labels": list(zip(names, values, strict=False))[::-1]}, ensure_ascii=False)
    (root / "dataset.json").write_text(text, encoding=encoding)


@pytest.mark.parametrize("form", ["folder", "zip", "zip with a top folder"])
def test_images_and_labels_come_in_sorted_order(folder, form):
    where = (folder,) if form == "zip" else (folder.parent, folder.name)
    path = folder if form == "folder" else folder.parent / shutil.make_archive(str(folder), "zip", *where)
    dataset = open_dataset(path, cond=True)
    assert np.array_equal(dataset.read(range(4)), PIXELS.transpose(0, 3, 1, 2))
    assert np.array_equal(dataset.labels.rows(np.arange(4)), np.eye(6)[[2, 0, 5, 2]])


def test_subset_keeps_the_first_of_the_seeded_shuffle_and_mirror_doubles_it(folder):
    kept = np.sort(np.random.RandomState(7).permutation(4)[:2])
    dataset = open_dataset(folder, cond=True, subset=2, seed=7, mirror=True)
    expected = PIXELS[kept].transpose(0, 3, 1, 2)
    assert np.array_equal(dataset.read(range(len(dataset))), np.concatenate([expected, expected[..., ::-1]]))
    assert np.array_equal(dataset.labels.rows(np.arange(4)), np.eye(6)[np.tile(np.array([2, 0, 5, 2])[kept], 2)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_vector_labels_written_on_windows_or_macos_are_read(folder, encoding):
    vectors = [[0.5, -1], [1, 2], [3, 4], [5, 6]]
    label(folder, vectors, [name.replace("/", "\\").replace("é", "e\u0301") for name in NAMES], encoding)
    assert open_dataset(folder, cond=True).labels.rows(np.arange(4)).tolist() == vectors


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: label(root, [0, 1, 2]), "no label for 1 image: c.png"),
        (lambda root: label(root, [0, 1, -2, 0]), "label of b/é.bmp is -2"),
        (lambda root: label(root, [0, 1, "cat", 0]), 'is "cat"'),
        (lambda root: label(root, [0, 1, 10**9, 0]), "99,999"),
        (lambda root: label(root, [[1], [1], [1, 2], [1]]), "equally many"),
        (lambda root: label(root, [[1], [1], [float("nan")], [1]]), "NaN"),
        (lambda root: label(root, [0, 1, 2, 3, 4], [*NAMES, "c.png"]), "two different labels"),
        (lambda root: (root / "dataset.json").write_text('{"labels": null}'), "lists no labels"),
        (lambda root: (root / "dataset.json").write_text("{"), "not valid JSON"),
        (lambda root: (root / "dataset.json").unlink(), "no dataset.json"),
        (lambda root: [(root / name).write_text("<html>") for name in NAMES[2:]], "too many.*c.png is not an image"),
        (lambda root: Image.new("RGB", (8, 9)).save(root / "c.png"), "c.png is 8x9.*--resolution"),
        (lambda root: shutil.rmtree(root) or root.mkdir(), "no images"),
        (lambda root: shutil.rmtree(root) or root.write_bytes(SAMPLE.read_bytes()[:9999]), "complete zip"),
    ],
)
def test_a_faulty_dataset_is_refused_by_name(folder, spoil, message):
    spoil(folder)
    with pytest.raises(InputError, match=message):
        open_dataset(folder, cond=True)


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_that_does_not_declare_its_encoding_or_has_backslashes_gives_the_folders_names(folder, encoding):
    path, spelled = folder.with_suffix(".zip"), "é".encode(encoding)
    mark = "#" * len(spelled)  # zipfile declares every name that is not ASCII
    with zipfile.ZipFile(path, "w") as archive:
        for name in [*NAMES, "dataset.json"]:
            archive.write(folder / name, f"top/{name}".replace("/", "\\").replace("é", mark))
    path.write_bytes(path.read_bytes().replace(f"{mark}.bmp".encode(), spelled + b".bmp"))
    dataset = open_dataset(path, cond=True)
    assert dataset.names == tuple(f"top/{name}" for name in NAMES) and dataset.labels.values.tolist() == [2, 0, 5, 2]
    assert np.array_equal(dataset.read([2])[0], PIXELS[2].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("change", "cond", "unused"),
    [
        (lambda root: None, False, True),
        (lambda root: None, True, False),
        (lambda root: label(root, [0, 1, 2, 3], encoding="utf-16"), False, True),
        (lambda root: (root / "dataset.json").write_text('{"labels": null}'), False, False),
        (lambda root: (root / "dataset.json").write_bytes(b"\xff{"), False, False),
        (lambda root: (root / "dataset.json").unlink(), False, False),
    ],
)
def test_labels_that_training_leaves_unused_are_noticed(folder, change, cond, unused):
    change(folder)
    assert open_dataset(folder, cond=cond).has_unused_labels == unused


def test_an_image_that_is_cut_short_is_named_when_read(folder):
    (folder / "c.png").write_bytes((folder / "c.png").read_bytes()[:100])
    with pytest.raises(InputError, match=r"c\.png cannot be read"):
        open_dataset(folder).read([3])


@pytest.mark.parametrize("damage", [b"<html>", 100], ids=["no image", "cut short"])
@pytest.mark.parametrize(("cond", "replacement"), [(False, 1), (True, 3)])
def test_the_next_image_of_its_class_replaces_an_unreadable_one(folder, damage, cond, replacement):
    path = folder / NAMES[0]
    path.write_bytes(damage if isinstance(damage, bytes) else path.read_bytes()[:damage])
    pixels, unreadable = open_dataset(folder, cond=cond, mirror=True).read_or_replace([0, 2, 4])
    expected = np.stack([PIXELS[replacement], PIXELS[2], PIXELS[replacement, :, ::-1]])
    assert np.array_equal(pixels, expected.transpose(0, 3, 1, 2)) and list(unreadable) == ["a/0.png"]


def test_a_lack_of_memory_is_not_blamed_on_an_image(folder, monkeypatch):
    dataset = open_dataset(folder)
    monkeypatch.setattr("training.data.dataset.decode", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        dataset.read_or_replace([0])


@pytest.mark.parametrize("large_bytes", [1 << 20, 0])  # read whole, and streamed
def test_threads_may_read_one_zip_together(tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr("training.data.archive._LARGE_BYTES", large_bytes)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        for number in range(40):
            packed.writestr(str(number), bytes([number]) * 9000)
    archive = Archive(tmp_path / "a.zip")

    def end_of(number):
        with archive.open(str(number)) as file:
            file.seek(8990)
            return file.read()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(end_of, range(40))) == [bytes([number]) * 10 for number in range(40)]


def test_linked_folders_are_followed_but_not_in_circles(folder, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "one").symlink_to(folder / "a")
    (tmp_path / "links" / "loop").symlink_to(tmp_path / "links")
    assert open_dataset(tmp_path / "links").names == ("one/0.png", "one/1.PNG")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned a quarter clockwise
    return Image.fromarray(np.rot90(PIXELS[0])), {"exif": exif}, PIXELS[0]


@pytest.mark.parametrize(
    ("image", "options", "shown"),
    [
        (Image.fromarray(PIXELS[0, :, :, 0].astype(np.uint16) * 257), {}, PIXELS[0, :, :, :1]),
        (Image.new("1", (8, 8), 1), {}, np.full((8, 8, 1), 255)),
        (Image.new("RGBA", (8, 8), (0, 255, 0, 102)), {}, np.full((8, 8, 3), (153, 255, 153))),
        (Image.new("RGB", (8, 8), (51, 0, 204)).convert("P"), {}, np.full((8, 8, 3), (51, 0, 204))),
        turned(),
    ],
    ids=["16 bits", "1 bit", "alpha", "palette", "rotated"],
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, image, options, shown):
    image.save(tmp_path / "image.png", **options)
    assert np.array_equal(open_dataset(tmp_path).read([0])[0], shown.transpose(2, 0, 1))


def test_resolution_takes_the_middle_square(tmp_path):
    Image.fromarray(np.pad(np.full((20, 20), 200, np.uint8), [(0, 0), (15, 15)])).save(tmp_path / "wide.png")
    assert np.array_equal(open_dataset(tmp_path, resolution=8).read([0]), np.full((1, 1, 8, 8), 200))


def test_a_folder_of_other_peoples_files_loads_together():
    dataset = open_dataset(public_file("images"), resolution=32)
    pixels = dict(zip(dataset.names, dataset.read(range(len(dataset))), strict=True))
    assert len(pixels) == 14 and all(image.std() > 10 for image in pixels.values())
    assert np.array_equal(pixels["basi2c08.png"], pixels["basn2c08.png"])


def test_the_sample_is_fashion_mnists_beginning():
    dataset = open_dataset(SAMPLE, cond=True)
    assert (len(dataset), dataset.shape) == (2000, (1, 32, 32))
    assert dataset.labels.values[:10].tolist() == [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]
    assert zipfile.ZipFile(SAMPLE).testzip() is None


def test_a_conditional_grid_has_a_class_to_a_row():
    dataset = open_dataset(SAMPLE, cond=True)
    indices = Grid(dataset, 0).indices
    assert np.array_equal(dataset.labels.values[indices].reshape(16, 24), np.tile(np.arange(16)[:, None] % 10, 24))
    assert len(set(indices)) == len(indices)


@pytest.mark.parametrize("batch", [4, 25])
def test_each_epoch_shows_every_image_once_in_a_new_order(batch):
    epochs = np.concatenate([batch_indices(3, step, batch, 10) for step in range(100 // batch)]).reshape(10, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 10
    assert not np.array_equal(batch_indices(4, 0, 10, 10), epochs[0])
