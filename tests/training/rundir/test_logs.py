"""A run folder's logs, after people and other programs have written to them."""

import json

from metrics.catalogue import METRICS
from training.rundir.logs import Reals, best_scores, best_snapshots, has_score, recorded_scores, rewind, scored_kimgs


def write_lines(path, *records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_going_back_drops_later_lines_and_keeps_those_that_it_cannot_place(tmp_path):
    ticks = [{"Progress/tick": {"mean": tick}} for tick in range(3)]
    write_lines(tmp_path / "stats.jsonl", ticks[0], {"note": "new fan"}, *ticks[1:])
    write_lines(tmp_path / "metric-is50k.jsonl", {"kimg": 4}, {"kimg": None}, {"kimg": 8})
    rewind(tmp_path, step=125, tick=2, kimg=4)
    assert read_lines(tmp_path / "stats.jsonl") == [ticks[0], {"note": "new fan"}, ticks[1]]
    assert read_lines(tmp_path / "metric-is50k.jsonl") == [{"kimg": 4}, {"kimg": None}]


def test_a_line_without_results_does_not_hide_the_best_snapshot(tmp_path):
    write_lines(
        tmp_path / "metric-fid50k_full.jsonl",
        {"results": {"fid50k_full": 9}, "snapshot_pkl": "first.pkl", "kimg": 4},
        {"results": None, "snapshot_pkl": "second.pkl", "kimg": 8},
        {"results": {"fid50k_full": 7}, "snapshot_pkl": "third.pkl", "kimg": 12},
    )
    assert best_snapshots(tmp_path) == {"fid50k_full": "third.pkl"}
    assert scored_kimgs(tmp_path, METRICS["fid50k_full"]) == [4, 8, 12]


def score(snapshot, value, **more):
    return {"results": {"fid50k": value}, "snapshot_pkl": snapshot, "data": None, **more}


def test_only_seed_0_ranks_the_snapshots_however_the_others_turn_out(tmp_path):
    lucky = [score("a.pkl", 1, seed=1), score("b.pkl", 99, seed=1), score("c.pkl", 2, seed=7)]
    write_lines(path := tmp_path / "metric-fid50k.jsonl", score("a.pkl", 9), score("b.pkl", 8, seed=0), *lucky)
    assert best_scores(tmp_path) == {"fid50k": ("b.pkl", 8)}
    assert has_score(tmp_path, "c.pkl")
    write_lines(path, *lucky)
    assert best_scores(tmp_path) == {}


def test_a_snapshot_counts_as_scored_only_with_that_seed_and_against_those_reals(tmp_path):
    write_lines(
        tmp_path / "metric-fid50k.jsonl",
        {"results": {"fid50k": 1}, "snapshot_pkl": "a.pkl", "kimg": 4},
        score("a.pkl", 2, seed=3),
        score("a.pkl", 3, seed=4, replaced=True),
        score("a.pkl", None, seed=5),
        score("a.pkl", 4, seed=3, data="/other.zip"),
        score("a.pkl", 5, mirror=True),
    )

    def recorded(**reals):
        found = recorded_scores(tmp_path, METRICS["fid50k"], Reals(**reals))
        return {seed: results["fid50k"] for (_, seed), results in found.items()}

    assert (recorded(), recorded(data="/other.zip"), recorded(mirror=True)) == ({0: 1, 3: 2}, {3: 4}, {0: 5})
    assert best_scores(tmp_path) == {"fid50k": ("a.pkl", 1)}
