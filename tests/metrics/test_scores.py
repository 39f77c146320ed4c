import itertools
import math

import numpy as np
import pytest
import torch

from metrics import scores
from metrics.cache import Cached

CPU = torch.device("cpu")


def go_on():
    pass


def frechet(first, second):
    def sums(rows):
        moments = scores.FeatureMoments()
        for part in torch.from_numpy(rows).split(7):
            moments.add(part)
        return moments.sums()

    return scores.frechet_distance(sums(first), sums(second))


def precision_recall(reals, fakes):
    return scores.precision_recall(reals, scores.neighbour_radii(reals, CPU, go_on), fakes, CPU, go_on)


def clouds(reals=300, fakes=200, width=6):
    random = np.random.default_rng(0)
    mixing = np.eye(width) + 0.3 * random.normal(size=(width, width))
    return np.float32(random.normal(size=(reals, width))), np.float32(random.normal(0.4, size=(fakes, width)) @ mixing)


def test_frechet_distance_of_two_planes_gaussians_is_the_closed_form():
    """In two dimensions the trace of the root of M is sqrt(tr M + 2 sqrt(det M))."""
    x, y = map(np.float64, clouds(width=2))
    a, b = np.cov(x.T, bias=True), np.cov(y.T, bias=True)
    root = math.sqrt(np.trace(a @ b) + 2 * math.sqrt(np.linalg.det(a @ b)))
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(a + b) - 2 * root
    assert frechet(x, y) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 0.5), (3, -1), (0, 2)])
def test_frechet_distance_stays_exact_with_fewer_images_than_features(scale, shift):
    x = np.float64(clouds(reals=12, width=100)[0]) + 3
    y = x.mean(0) + shift + scale * (x - x.mean(0))
    assert frechet(x, y) == pytest.approx(100 * shift**2 + (scale - 1) ** 2 * x.var(0).sum(), abs=1e-9)


def test_kernel_distance_is_the_unbiased_sum_over_pairs():
    reals, fakes = map(np.float64, clouds(9, 8))
    subsets = [(np.array([0, 4, 8, 2]), np.array([7, 1, 2, 3])), (np.arange(4), np.arange(4, 8))]

    def mean_kernel(pairs):
        return np.mean([(a @ b / 6 + 1) ** 3 for a, b in pairs])

    expected = [
        mean_kernel(itertools.combinations(reals[r], 2))
        + mean_kernel(itertools.combinations(fakes[f], 2))
        - 2 * mean_kernel(itertools.product(reals[r], fakes[f]))
        for r, f in subsets
    ]
    assert scores.kernel_distance(reals, fakes, subsets, CPU, go_on) == pytest.approx(np.mean(expected), rel=1e-12)


@pytest.mark.parametrize("tile", [1, 3, 4096])
def test_precision_and_recall_of_points_on_a_line(monkeypatch, tile):
    """The reals' radii reach from -3 to 12. Those of the fakes reach from -1 to 2, and from 8 upwards."""
    monkeypatch.setattr(scores, "_TILE_ROWS", tile)
    reals = np.arange(10, dtype=np.float16)[:, None]
    fakes = np.float16([0, 0.25, 0.5, 1, 12, 13, 14, 16])[:, None]
    assert precision_recall(reals, fakes) == (5 / 8, 5 / 10)


def test_precision_and_recall_take_memory_by_the_tile_and_not_by_the_table(monkeypatch):
    monkeypatch.setattr(scores, "_TILE_ROWS", 100)
    with torch.profiler.profile(profile_memory=True) as profile:
        precision_recall(*map(np.float16, clouds(600, 400, width=64)))
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 100 * 100 * 4 <= largest < 2 * 100 * 100 * 4


def test_inception_score_counts_the_confident_classes_of_each_tenth():
    classes = np.concatenate([np.arange(12) % kinds for kinds in (1, 2, 3, 4, 6) * 2])
    assert scores.inception_score(np.float32(np.eye(8)[classes] * 1000)) == pytest.approx((3.2, math.sqrt(2.96)))


def test_the_outer_percent_of_path_lengths_is_left_out():
    values = np.concatenate([[1e9, -1e9, 1e8, -5], np.arange(197.0)])
    assert scores.trimmed_mean(values) == 98


def test_any_damage_to_cached_statistics_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("SG2_CACHE_DIR", str(tmp_path))
    cached, arrays = Cached("subject"), [np.arange(12.0).reshape(4, 3), np.ones(4)]
    assert cached.load(2) is None
    cached.save(arrays)
    (file,) = (tmp_path / "metrics").iterdir()
    whole, misses = file.read_bytes(), 0
    for place in range(len(whole)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        if (found := cached.load(2)) is None:
            misses += 1
        else:  # the bit of a date or the like
            assert [array.tolist() for array in found] == [array.tolist() for array in arrays]
    assert len(whole) / 2 < misses < len(whole)


@pytest.mark.crosscheck
class TestAgainstTorchFidelity:
    def test_frechet_distance(self):
        from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

        tables = [np.float64(table) for table in clouds(width=64)]
        theirs = [fid_features_to_statistics(torch.from_numpy(table)) for table in tables]
        for statistics, table in zip(theirs, tables, strict=True):
            statistics["sigma"] *= 1 - 1 / len(table)  # it divides by N - 1
        expected = fid_statistics_to_metric(*theirs, verbose=False)["frechet_inception_distance"]
        assert frechet(*tables) == pytest.approx(expected, rel=1e-10)

    def test_kernel_distance(self):
        from torch_fidelity.metric_kid import kid_features_to_metric

        tables, random = [np.float64(table) for table in clouds()], np.random.RandomState(5)
        subsets = [[random.choice(len(table), 50, replace=False) for table in tables] for _ in range(100)]
        expected = kid_features_to_metric(*map(torch.from_numpy, tables), kid_subset_size=50, rng_seed=5, verbose=False)
        found = scores.kernel_distance(*tables, subsets, CPU, go_on)
        assert found == pytest.approx(expected["kernel_inception_distance_mean"], rel=1e-10)

    def test_precision_and_recall(self, monkeypatch):
        from torch_fidelity.metric_prc import calculate_precision_recall_full

        monkeypatch.setattr(scores, "_TILE_ROWS", 64)
        reals, fakes = clouds()
        expected = calculate_precision_recall_full(torch.from_numpy(fakes), torch.from_numpy(reals))
        assert precision_recall(reals, fakes) == pytest.approx(expected, rel=1e-6)

    def test_inception_score(self):
        from torch_fidelity.metric_isc import isc_features_to_metric

        logits = clouds(reals=205)[0] * 3
        expected = isc_features_to_metric(torch.from_numpy(logits), shuffle=False)
        assert scores.inception_score(logits) == pytest.approx(tuple(expected.values()), rel=1e-10)
