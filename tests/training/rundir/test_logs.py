"""A run folder's logs, after people and other programs have written to them."""

import json

from metrics.catalogue import METRICS
from training.rundir.logs import best_snapshots, rewind, scored_kimgs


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
