"""`python -m training.runs table`, on run folders that are written without training."""

import csv
import io
import json
import re
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dnnlib.errors import InputError
from dnnlib.text import printable
from tests.support import ROOT
from tests.support import run_files as files
from tests.support.commands import assert_refused, python
from training.report.groups import Group, Sample, grouped, names_of
from training.report.overview import overview_of
from training.report.summary import Row, Summary, summarise
from training.report.table_formats import formatted

FID = "fid50k_full"


def write(folder, scores=(), options=None, **recipe):
    """A finished run, with those FIDs by their kimg."""
    files.write_run(folder, options, **recipe)
    files.write_json(folder / ".lock", {"stage": "finished"})
    for kimg, score in dict(scores).items():
        files.add_score(folder, FID, kimg, {FID: score})
    return folder


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    files.write_json(folder / "manifest.json", manifest)


def runs_in(outdir):
    return list(map(overview_of, sorted(outdir.iterdir())))


def table(outdir, **flags):
    return json.loads(formatted(summarise(runs_in(outdir), **flags), "json"))


def figures(row, name=FID):
    found = row["metrics"][name]
    return found["kimg"], found["mean"], found["std"], found["n"], found["best"]["mean"]


def warns(document, *words):
    return any(all(word in warning for word in words) for warning in document["warnings"])


@pytest.fixture
def study(tmp_path):
    for seed, (early, late) in enumerate([(30, 10), (8, 12), (40, 14)]):
        write(tmp_path / f"gamma10-seed{seed}", {4: early, 8: late}, gamma=10, seed=seed)
    write(tmp_path / "gamma2-seed0", {4: 50, 8: 20}, gamma=2)
    return tmp_path


def test_a_lucky_repeat_of_a_score_changes_no_figure(study):
    before = table(study)
    line = {"results": {FID: 1}, "metric": FID, "snapshot_pkl": "network-snapshot-000008.pkl", "data": None}
    for seed in (0, 2):
        files.append(study / f"gamma2-seed0/metric-{FID}.jsonl", json.dumps(line | {"seed": seed}) + "\n")
    assert table(study) == before


def test_a_row_has_the_mean_and_the_sample_deviation_of_its_seeds(study):
    files.add_tick(study / "gamma10-seed1", 13, {"Rank0/peak_gpu_mem_gb": 7.5, "Timing/sec_per_kimg": 900})
    result = python("-m", "training.runs", "table", study)
    assert (result.returncode, result.stderr) == (0, "")
    head, _, *rows, _ = (re.split(r"\s\s+", line) for line in result.stdout.splitlines())
    assert head == ["Runs", "gamma", "n", f"{FID} at 8 kimg", f"Best {FID}", "s/kimg", "Peak GiB", "Cards"]
    assert rows == [
        ["gamma2-seed0", "2", "1", "20.0", "20.0", "50.00", "-", "Tesla P100"],
        ["gamma10", "10", "3", "12.0 ± 2.0", "10.7 ± 3.1", "50.00", "7.50", "Tesla P100"],
    ]
    lone, three = csv.DictReader(io.StringIO(formatted(summarise(runs_in(study)), "csv")))
    assert lone[f"{FID} std"] == "" and float(three[f"best {FID} std"]) == pytest.approx((28 / 3) ** 0.5)


def test_the_finished_run_that_is_furthest_behind_sets_the_kimg_unless_a_flag_does(study):
    behind = write(study / "gamma2-seed1", {4: 70}, gamma=2, seed=1)
    document = table(study)
    assert [figures(row)[:2] for row in document["rows"]] == [(4, 60), (4, 26)]
    assert warns(document, "4 to 8 kimg", "more chances")
    assert figures(table(study, kimg=8)["rows"][0]) == (8, 20, None, 1, 20)

    # A run that has failed holds nobody back, and its early score does not pass for a best.
    files.write_json(behind / ".lock", {"stage": "failed"})
    document = table(study)
    assert figures(document["rows"][0]) == (8, 20, None, 1, 20) and warns(document, "missing at 8", "gamma2-seed1")
    assert warns(document, "gamma2-seed1 (failed") and not warns(document, "more chances")
    assert formatted(summarise(runs_in(study)), "text").count("20.0 (n=1)") == 2
    assert figures(table(study, kimg=4)["rows"][1])[-1] == 26
    with pytest.raises(InputError, match="scores at 8, 4"):
        table(study, kimg=6)


def test_other_batches_are_compared_at_nearly_equal_kimg_and_runs_with_none_in_common_at_their_own(tmp_path):
    write(tmp_path / "a", {200: 9, 400: 7, 600: 1}, batch=32)
    write(tmp_path / "b", {201.6: 8, 403.2: 6}, batch=64)
    document = table(tmp_path)
    assert [figures(row)[1] for row in document["rows"]] == [7, 6] and warns(document, "at 400 to 403.2")
    assert f"{FID} at 600 kimg" in formatted(summarise(runs_in(tmp_path), 610), "text")
    write(tmp_path / "c", {100: 30}, batch=128)
    assert [figures(row)[:2] for row in table(tmp_path)["rows"]] == [(600, 1), (403.2, 6), (100, 30)]
    assert "30.00 at 100 kimg" in formatted(summarise(runs_in(tmp_path)), "md")


def test_the_best_snapshot_follows_the_metrics_direction_and_gives_all_its_figures(tmp_path):
    run = write(tmp_path / "a")
    for kimg, precision, recall, inception in [(4, 0.9, 0.1, 2), (8, 0.5, 0.4, 7), (12, 0.6, 0.3, 5)]:
        files.add_score(run, "pr50k3", kimg, {"pr50k3_precision": precision, "pr50k3_recall": recall})
        files.add_score(run, "is50k", kimg, {"is50k_mean": inception, "is50k_std": 1})
    files.add_score(run, "of_another_program", 4, {"of_another_program": 1})
    best = {name: each["best"]["mean"] for name, each in table(tmp_path)["rows"][0]["metrics"].items()}
    assert best == {"is50k_mean": 7, "pr50k3_precision": 0.5, "pr50k3_recall": 0.4}


def test_a_snapshot_counts_once_and_other_reals_get_a_column_of_their_own(tmp_path):
    run = write(tmp_path / "a", {4: 30})
    entry = {"step": 260, "kimg": 8.32, "file": files.snapshot_name(8), "digest": "0"}
    edit(run, lambda manifest: manifest["snapshots"].append(entry))
    for score, more in [(1, {}), (20, {}), (2, {"replaced": True}), (3, {"data": "test.zip"})]:
        line = {"results": {FID: score}, "snapshot_pkl": entry["file"], "data": None, **more}
        files.append(run / f"metric-{FID}.jsonl", json.dumps(line) + "\n")
    (row,) = table(tmp_path)["rows"]
    assert figures(row) == (8.32, 20, None, 1, 20) and figures(row, f"{FID} against test.zip")[1] == 3


def test_a_score_that_is_not_finite_is_named_and_reaches_no_figure(study):
    files.add_score(study / "gamma10-seed0", FID, 8, {FID: float("nan")})
    document = table(study)
    assert figures(document["rows"][1])[:2] == (4, 26) and warns(document, "not finite", "gamma10-seed0")


def change_cards(manifest):
    manifest["plans"][0]["plan"] = files.plan(files.card(0, "Tesla P40"), files.card(1), simulated=True)


@pytest.mark.parametrize(
    ("change", "rows", "warning"),
    [
        (lambda manifest: manifest["options"].update(data="/moved.zip", desc="b", deterministic=True), 1, None),
        (lambda manifest: manifest["recipe"].update(kimg=999), 1, None),
        (change_cards, 1, "Tesla P100 + Tesla P40 (simulated)"),
        (lambda manifest: manifest["plans"][0]["source"].update(digest="1"), 1, "2 versions of the code"),
        (lambda manifest: manifest["dataset"].update(digest="1"), 2, "other data"),
        (lambda manifest: manifest["dataset"].update(digest="1", resolution=16), 2, "of 16 px"),
        (lambda manifest: (manifest["dataset"].update(digest="1"), manifest["options"].update(cond=True)), 2, None),
        (lambda manifest: manifest["options"].update(precision="fp16"), 2, None),
        (lambda manifest: manifest["options"].update(transfer={"path": "a.pkl", "sha256": "1"}), 2, None),
        (lambda manifest: manifest["recipe"].update(blur_kimg=3), 2, None),
        (lambda manifest: manifest.pop("recipe"), 1, "Left out"),
    ],
)
def test_only_what_a_run_learns_from_sets_it_apart(tmp_path, change, rows, warning):
    write(tmp_path / "a", {4: 1})
    edit(write(tmp_path / "b", {4: 2}, seed=1), change)
    document = table(tmp_path)
    assert len(document["rows"]) == rows
    assert warns(document, warning) if warning else not document["warnings"]


def test_the_subsets_that_seeds_choose_from_one_dataset_are_one_experiment(tmp_path):
    write(tmp_path / "a", {4: 1}, {"subset": 5})
    edit(write(tmp_path / "b", {4: 2}, {"subset": 5}, seed=1), lambda manifest: manifest["dataset"].update(digest="1"))
    assert [row["n"] for row in table(tmp_path)["rows"]] == [2]


def test_runs_that_were_changed_in_the_same_way_share_a_row_that_says_so(tmp_path):
    for name, seed in (("straight", 0), ("retuned", 1), ("branch", 2)):
        write(tmp_path / name, {8: seed}, gamma=5, seed=seed)
    before = [files.plan_entry(0)]

    def change(manifest, **earlier):
        manifest["plans"] = [files.plan_entry(4, recipe=manifest["recipe"])]
        manifest.update(earlier or {"plans": before + manifest["plans"]})

    edit(tmp_path / "retuned", change)
    parent = {"run": "/runs/parent", "step": 125, "kimg": 4, "file": None, "plans": before}
    edit(tmp_path / "branch", lambda manifest: change(manifest, parent=parent))
    changes = {row["n"]: row["changes"] for row in table(tmp_path)["rows"]}
    assert changes == {1: [], 2: ["At 4 kimg: --gamma changes from 0.5 to 5."]}


def test_one_seed_is_one_sample_however_often_it_was_run(tmp_path):
    write(tmp_path / "short", {4: 1})
    files.add_tick(longer := write(tmp_path / "longer", {4: 3}), 16, {})
    edit(longer, change_cards)
    document = table(tmp_path)
    assert [figures(row)[1:4] for row in document["rows"]] == [(3, None, 1)] and warns(document, "same", "short")
    assert len(table(tmp_path, by=["gpus"])["rows"]) == 2


def test_quick_metrics_of_different_sizes_are_never_averaged(tmp_path):
    for seed, name in enumerate(("fid_quick100", "fid_quick500")):
        files.add_score(write(tmp_path / name, seed=seed), name, 4, {name: seed})
    document = table(tmp_path)
    assert [each["n"] for each in document["rows"][0]["metrics"].values()] == [1, 1]
    assert warns(document, "fid_quick100 is missing", "number of images")


def test_groups_have_the_names_that_their_runs_share_and_no_two_the_same(tmp_path):
    names = ["00000-faces", "00001-faces", "00002-faces", "00003-faces", "seed0-x", "seed1-x", "b", "c"]
    runs = [overview_of(write(tmp_path / name, gamma=place // 2, seed=place % 2)) for place, name in enumerate(names)]
    assert names_of(grouped(runs)) == ["00000-faces and 1 more", "00002-faces and 1 more", "x", "b and 1 more"]


def test_the_runs_of_earlier_releases_have_rows(tmp_path):
    for name in ("runs-format-1.zip", "run-1c7dd6b.zip"):
        zipfile.ZipFile(ROOT / "tests/fixtures" / name).extractall(tmp_path)
    rows = {row["name"]: row for row in table(tmp_path / "runs")["rows"]}
    assert len(rows) == 3 and all(row["sec_per_kimg"]["mean"] and row["peak_host_gib"] for row in rows.values())
    assert rows["three-cards"]["cards"] == ["2 x Tesla P100-PCIE-16GB + Tesla P40 (simulated)"]


def named(name):
    """A table whose one row has that name, and has it as a setting and as its cards too."""
    return Summary([], [Row(name, Group(()), {"desc": name}, (), {}, Sample.of([]), None, None, [name])], [])


PIECES = [*"\\`*_[]()<>|&~$#%^{}!=+-@:;,\"'\t\n\x1b a1é", "\udcff", "www.", "&lt;"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1).map("".join).filter(lambda name: name == name.strip(" "))


@given(NAMES)
@example("[a](http://b) <img src=x> __init__ ~~a~~")
@settings(max_examples=60)
def test_a_name_stays_text_in_markdown(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(formatted(named(name), "md"))
    cells = [tokens[place + 1].children for place, token in enumerate(tokens) if token.type == "td_open"]
    assert len(cells) == 6
    for cell in (cells[0], cells[1], cells[-1]):
        assert [(part.type, part.content) for part in cell] == [("text", printable(name))]


@given(NAMES)
@example('=HYPERLINK("http://a")')
@example("1e5")
@settings(max_examples=60)
def test_a_name_is_no_formula_in_a_spreadsheet(name):
    (row,) = csv.DictReader(io.StringIO(formatted(named(name), "csv")))
    assert row["name"] == row["desc"] == row["cards"] and row["name"] in (printable(name), f"'{printable(name)}")
    assert row["name"][0] not in "=+-@\t" and row["name"] != "1e5"


def test_a_name_stays_text_in_latex_and_on_a_terminal():
    row = formatted(named("[a_b] & 5% \\input{x}--$^\x1b"), "latex").splitlines()[6]
    assert row.startswith(
        r"{[}a\_b] \& 5\% \textbackslash{}input\{x\}-{}-\$\textasciicircum{}\textbackslash{}x1b & {[}a"
    )
    assert formatted(named("\x1b[2J\n"), "text").splitlines()[2].startswith("\\x1b[2J\\n ")


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--by workers", "does not keep"), ("--by gama", "Did you mean 'gamma'"), ("--kimg nan", "finite")],
)
def test_a_mistake_gets_one_message(study, flags, words):
    assert_refused(python("-m", "training.runs", "table", study, *flags.split()), words)
