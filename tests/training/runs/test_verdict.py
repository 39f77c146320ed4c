"""What --reproduce says of runs that differ: the verdict, and the evidence that it gathers from their folders."""

import json
import shutil
import zipfile

import pytest

from tests.support import ROOT
from tests.support.commands import manifest, statistics
from training.runs.comparison import compare_runs, loss_gap
from training.runs.verdict import Answer, Cause, Evidence, Gap, judge

ROUNDING, NOT_ROUNDING, CANNOT_TELL = Answer
PLAN, ARITHMETIC, CHANCE, CODE, DATA = Cause


def verdict(gaps, causes, precision="fp32", same_until=0, different_at=10**6, invariant=False):
    gaps = [Gap(step, step / 100, size) for step, size in gaps.items()]
    causes = causes if isinstance(causes, dict) else dict.fromkeys(causes, 0)
    return judge(Evidence(different_at, same_until, gaps, causes, precision), invariant)


@pytest.mark.parametrize(
    ("gaps", "causes", "more", "answer", "words"),
    [
        # The same final gap gets either answer, by how it began.
        ({1: 3e-7, 126: 0.55}, [PLAN], {}, ROUNDING, "--invariant"),
        ({1: 0.5, 126: 0.55}, [PLAN], {}, NOT_ROUNDING, "more than rounding in fp32"),
        ({1: 3e-7, 10**6: 0.55}, [CHANCE], {}, ROUNDING, "--deterministic"),
        ({1: 0, 126: 0.55}, [CHANCE], {"different_at": 1}, ROUNDING, "as small as rounding"),
        # The same first gap gets each answer, by the precision.
        ({1: 3e-2}, [PLAN], {"precision": "fp16"}, ROUNDING, "fp16"),
        ({1: 3e-2}, [PLAN], {}, CANNOT_TELL, "large for rounding"),
        ({1: 3e-2}, [PLAN], {"precision": "fp64"}, NOT_ROUNDING, "fp64"),
        ({1: 3e-7}, [PLAN, DATA], {}, NOT_ROUNDING, "dataset"),
        ({}, [PLAN], {}, CANNOT_TELL, "no tick"),
        ({1: 0, 126: 0}, [PLAN], {}, CANNOT_TELL, "no tick"),
        ({126: 0.5}, [PLAN], {}, CANNOT_TELL, "in 126 steps"),
        ({126: 0.5}, [], {}, CANNOT_TELL, "in 126 steps"),
        ({1: 3e-7}, [], {}, CANNOT_TELL, "nothing that is recorded"),
        ({1: 1e-15, 2: 1e-15, 3: 0.1}, [PLAN], {"precision": "fp64"}, CANNOT_TELL, "at 0.03 kimg it jumps"),
        ({1: 3e-7, 126: 0.55}, [PLAN, CODE], {}, CANNOT_TELL, "source code"),
        ({1: 3e-7, 126: 1e-5}, [CODE], {}, ROUNDING, "as small as rounding"),
        # A difference in the set-up explains only what came after it.
        ({1: 0, 126: 0.2}, {PLAN: 126}, {}, NOT_ROUNDING, "parted widely"),
        ({1: 3e-2}, [], {}, NOT_ROUNDING, "parted widely"),
        ({1: 0, 126: 0.2}, {PLAN: 100}, {}, CANNOT_TELL, "in 125 steps"),
        ({101: 0.2}, {PLAN: 100}, {"same_until": 100}, NOT_ROUNDING, "so soon"),
        ({1: 3e-7, 126: 0.55}, [PLAN], {"invariant": True}, CANNOT_TELL, "the same bits under any plan"),
        ({1: 0, 126: 0.55}, [PLAN], {"invariant": True}, NOT_ROUNDING, "the same bits under any plan"),
    ],
)
def test_the_verdict_goes_by_how_the_difference_began(gaps, causes, more, answer, words):
    found = verdict(gaps, causes, **more)
    assert found.answer is answer and words in found.reason


def test_other_card_models_explain_an_invariant_runs_difference_and_get_no_advice_about_plans():
    found = verdict({1: 3e-7, 126: 0.55}, [PLAN, ARITHMETIC], invariant=True)
    assert found.answer is ROUNDING and "--invariant" not in found.reason


@pytest.mark.parametrize(
    ("name", "first", "second", "gap"),
    [
        ("Loss/G/loss", (4, 0), (5, 0), 0.2),
        ("Loss/scores/real", (1e-9, 2), (-1e-9, 2), 1e-9),
        ("Loss/scores/real", (0, 3), (0, 4), 0.25),
        ("Loss/D/reg", (0, 0), (0, 0), 0),
        ("Loss/D/reg", (None, None), (None, None), 0),
        ("Loss/D/reg", (1, 0), (None, None), 2),
        ("Loss/D/reg", (1, 0), ("text", 0), 0),
        ("Loss/signs/real", (1, 0), (0.5, 0.8), 0),
        ("Timing/total_sec", (1, 0), (2, 0), 0),
    ],
)
def test_a_gap_is_a_share_of_the_losss_size(name, first, second, gap):
    lines = ({name: {"num": 4, "mean": mean, "std": std}} for mean, std in (first, second))
    assert loss_gap(*lines) == pytest.approx(gap)


@pytest.fixture
def released(tmp_path):
    """A float64 run of an earlier release, with ticks after steps 1 and 5."""
    zipfile.ZipFile(ROOT / "tests/fixtures/run-1c7dd6b.zip").extractall(tmp_path)
    return tmp_path / "runs/three-cards"


def rewrite(folder, record, ticks):
    (folder / "manifest.json").write_text(json.dumps(record))
    (folder / "stats.jsonl").write_text("".join(f"{json.dumps(tick)}\n" for tick in ticks))


def as_if_made_again(folder, gaps, **plan):
    """A copy with other digests, those changes to its plan, and losses that are so far off in each tick."""
    again = shutil.copytree(folder, folder.with_name("again"), ignore=shutil.ignore_patterns("*.pkl"))
    record, ticks = manifest(folder), statistics(folder)
    record["plans"][0] |= plan
    for entry in record["snapshots"]:
        entry["digest"] = "other"
    for tick, gap in zip(ticks, gaps, strict=True):
        tick["Loss/G/loss"] |= {key: tick["Loss/G/loss"][key] * (1 - gap) for key in ("mean", "std")}
    rewrite(again, record, ticks)
    return again


@pytest.mark.parametrize(
    ("gap", "plan", "invariant", "answer", "words"),
    [
        (1e-13, {"threads": 2}, False, ROUNDING, "the threads: 1 before, 2 now"),
        (1e-13, {"threads": 2}, True, CANNOT_TELL, "under any plan"),
        (1e-13, {"unit_digests": ["b2"]}, True, ROUNDING, "a trial unit's digest: a1 before, b2 now"),
        (1e-13, {"kernels": False}, True, ROUNDING, "the kernels: True before, False now"),
        (1e-6, {"threads": 2}, False, NOT_ROUNDING, "in step 1: at 0.01 kimg the losses are apart by 1.0e-06"),
        (1e-6, {"cpu_instructions": "AVX512"}, False, ROUNDING, "first weights are drawn in fp32"),
        (3e-2, {"numerics": ["fp32 NCHW", "fp16 NHWC"]}, False, ROUNDING, "rounding in fp16 may"),
        (1e-13, {"source": {"revision": None, "digest": "new"}}, False, CANNOT_TELL, "1.0e-04 at 0.05 kimg"),
    ],
)
def test_the_evidence_comes_from_both_folders(released, gap, plan, invariant, answer, words):
    if invariant:
        record = manifest(released)
        record["plans"][0]["unit_digests"] = ["a1"]
        rewrite(released, record, statistics(released))
    same, report = compare_runs(released, as_if_made_again(released, [gap, 1e-4], **plan))
    assert not same and report.splitlines()[-1].startswith(answer.value) and words in report, report


def test_ticks_that_cover_other_steps_are_not_compared(released):
    again = as_if_made_again(released, [1e-13, 0.9], threads=2)
    ticks = statistics(again)
    ticks[1]["Loss/G/loss"]["num"] -= 10
    rewrite(again, manifest(again), ticks)
    report = compare_runs(released, again)[1]
    assert ROUNDING.value in report and "9.0e-01" not in report


def test_a_branch_has_its_first_ticks_in_its_parents_folder_while_that_holds_the_same_run(released):
    again = as_if_made_again(released, [1e-13, 1e-4], threads=2)
    record, ticks, branch = manifest(released), statistics(released), released.with_name("branch")
    branch.mkdir()
    parent = {"run": str(released), "step": 1, "kimg": 0.01, "file": None, "plans": record["plans"]}
    own = {"plans": [record["plans"][0] | {"step": 1, "kimg": 0.01}], "snapshots": record["snapshots"][1:]}
    rewrite(branch, record | own | {"parent": parent}, ticks[1:])
    assert ROUNDING.value in compare_runs(branch, again)[1]
    rewrite(released, record | {"plans": [record["plans"][0] | {"started": "later"}]}, ticks)
    assert CANNOT_TELL.value in compare_runs(branch, again)[1]
