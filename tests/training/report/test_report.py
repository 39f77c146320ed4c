"""What goes into report.html. test_report_in_browser.py tests what comes out of it."""

import base64
import io
import json
import os
import re

import numpy as np
import pytest
from PIL import Image

from tests.support import run_files as files
from tests.support.run_files import add_health, add_score, add_tick, card, plan, snapshot_name, write_grid, write_json
from training.report.page import Report


@pytest.fixture
def updated(tmp_path):
    report = Report(tmp_path)

    def update(**best):
        report.update(best)
        page = (tmp_path / "report.html").read_text()
        run = json.loads(re.search('id="run">(.*?)</script>', page)[1])
        return run | {"pictures": dict(re.findall('<template id="(.*?)"><img src="data:.*?,(.*?)"', page))}

    return update


def numbers(text):
    return [None if word == "nan" else float(word) for word in text.split()]


def lines(run, title, key="y"):
    charts = [*run["training"], *run["cards"], *run["metrics"], *run["health"]["charts"]]
    (chart,) = (chart for chart in charts if chart["title"] == title)
    return {line["name"]: numbers(line[key]) for line in chart["series"]}


def picture(run, name):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(run["pictures"][name]))))


def rank_figures(*gib_and_waiting):
    return {
        f"Rank{rank}/{name}": value
        for rank, (gib, waiting) in enumerate(gib_and_waiting)
        for name, value in {"peak_gpu_mem_gb": gib, "work_sec": 10 - waiting, "waiting_sec": waiting}.items()
    }


def test_a_half_written_line_waits_for_its_end_and_a_broken_one_is_passed_over(tmp_path, updated):
    stats, line = tmp_path / "stats.jsonl", files.tick_line(8, {"Loss/G/loss": 2})
    add_tick(tmp_path, 4, {"Loss/G/loss": 1})
    files.append(stats, f'{{"Progress\n[]\n{line[:30]}')
    assert lines(updated(), "Losses")["Generator"] == [1]
    files.append(stats, line[30:])
    assert lines(updated(), "Losses")["Generator"] == [1, 2]


def test_an_update_reads_only_what_is_new(tmp_path, updated, monkeypatch):
    add_tick(tmp_path, 4, {"Loss/G/loss": 1})
    write_grid(tmp_path, "fakes000004.png", 50)
    add_health(tmp_path, 4, variety=1)
    updated()
    monkeypatch.setattr("training.report.page.read_health", lambda _: pytest.fail("health.jsonl was read again"))
    (tmp_path / "stats.jsonl").write_text(files.tick_line(4, {"Loss/G/loss": 9}))  # as long as the line was
    add_tick(tmp_path, 8, {"Loss/G/loss": 2})
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("a sheet was read again"))
    run = updated()
    assert lines(run, "Losses")["Generator"] == [1, 2]
    assert list(run["pictures"]) == ["fakes000004.png"]


def test_a_loss_that_is_no_number_leaves_a_gap_and_a_warning_but_an_absent_one_no_warning(tmp_path, updated):
    add_tick(tmp_path, 4, {"Loss/G/loss": 1, "Loss/r1_penalty": 1})
    add_tick(tmp_path, 8, {"Loss/G/loss": 2})
    assert updated()["warning"] is None
    add_tick(tmp_path, 12, {"Loss/G/loss": None})
    add_tick(tmp_path, 16, {"Loss/G/loss": float("inf")})
    run = updated()
    assert lines(run, "Losses")["Generator"] == [1, 2, None, None]
    assert "2 ticks, first at 12 kimg" in run["warning"]


def test_thinning_keeps_the_mean_the_spike_and_the_last_tick(tmp_path, updated):
    losses = [1] * 1001
    losses[501], losses[502] = 101, None
    (tmp_path / "stats.jsonl").write_text("".join(files.tick_line(n, {"Loss/G/loss": y}) for n, y in enumerate(losses)))
    run = updated()
    x = numbers(run["training"][0]["x"])
    assert (run["ticksPerPoint"], len(x), x[125], x[-1]) == (4, 251, 503, 1000)
    spike = [lines(run, "Losses", key)["Generator"][125] for key in ("low", "y", "high")]
    assert spike == [1, 34.33, 101]


def test_the_time_left_follows_the_recent_speed_and_not_the_first_tick(tmp_path, updated):
    files.write_options(tmp_path)
    for tick, (kimg, pace) in enumerate([(0.016, 900), (10, 2)]):
        add_tick(tmp_path, kimg, {"Progress/tick": tick, "Timing/sec_per_kimg": pace})
    assert updated()["progress"]["left"] == "3m 00s"


def test_figures_follow_a_card_from_rank_to_rank(tmp_path, updated):
    p40, p100 = card(0, "P40"), card(1, "P100")
    plans = [(0, plan(p40, p100)), (12, plan(card(7, "Undone"))), (8, plan(p100))]
    write_json(tmp_path / "manifest.json", {"plans": [files.plan_entry(*each) for each in plans]})
    add_tick(tmp_path, 4, rank_figures((20, 1), (10, 5)))
    add_tick(tmp_path, 8, rank_figures((21, 2), (15, 4)))
    add_tick(tmp_path, 12, rank_figures((14, 0)))
    run = updated()
    assert lines(run, "Card memory") == {"P40 (card 0)": [20, 21, None], "P100 (card 1)": [10, 15, 14]}
    assert lines(run, "Waiting") == {"P40 (card 0)": [10, 20, None], "P100 (card 1)": [50, 40, 0]}
    assert lines(run, "Shares").keys() == {"P40 (card 0)", "P100 (card 1)"}
    (alone,) = run["plan"]["ranks"]
    assert (alone["name"], alone["peak"]) == ("P100 (card 1)", 14) and "waiting" not in alone
    assert [entry["kimg"] for entry in run["plan"]["history"]] == [0, 8]


def test_the_fakes_are_listed_by_phase_without_a_phase_that_has_none(tmp_path, updated):
    p40 = card(0, "P40") | {"fakes": {"Gmain": 0, "Greg": 0, "Dmain": 3}}
    p100 = card(1, "P100") | {"fakes": {"Gmain": 8, "Greg": 0, "Dmain": 5}}
    write_json(tmp_path / "plan.json", plan(p40, p100))
    add_tick(tmp_path, 4, rank_figures((20, 1), (10, 5)))
    run = updated()
    assert [rank["fakes"] for rank in run["plan"]["ranks"]] == ["0 + 3", "8 + 5"]
    assert run["plan"]["notes"][0] == "The fakes are listed by phase: Gmain + Dmain."
    assert lines(run, "Fakes") == {"P40 (card 0)": [3], "P100 (card 1)": [13]}


def test_scores_are_put_in_order_and_the_best_is_marked_even_when_deleted(tmp_path, updated):
    add_score(tmp_path, "pr50k3", 8.5, {"pr50k3_precision": 0.6, "pr50k3_recall": None})
    upstream = {"results": {"pr50k3_precision": 0.5, "pr50k3_recall": 0.1}, "snapshot_pkl": f"run/{snapshot_name(4)}"}
    repeat = upstream | {"results": {"pr50k3_precision": 0.9, "pr50k3_recall": 0.9}, "seed": 1}
    files.append(tmp_path / "metric-pr50k3.jsonl", f"{json.dumps(upstream)}\n{json.dumps(repeat)}\n")
    run = updated(pr50k3=snapshot_name(8))
    assert numbers(run["metrics"][0]["x"]) == [4, 8.5]
    assert lines(run, "pr50k3") == {"precision": [0.5, 0.6], "recall": [0.1, None]}
    assert run["metrics"][0]["best"] == {"place": 1, "snapshot": snapshot_name(8), "kept": False}


def test_health_is_charted_against_the_reals_and_only_the_latest_findings_are_announced(tmp_path, updated):
    assert updated()["health"] == {"kimg": None, "findings": [], "charts": []}
    add_health(tmp_path, 4, variety=0.9, copies=0, copies_among_reals=0.01, leak_among_reals=0)
    files.append(tmp_path / "health.jsonl", '{"kimg": 6, "vari\n')
    add_health(tmp_path, 8, "copies", variety="damaged", copies=0.25, copies_among_reals=0.01)
    run = updated()
    assert [chart["title"] for chart in run["health"]["charts"]] == ["Variety", "Copies"]
    assert lines(run, "Variety") == {"Generated": [0.9, None], "Real": [1, 1]}
    assert lines(run, "Copies") == {"Generated": [0, 25], "Real": [1, 1]}
    assert run["health"]["findings"] == [{"name": "copies", "cures": []}]
    add_health(tmp_path, 12, score_trained=2, score_held_out=-1)
    run = updated()
    assert lines(run, "Held-out images") == {"Trained on": [None, None, 2], "Held out": [None, None, -1]}
    assert not run["health"]["findings"]


def test_a_grid_has_the_findings_of_the_latest_snapshot_within_its_kimg(tmp_path, updated):
    for name in ("fakes_init.png", "fakes000000.png", "fakes000004.png", "fakes000008.png"):
        write_grid(tmp_path, name, 0)
    for kimg, *findings in [(0.032, "leak"), (4.1, "collapse"), (4.9,), (8.1,), (8.9, "collapse")]:
        add_health(tmp_path, kimg, *findings)
    fakes = updated(fid=snapshot_name(4), kid=snapshot_name(8))["samples"]["fakes"]
    assert [grid["findings"] for grid in fakes] == [[], ["leak"], [], ["collapse"]]
    assert [grid["bestIn"] for grid in fakes] == [[], [], ["fid"], []]


def test_small_samples_keep_their_pixels(tmp_path, updated):
    files.write_options(tmp_path, resolution=32)
    pixels = np.random.default_rng(0).integers(256, size=(512, 768, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "reals.png")
    assert np.array_equal(picture(updated(), "reals.png"), pixels[: 8 * 32, : 8 * 32])


def test_sheets_may_be_rewritten_damaged_and_deleted(tmp_path, updated):
    path = tmp_path / "fakes000000.png"
    write_grid(tmp_path, path.name, 10)
    whole = path.read_bytes()
    assert picture(updated(), path.name).mean() == 10
    path.write_bytes(whole[:100])
    assert not updated()["pictures"]
    write_grid(tmp_path, path.name, 200)
    assert picture(updated(), path.name).mean() == 200
    path.unlink()
    assert not updated()["pictures"]


def test_a_long_run_of_noise_fits_ten_megabytes_with_its_first_best_and_last_sheets(tmp_path, updated):
    files.write_options(tmp_path, resolution=128)
    noise = np.random.default_rng(0).integers(2, size=(768, 768, 3), dtype=np.uint8) * 255
    Image.fromarray(noise).save(tmp_path / "fakes_init.png", compress_level=0)
    for name in ("reals.png", "reals_augmented.png"):
        os.link(tmp_path / "fakes_init.png", tmp_path / name)
    for kimg in range(200, 25001, 200):
        add_health(tmp_path, kimg, variety=0.1234, copies=0.1234, leak=0.1234)
        os.link(tmp_path / "fakes_init.png", tmp_path / f"fakes{kimg:06}.png")
    write_json(tmp_path / "plan.json", plan(*map(card, range(8))))
    figures = rank_figures(*[(12.345, 1.2345)] * 8)
    (tmp_path / "stats.jsonl").write_text("".join(files.tick_line(4 * n, figures) for n in range(6251)))

    kimg = [image_grid["kimg"] for image_grid in updated()["samples"]["fakes"]]
    assert kimg[0] is None and kimg[-1] == 25000 and max(np.diff(kimg[1:])) <= 2500
    dropped = max(set(range(200, 25001, 200)) - set(kimg))
    assert f"fakes{dropped:06}.png" in updated(fid=snapshot_name(dropped))["pictures"]
    assert (tmp_path / "report.html").stat().st_size < 10e6


FULL_PLAN = plan(card(0)) | {"skipped": [card(1) | {"reason": "busy"}], "notes": [""]}
CURE = {"finding": "leak", "advice": "", "command": ""}


def spoilt(value):
    """Copies of a JSON value, each with one part replaced."""
    yield from (None, "text", -1e308, [], {"a": 1})
    if isinstance(value, dict):
        yield from (value | {key: junk} for key in value for junk in spoilt(value[key]))
    elif isinstance(value, list):
        yield from ([junk] for junk in spoilt(value[0]))


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("manifest.json", {"plans": [files.plan_entry(0, FULL_PLAN)]}),
        ("plan.json", FULL_PLAN),
        ("training_options.json", {"recipe": {"kimg": 1}, "training_set_kwargs": {"resolution": 32, "max_size": 9}}),
        ("stats.jsonl", {"Progress/kimg": {"mean": 1}, "Timing/total_sec": {"mean": 1}, "timestamp": 1}),
        ("metric-fid.jsonl", {"results": {"fid": 1}, "kimg": 1, "snapshot_pkl": "other.pkl"}),
        ("health.jsonl", {"kimg": 1, "copies": 1, "findings": ["leak"], "cures": [CURE]}),
    ],
)
def test_a_value_of_the_wrong_kind_does_not_cost_the_rest_of_the_page(tmp_path, name, document):
    write_grid(tmp_path, "reals.png", 0)
    for junk in spoilt(document):
        (tmp_path / name).write_text(json.dumps(junk) + "\n")
        Report(tmp_path).update({"fid": "other.pkl"})
        assert '<template id="reals.png">' in (tmp_path / "report.html").read_text()
