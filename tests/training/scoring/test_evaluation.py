import copy
import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from metrics.catalogue import METRICS, MetricCancelled, MetricError, Walk, parse_metrics
from metrics.weights import Weights, locate
from tests.support.datasets import save_pictures
from tests.support.ranks import CPU, on_ranks, small_recipe
from tests.support.weights import weights_folder
from torch_utils.collectives import ProcessGroup
from torch_utils.kernels.dispatch import using
from training.config.sizes import ImageShape
from training.data.dataset import open_dataset
from training.draws import Draws
from training.engine.state import new_networks
from training.networks.numerics import Numerics
from training.scoring import evaluation, shared_work
from training.scoring.sampling import FakeImages, SavedImages

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 3, 16, 16), np.uint8) // np.uint8([[[1]], [[2]], [[3]]])
STAND_IN = Weights("inception", (), "digest")


class Probe(nn.Module):
    """Stands in for every extractor, and notes what it is shown."""

    def __init__(self, seen, before):
        super().__init__()
        self.seen, self.before, self.scale = seen, before, nn.Parameter(torch.tensor(1 / 64))

    def forward(self, images, others=None):
        self.before(images)
        self.seen.extend(images.numpy())
        if others is not None:
            return (images - others).square().mean((1, 2, 3))
        return F.avg_pool2d(images * self.scale, 8).flatten(1)


@pytest.fixture(autouse=True)
def _setting(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_work, "_MEETING_SECONDS", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # ranks in threads restore it out of order
    monkeypatch.setattr("metrics.cache.cache_folder", lambda name: tmp_path)
    with using(None, CPU):
        yield


@pytest.fixture(scope="module")
def reals(tmp_path_factory):
    folder = save_pictures(tmp_path_factory.mktemp("reals"), PIXELS)
    (folder / "dataset.json").write_text(json.dumps({"labels": [[f"{n:02}.png", 2 * (n < 6)] for n in range(30)]}))
    return open_dataset(folder, cond=True)


def generator(side=16, classes=3):
    G = new_networks(small_recipe(4, channel_base=4 * side), ImageShape.square(3, side), classes).G_ema.double()
    for name, parameter in G.named_parameters():
        if name.endswith("noise_strength"):
            parameter.data += 0.3
    return G


class Trial:
    def __init__(self, reals):
        self.G, self.reals, self.seen, self.probes, self.before = generator(), reals, [], [], lambda images: None

    def load(self, weights, logits):
        self.probes.append(Probe(self.seen, self.before))
        return self.probes[-1]

    def run(self, metric, process_group=None, shares=(1,), seed=0, pictures=None, half=None, **changes):
        """On 20 fakes. A name means the standard metric otherwise."""
        metric = replace(METRICS[metric], num_fakes=20) if isinstance(metric, str) else metric
        settings = {"weights": STAND_IN, "dataset_key": "key", "mirror": False, "micro_batch": 8} | changes
        self.seen.clear()
        fakes = SavedImages(pictures, CPU, metric.num_fakes, seed) if pictures else self.fakes(seed, half)
        group = process_group or ProcessGroup()
        return evaluation.evaluate(metric, fakes, self.reals, process_group=group, shares=shares, **settings)

    def fakes(self, seed=0, half=None):
        return FakeImages(self.G, self.reals.labels, Numerics(half), 0, seed)

    def failures(self, metric, **changes_by_rank):
        """The error on each of three ranks."""

        def work(process_group):
            with pytest.raises(MetricError) as caught:
                self.run(metric, process_group, (1, 1, 1), **changes_by_rank.get(f"rank{process_group.rank}", {}))
            return caught.type, str(caught.value)

        return on_ranks(3, work)


@pytest.fixture
def trial(reals, monkeypatch):
    trial = Trial(reals)
    monkeypatch.setattr(evaluation, "load_extractor", trial.load)
    return trial


@pytest.mark.parametrize("name", ["fid50k", "kid50k", "pr50k3", "is50k", "ppl_zfull", "ppl2_wend"])
def test_the_rig_does_not_change_a_result(trial, name):
    alone = trial.run(name, mirror=True)
    shares = (0, 5, 2)  # a new key, so that the reals are spread too
    spread = on_ranks(
        3,
        lambda process_group: trial.run(
            name, process_group, shares, mirror=True, dataset_key="2", micro_batch=process_group.rank + 1
        ),
    )
    assert spread[0] == spread[1] == spread[2] == pytest.approx(alone, rel=1e-9)
    assert trial.run(name, mirror=True, seed=1) != pytest.approx(alone, rel=1e-4)


def test_work_follows_the_shares_and_progress_reaches_the_total(trial):
    def work(process_group):
        told = []
        trial.run("fid50k", process_group, (7, 3), micro_batch=1, progress=lambda *figures: told.append(figures))
        return told

    counts = []
    trial.before = lambda images: counts.append(threading.get_ident())
    first, second = on_ranks(2, work)
    assert sorted(map(counts.count, set(counts))) == [9 + 6, 21 + 14]
    assert first == second == sorted(first) and (first[0], first[-1]) == ((0, 50), (50, 50)) and len(first) > 35


def test_the_score_is_that_of_the_images_shown(trial):
    (found,) = trial.run("fid50k_full").values()
    features = np.float64(trial.seen).reshape(50, 3, 2, 8, 2, 8).mean((3, 5)).reshape(50, 12) / 64
    a, b = (np.cov(rows.T, bias=True) for rows in (features[:30], features[30:]))
    shift = np.square(features[:30].mean(0) - features[30:].mean(0)).sum()
    assert found == pytest.approx(shift + np.trace(a + b) - 2 * np.sqrt(np.linalg.eigvals(a @ b)).real.sum())


def test_precision_is_about_the_fakes_and_recall_about_the_reals(trial, monkeypatch):
    """A generator that has collapsed on to one real image."""
    monkeypatch.setattr(FakeImages, "pixels", lambda _, samples: torch.from_numpy(PIXELS[[4] * len(samples)]))
    results = trial.run("pr50k3_full")
    assert results["pr50k3_full_precision"] == 1 and results["pr50k3_full_recall"] <= 1 / 30


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (METRICS["fid50k_full"], PIXELS),
        (replace(METRICS["fid50k"], max_reals=12), PIXELS[:12]),
        (replace(METRICS["fid50k"], max_reals=35), [*PIXELS, *PIXELS[:5, :, :, ::-1]]),
    ],
)
def test_a_limit_takes_the_first_reals_and_mirrored_copies_last(trial, metric, expected):
    trial.run(replace(metric, num_fakes=10), mirror=True)
    np.testing.assert_array_equal(trial.seen[:-10], expected)


def test_a_quick_metric_takes_reals_from_all_over(trial):
    trial.run(*parse_metrics("fid50k_full", 10))
    places = [PIXELS.tolist().index(image.tolist()) for image in trial.seen[:-10]]
    assert len(set(places)) == 10 and max(places) >= 20


def test_kid_looks_only_at_the_images_that_its_subsets_use(trial, monkeypatch):
    monkeypatch.setattr(evaluation, "_SUBSETS", 1)
    monkeypatch.setattr(evaluation, "_SUBSET_SIZE", 2)
    (found,) = trial.run("kid50k_full").values()
    features = np.float64(trial.seen).reshape(4, 3, 2, 8, 2, 8).mean((3, 5)).reshape(4, 12) / 64
    kernel = (features @ features.T / 12 + 1) ** 3
    assert found == pytest.approx(kernel[0, 1] + kernel[2, 3] - 2 * kernel[:2, 2:].mean())


def test_fakes_are_quantised_as_generate_does_it_and_labelled_as_the_dataset_is(trial, monkeypatch):
    labels, to_w = [], trial.G.mapping.to_w
    monkeypatch.setattr(trial.G.mapping, "to_w", lambda z, c: labels.append(c) or to_w(z, c))
    levels = torch.tensor([-1.5, -0.001, 0, 0.003, 0.008, 0.99, 1, 7]).repeat(3, 16, 2)
    monkeypatch.setattr(trial.G.synthesis, "draw", lambda ws, *_: levels.expand(len(ws), -1, -1, -1))
    trial.run(replace(METRICS["is50k"], num_fakes=400))
    assert trial.seen[0][0, 0, :8].tolist() == [0, 127, 128, 128, 129, 254, 255, 255]
    assert torch.cat(labels).mean(0).tolist() == pytest.approx([0.8, 0, 0.2], abs=0.05)


@pytest.mark.parametrize("name", ["fid50k", "kid50k", "pr50k3"])
def test_reals_are_read_again_only_when_something_about_them_changed(trial, tmp_path, name):
    first = trial.run(name)
    assert trial.run(name) == first and len(trial.seen) == 20
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-30])
    assert trial.run(name) == first and len(trial.seen) == 50
    for change in ({"dataset_key": "other"}, {"weights": replace(STAND_IN, digest="other")}, {"mirror": True}):
        trial.run(name, **change)
        assert len(trial.seen) >= 50


@pytest.mark.parametrize("name", ["fid50k", "kid50k", "pr50k3"])
def test_another_seed_draws_other_fakes_and_reads_no_real_again(trial, name):
    trial.run(name)
    first = {image.tobytes() for image in trial.seen}
    trial.run(name, seed=1)
    assert len(trial.seen) == 20 and first.isdisjoint(image.tobytes() for image in trial.seen)


@pytest.mark.parametrize("name", ["fid50k", "kid50k", "pr50k3"])
def test_a_generators_saved_pictures_score_as_it_does_on_any_ranks(trial, tmp_path, name):
    pictures = open_dataset(save_pictures(tmp_path / "pictures", trial.fakes().pixels(tuple(range(20))).numpy()))
    expected = trial.run(name)
    for found in on_ranks(2, lambda process_group: trial.run(name, process_group, (5, 2), pictures=pictures)):
        assert found == pytest.approx(expected, rel=1e-9)


def test_seed_0_draws_the_latents_that_stored_scores_were_made_with(trial, monkeypatch):
    latents, to_w = [], trial.G.mapping.to_w
    monkeypatch.setattr(trial.G.mapping, "to_w", lambda z, c: latents.append(z) or to_w(z, c))
    FakeImages(trial.G, trial.reals.labels, Numerics(), run_seed=2).pixels((5,))
    assert torch.equal(*latents, Draws(2, 0, "metrics", (5,), CPU, torch.float64).normal("z", trial.G.z_dim))


def test_each_seed_takes_pictures_of_its_own_from_all_over(trial):
    taken = []
    for seed in range(3):
        trial.run(replace(METRICS["is50k"], num_fakes=10), seed=seed, pictures=trial.reals)
        taken.append([PIXELS.tolist().index(image.tolist()) for image in trial.seen])
    assert sorted(np.ravel(taken)) == list(range(30))
    assert all(min(places) < 10 and max(places) >= 20 for places in taken)


def test_a_picture_that_cannot_be_read_is_not_replaced(trial, tmp_path):
    pictures = open_dataset(save_pictures(tmp_path / "pictures", PIXELS[:20]), flag="--images")
    (tmp_path / "pictures" / "07.png").write_bytes(b"")
    with pytest.raises(MetricError, match=r"--images .*07\.png"):
        trial.run("fid50k", pictures=pictures)


def test_a_batch_halves_until_it_fits(trial):
    def run_out(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    expected = trial.run("fid50k")
    trial.before = run_out
    assert trial.run("fid50k", dataset_key="other") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("error", "words"),
    [(torch.OutOfMemoryError("Tried 2 GiB.\nMore"), "out of memory (Tried 2 GiB)"), (KeyError(3), "KeyError (3)")],
)
def test_a_failure_on_one_rank_is_the_same_error_on_all_and_frees_the_extractor(trial, error, words):
    def fail(images):
        if any(np.array_equal(image, PIXELS[17]) for image in images):
            raise error

    trial.before = fail
    assert trial.failures("fid50k") == [(MetricError, f"fid50k failed on rank 1: {words}.")] * 3
    assert [probe.scale.is_meta for probe in trial.probes] == [True] * 3


def test_a_failure_in_scoring_or_in_the_progress_display_reaches_all(trial, monkeypatch):
    failure = "is50k failed on rank {}: ZeroDivisionError (division by zero)."
    assert trial.failures("is50k", rank2={"progress": lambda *_: 1 / 0}) == [(MetricError, failure.format(2))] * 3
    monkeypatch.setattr("metrics.scores.inception_score", lambda _: 1 / 0)
    assert trial.failures("is50k") == [(MetricError, failure.format(0))] * 3


def test_any_rank_can_cancel(trial):
    cancelling = {"progress": lambda done, total: done > 0}
    assert trial.failures("kid50k", rank2=cancelling) == [(MetricCancelled, "kid50k was cancelled.")] * 3
    assert len(trial.seen) <= 30


def test_machines_with_different_weights_give_no_result(trial):
    for _, message in trial.failures("fid50k", rank1={"weights": replace(STAND_IN, digest="other")}):
        assert "different weights" in message


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda trial: trial.G.synthesis.b4.const.data.fill_(torch.nan), "images hold NaN"),
        (lambda trial: setattr(trial, "G", generator(classes=5)), "labels of width 5"),
        (lambda trial: setattr(trial, "G", generator(side=8)), "have 16 px, and the generator's 8"),
        (lambda trial: setattr(trial, "reals", open_dataset(trial.reals.archive.path, cond=True, subset=3)), "least 4"),
    ],
)
def test_a_generator_or_dataset_that_cannot_be_scored_is_named(trial, spoil, words):
    spoil(trial)
    with pytest.raises(MetricError, match=words):
        trial.run("pr50k3")


@pytest.mark.parametrize("space", ["z", "w"])
@pytest.mark.parametrize("from_end", [False, True])
def test_a_pair_is_a_ten_thousandth_of_its_path_apart(monkeypatch, space, from_end):
    """With the mapping and the synthesis taken out, the images are the latents."""
    G, zs = generator(classes=0), []
    monkeypatch.setattr(G.mapping, "to_w", lambda z, c: zs.append(z) or z)
    monkeypatch.setattr(G.synthesis, "draw", lambda ws, *_: ws[:, :1, None])
    fakes, samples = FakeImages(G, None, Numerics(), 0), tuple(range(4000))
    fakes.pairs(Walk("w", from_end=True, crop=False), samples)
    start, end = zs[:2]
    here, there = (images.flatten(1) for images in fakes.pairs(Walk(space, from_end, crop=False), samples))

    def distance(a, b):
        return 2 * ((F.normalize(a) - F.normalize(b)).norm(dim=1) / 2).asin() if space == "z" else (a - b).norm(dim=1)

    whole = distance(start, end)
    torch.testing.assert_close(distance(here, there), whole * 1e-4, rtol=1e-8, atol=0)
    torch.testing.assert_close(distance(start, here) + distance(here, end), whole)
    quartiles = np.percentile(distance(start, here) / whole, [25, 75]).tolist()
    assert quartiles == (pytest.approx([0, 0]) if from_end else pytest.approx([0.25, 0.75], abs=0.03))


def test_a_path_length_is_the_squared_speed_of_the_image_in_full_precision(trial, monkeypatch):
    """A pair with different noise, or in 16 bits, would be a thousand times further apart."""
    (exact,) = trial.run("ppl2_wend").values()
    trial.G.float()
    assert trial.run("ppl2_wend", half=torch.bfloat16) == pytest.approx({"ppl2_wend": exact}, rel=0.01)
    trial.G.double()
    monkeypatch.setattr("training.scoring.sampling.STEP", 1e-5)
    assert trial.run("ppl2_wend") == pytest.approx({"ppl2_wend": exact / 100}, rel=0.01)


def test_large_images_are_cropped_to_the_face_and_averaged_down(monkeypatch):
    G, places = (
        generator(side=512, classes=0),
        torch.cartesian_prod(*[torch.arange(512.0)] * 2).T.reshape(1, 2, 512, 512),
    )
    monkeypatch.setattr(G.synthesis, "draw", lambda *_: places)
    image, _ = FakeImages(G, None, Numerics(), 0).pairs(METRICS["ppl_wend"].walk, (0,))
    assert image.shape == (1, 2, 128, 128)
    assert (image[0, :, 0, 0].tolist(), image[0, :, -1, -1].tolist()) == ([192.5, 128.5], [446.5, 382.5])


def test_evaluating_with_the_extractors_leaves_the_generator_and_torchs_draws_alone(reals, tmp_path):
    folder, trial = weights_folder(tmp_path / "weights"), Trial(reals)
    tensors, random = copy.deepcopy(trial.G.float().state_dict()), torch.get_rng_state()
    for metric in parse_metrics("fid50k,fd_dinov2_small,pr_dinov2_small,pr50k3,ppl_zend", 10):
        results = trial.run(metric, weights=locate(metric.extractor, folder))
        assert tuple(results) == metric.result_keys and max(results.values()) > 0
    torch.testing.assert_close(trial.G.state_dict(), tensors, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and torch.backends.cudnn.allow_tf32


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fid50k", "fd_dinov2_small", "pr50k3", "ppl_zend"])
def test_a_card_gives_the_cpus_result_and_gets_its_memory_back(reals, tmp_path, name):
    (metric,), trial = parse_metrics(name, 20), Trial(reals)
    weights = locate(metric.extractor, weights_folder(tmp_path / "weights"))
    trial.G.float()
    expected = trial.run(metric, weights=weights)
    trial.G.cuda()
    assert trial.run(metric, weights=weights, dataset_key="card") == pytest.approx(expected, rel=0.02)
    held = torch.cuda.memory_allocated()  # by now with the libraries' workspaces
    trial.run(metric, weights=weights, dataset_key="again")
    assert torch.cuda.memory_allocated() == held
