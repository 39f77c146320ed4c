import json
import pickle

import pytest

from dnnlib.errors import InputError
from metrics.catalogue import METRICS, parse_metrics


def test_upstreams_names_give_upstreams_result_keys():
    metrics = parse_metrics("fid50k_full, PR50k3_full,is50k,ppl2_wend,fid50k_full,")
    assert [metric.result_keys for metric in metrics] == [
        ("fid50k_full",),
        ("pr50k3_full_precision", "pr50k3_full_recall"),
        ("is50k_mean", "is50k_std"),
        ("ppl2_wend",),
    ]
    assert [(metric.ranking_key, metric.lower_is_better) for metric in metrics] == [
        ("fid50k_full", True),
        ("pr50k3_full_recall", False),
        ("is50k_mean", False),
        ("ppl2_wend", True),
    ]
    assert pickle.loads(pickle.dumps(metrics)) == metrics


@pytest.mark.parametrize("size", ["", "_small"])
def test_precision_and_recall_on_dinov2_rank_by_recall_and_have_room_for_their_distances(size):
    metric, frechet = parse_metrics(f"pr_dinov2{size},fd_dinov2{size}", 500)
    assert metric.result_keys == (f"pr_dinov2{size}_quick500_precision", f"pr_dinov2{size}_quick500_recall")
    assert metric.ranking_key.endswith("_recall") and not metric.lower_is_better
    assert metric.extractor == frechet.extractor
    assert metric.card_bytes() - frechet.card_bytes() > 2 * 4096 * 4096 * 4  # a tile of distances, and its copy


@pytest.mark.parametrize("text", ["none", "None", ""])
def test_none_means_no_metric(text):
    assert parse_metrics(text) == ()


@pytest.mark.parametrize("count", [10, 50_000])
def test_quick_variants_have_keys_of_their_own_that_read_back(count):
    standard = {key for metric in METRICS.values() for key in metric.result_keys}
    for quick in parse_metrics(",".join(METRICS), count):
        assert quick.name.endswith(f"_quick{count}") and "50k" not in quick.name
        assert not standard.intersection(quick.result_keys)
        assert (quick.num_fakes, quick.max_reals) == (count, count)
        assert parse_metrics(quick.name) == (quick,)


def test_metrics_that_become_the_same_are_computed_once():
    assert [metric.name for metric in parse_metrics("fid50k,fid50k_full,fid_quick99", 500)] == ["fid_quick500"]


@pytest.mark.parametrize(
    ("text", "count", "words"),
    [
        ("fid", None, "'fid' is no metric.*fid50k_full"),
        ("none,fid50k", None, "none alone"),
        ("fid50k_quick500", None, "is no metric"),
        ("fid_quick9", None, "--metrics fid_quick9: .* from 10 to 50,000"),
        ("fid50k", 0, "--num-images 0"),
        ("fid50k", 50_001, "--num-images 50001"),
    ],
)
def test_a_wrong_name_or_count_is_refused(text, count, words):
    with pytest.raises(InputError, match=words):
        parse_metrics(text, count)


def test_a_record_is_one_line_with_upstreams_fields():
    line = METRICS["fid50k"].record({"fid50k": 3.5}, 202.0, 2, "a\nb.pkl")
    record = json.loads(line)
    assert "\n" not in line and record.pop("timestamp") > 1.7e9
    assert record == {
        "results": {"fid50k": 3.5},
        "metric": "fid50k",
        "total_time": 202.0,
        "total_time_str": "3m 22s",
        "num_gpus": 2,
        "snapshot_pkl": "a\nb.pkl",
    }
