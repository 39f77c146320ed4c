"""The figures and findings, for "fakes" whose faults are known because they are made from real pictures."""

import functools

import numpy as np
import pytest
import torch

from tests.support.datasets import landscapes, save_pictures
from training.data.dataset import SAMPLE, open_dataset
from training.diagnosis import examiner as examining
from training.diagnosis.examiner import Examiner, in_parts
from training.diagnosis.neighbours import Nearest
from training.diagnosis.thumbnails import thumbnails


def examiner_of(dataset, **options):
    return Examiner(dataset, lambda indices: map(dataset.read, in_parts(indices, dataset)), **options)


@functools.cache
def clothes(images=300, **options):
    """An examiner of some of the sample, their pixels, and those of 128 others, as a perfect network would draw."""
    dataset = open_dataset(SAMPLE, subset=images + 128, holdout=128, **options)
    return examiner_of(dataset), dataset.read(range(images)), dataset.held_out.read(range(128))


@pytest.fixture(scope="module")
def scenery(tmp_path_factory):
    pixels = landscapes(328)
    return examiner_of(open_dataset(save_pictures(tmp_path_factory.mktemp("scenery"), pixels[:200]))), pixels[200:]


def examined(examiner, pixels, p=0, labelled_as=None):
    fakes = examiner.describe(np.ascontiguousarray(pixels))
    return examiner.examine(fakes, np.zeros(len(pixels), int) if labelled_as is None else labelled_as, p)


def noisy(pixels, sigma=12):
    return (pixels + np.random.default_rng(0).normal(0, sigma, pixels.shape)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("p", [0, 1])
@pytest.mark.parametrize("images", [24, 300])
def test_unseen_reals_raise_no_alarm_and_have_the_variety_of_the_reals(images, p):
    examiner, _, unseen = clothes(images)
    figures = examined(examiner, unseen, p).figures
    assert figures.findings == []
    assert figures.variety == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("modes", [1, 3, 12])
def test_a_few_modes_are_a_collapse_however_far_apart_they_are(modes):
    examiner, _, unseen = clothes()
    assert "collapse" in examined(examiner, noisy(unseen[np.arange(128) % modes])).figures.findings


def test_a_collapse_of_half_the_fakes_is_found():
    examiner, _, unseen = clothes()
    assert examined(examiner, noisy(unseen[np.arange(128) * (np.arange(128) % 2)])).figures.findings == ["collapse"]


def test_blank_images_are_a_collapse_and_no_leak():
    examiner, _, unseen = clothes()
    assert examined(examiner, np.full_like(unseen, 255)).figures.findings == ["collapse"]


def test_many_classes_do_not_hide_a_collapse_of_each(tmp_path):
    pixels = clothes()[1]
    save_pictures(tmp_path, pixels)
    (tmp_path / "dataset.json").write_text(
        str({"labels": [[f"{n:02}.png", n % 30] for n in range(300)]}).replace("'", '"')
    )
    dataset = open_dataset(tmp_path, cond=True)
    labelled_as = np.arange(128)
    fakes = noisy(clothes()[2][dataset.labels.values[labelled_as]])
    assert examined(examiner_of(dataset), fakes, labelled_as=labelled_as).figures.findings == ["collapse"]
    assert examined(examiner_of(open_dataset(tmp_path)), fakes).figures.findings == []


@pytest.mark.parametrize("images", [24, 300])
def test_noisy_and_flipped_copies_are_found_with_their_originals_and_are_no_collapse(images):
    examiner, trained, _ = clothes(images)
    originals = np.random.default_rng(0).integers(0, images, 128)
    fakes = noisy(trained[originals])
    fakes[::8] = fakes[::8, :, :, ::-1]
    found = examined(examiner, fakes)
    assert found.figures.findings == ["copies"]
    assert found.figures.copies > 0.95
    assert found.nearest[:, 0].tolist() == originals.tolist()


def test_the_rate_of_copies_is_the_share_that_was_planted():
    examiner, trained, unseen = clothes()
    found = examined(examiner, np.concatenate([noisy(trained[:32]), unseen[32:]]))
    assert found.is_copy[:32].all()
    assert found.figures.copies == pytest.approx(0.25 + 0.75 * found.figures.copies_among_reals, abs=0.05)


def test_a_dataset_with_every_picture_twice_neither_hides_copies_nor_invents_them(tmp_path):
    _, trained, unseen = clothes()
    examiner = examiner_of(open_dataset(save_pictures(tmp_path, [*trained[:60], *trained[:60, :, :, ::-1]])))
    assert examined(examiner, noisy(trained[:60])).figures.findings == ["copies"]
    assert examined(examiner, unseen).figures.findings == []


def test_copies_in_a_large_dataset_are_found_by_reading_it_all_and_are_not_guessed_at_otherwise(monkeypatch):
    monkeypatch.setattr(examining, "MAX_KEPT_REALS", 50)
    monkeypatch.setattr(examining, "_KEPT_OF_MANY", 40)
    dataset = open_dataset(SAMPLE, subset=300, mirror=True)
    fakes = noisy(dataset.read(range(300)))
    assert examined(examiner_of(dataset), fakes).figures.copies is None
    found = examined(examiner_of(dataset, reads_all=True), fakes)
    assert (found.nearest[:, 0] % 300).tolist() == list(range(300))


@pytest.mark.parametrize("p", [0, 1])
@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda x: np.rot90(x, 1, (2, 3)), "turned", "90 degrees"),
        (lambda x: np.rot90(x, 2, (2, 3)), "turned", "180 degrees"),
        (lambda x: x[:, :, :, ::-1], "mirrored", "mirrored"),
        (lambda x: x + 255 - 2 * x.mean(1, keepdims=True), "inverted", "inverted"),
        (lambda x: np.roll(x, 1, 1), "tinted", "tinted"),
        (lambda x: x + np.array([40, -20, -20])[:, None, None], "tinted", "tinted"),
    ],
)
def test_each_kind_of_leak_is_found_and_named(scenery, change, kind, words, p):
    examiner, unseen = scenery
    found = examined(examiner, change(unseen.astype(float)).clip(0, 255).astype(np.uint8), p)
    assert (found.figures.findings, found.figures.leak_kind) == (["leak"], kind)
    assert words in str(found.leaks[0].change)
    assert examined(examiner, unseen, p).figures.findings == []


def test_a_leak_that_turns_each_fake_its_own_way_is_found():
    examiner, _, unseen = clothes()
    fakes = np.stack([np.rot90(image, turns % 4, (1, 2)) for turns, image in enumerate(unseen)])
    found = examined(examiner, fakes, p=1)
    assert found.figures.findings == ["leak"]
    assert sum(leak.fake % 4 == 0 for leak in found.leaks) < len(found.leaks) / 10


def test_flips_that_training_asked_for_and_turns_that_the_reals_have_are_no_leak(tmp_path):
    pixels = landscapes(328)
    folder = save_pictures(tmp_path / "upright", pixels[:200])
    assert not examined(examiner_of(open_dataset(folder, mirror=True)), pixels[200:, :, :, ::-1], 1).figures.findings
    assert not examined(examiner_of(open_dataset(folder, mirror_y=True)), pixels[200:, :, ::-1], 1).figures.findings
    turned = np.stack([np.rot90(image, turns % 4, (1, 2)) for turns, image in enumerate(pixels)])
    any_way = examiner_of(open_dataset(save_pictures(tmp_path / "turned", turned[:200])))
    assert not examined(any_way, turned[200:], 1).figures.findings


@pytest.mark.parametrize("pictures", [[0], [0, 1, 2], [0] * 20])
def test_too_few_distinct_reals_give_no_figure_rather_than_a_wrong_one(tmp_path, pictures):
    _, trained, unseen = clothes()
    figures = examined(examiner_of(open_dataset(save_pictures(tmp_path, trained[pictures]))), unseen).figures
    assert (figures.variety, figures.copies, figures.leak, figures.findings) == (None, None, None, [])


def test_the_search_in_parts_finds_what_sorting_all_distances_does():
    images, reals = torch.randn(2, 70, 5, generator=torch.Generator().manual_seed(0)).double()
    nearest = Nearest(images[None].float())
    for part in reals.float().split([3, 1, 40, 26]):
        nearest.add(part)
    assert torch.equal(nearest.places, (images[:, None] - reals).norm(dim=2).argsort(1)[:, :9])


@pytest.mark.parametrize(
    ("shape", "expected"), [((1, 4, 4), (1, 4, 4)), ((3, 48, 80), (3, 16, 27)), ((4, 16, 256), (3, 16, 64))]
)
def test_thumbnails_are_small_and_show_white_through_transparency(shape, expected):
    small = thumbnails(np.zeros((2, *shape), np.uint8))
    assert torch.equal(small, torch.full((2, *expected), 1.0 if shape[0] == 4 else -1.0))
