"""`training.train`, `training.plan` and `training.Run`, as a program uses them."""

import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import training
from tests.support import ROOT, thorough
from tests.support import run_files as files
from tests.support.commands import MINIMAL, last_digest, python, train
from tests.support.weights import add_vgg16

# A step is 0.004 kimg, and a tick two steps.
SMALL = {"cfg": "auto", "cbase": 128, "cmax": 8, "subset": 48, "resolution": 8, "z_dim": 8, "w_dim": 8}
SMALL |= {"workers": 1, "batch": 4, "tick": 0.008}


def surroundings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    of_torch = torch.get_num_threads(), torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    return (
        handlers,
        dict(os.environ),
        of_torch,
        torch.get_rng_state().tolist(),
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
    )


def test_it_trains_as_the_command_does_twice_in_one_process_and_leaves_that_as_it_was(tmp_path, capfd, caplog):
    before, events = surroundings(), []
    with caplog.at_level(logging.INFO, "training"):
        run = training.train(**SMALL, outdir=tmp_path, kimg=0.012, deterministic=True, on_event=events.append)
    assert (run.kimg, run.finished, run.metrics) == (0.012, True, []) and run == training.Run(str(run.folder))
    kinds = [type(event).__name__ for event in events]
    assert kinds == [
        *("Started", "CheckpointSaved", "Tick", "CheckpointSaved", "SnapshotSaved"),
        *("Tick", "CheckpointSaved", "HealthChecked", "SnapshotSaved"),
    ]
    assert [event.stats for event in events if isinstance(event, training.Tick)] == run.stats
    assert events[-1] == training.SnapshotSaved(run.snapshot("latest"), 0.012)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[-1].kimg = 0
    assert "tick 1  kimg" in caplog.text and capfd.readouterr() == ("", "")

    with caplog.at_level(logging.ERROR, "training"):  # A program that silences the log still gets log.txt.
        assert training.train(training.RunConfig(resume=run, kimg=1), kimg=0.02) == run
    assert (run.kimg, surroundings()) == (0.02, before) and "tick 2  kimg" in (run.folder / "log.txt").read_text()
    by_command = train(tmp_path / "command", *MINIMAL, "--batch", "4", "--kimg", "0.02", "--in-process")
    assert last_digest(run.folder) == last_digest(by_command)


@pytest.mark.parametrize(
    "more", [{}, {"in_process": True, "deterministic": True}, thorough({"rig": "p40,p100"})], ids=str
)
def test_a_callback_in_a_thread_stops_the_run_at_that_very_tick(tmp_path, more):
    def stop(event):
        if isinstance(event, training.Tick) and event.tick == 1:
            raise training.Stop

    before = surroundings()
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(training.train, **SMALL, **more, outdir=tmp_path, on_event=stop).result()
    assert (run.kimg, run.finished, last_digest(run.folder)[0], surroundings()) == (0.012, False, 3, before)


def test_an_error_in_the_callback_saves_the_run_and_is_raised(tmp_path):
    with pytest.raises(ZeroDivisionError):
        training.train(**SMALL, outdir=tmp_path, on_event=lambda event: 1 / 0)
    assert training.Run(next(tmp_path.iterdir())).snapshot().exists()


def test_in_process_a_profiler_sees_the_step(tmp_path):
    result = python(
        "-m", "cProfile", "train.py", "--in-process", *MINIMAL, "--batch=4", "--kimg=0.004", "--outdir", tmp_path
    )
    assert "Finished at" in result.stdout and "(d_main)" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data": "missing.zip"}, "no such file"),
        ({"gama": 5}, "Did you mean 'gamma'"),
        ({"benchmark": True}, "Only the command has --benchmark"),
        ({"dry_run": True}, "training.plan"),
        ({"on_event": "print"}, "must be a function"),
        ({"config": {"batch": 4}}, "cannot be a dict"),
    ],
    ids=str,
)
def test_bad_input_raises_and_leaves_nothing(tmp_path, settings, words):
    with pytest.raises(training.InputError, match=words):
        training.train(outdir=tmp_path / "runs", **settings)
    assert not list(tmp_path.iterdir())


def test_a_plan_is_what_a_dry_run_shows():
    plan = training.plan(rig="p100,p40", batch=32, cmax=6)
    assert f"{plan}\n" == python("train.py", "--dry-run", "--rig", "p100,p40", "--batch", "32", "--cmax", "6").stdout
    assert [(rank.card.name[:9], rank.share) for rank in plan.ranks] == [("Tesla P40", 19), ("Tesla P10", 13)]
    assert (plan.batch, plan.recipe.channel_max) == (32, 6)


@pytest.mark.parametrize("number", [signal.SIGINT, thorough(signal.SIGTERM)])
def test_a_script_needs_no_main_guard_imports_no_torch_and_saves_on_a_signal(tmp_path, number):
    (tmp_path / "script.py").write_text(f"""
import sys, training
try:
    training.train(**{SMALL}, on_event=lambda event: print(type(event).__name__, flush=True))
finally:
    print(sorted({{"torch", "PIL"}} & sys.modules.keys()))
""")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        [sys.executable, "script.py"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes
    ) as script:
        assert "SnapshotSaved\n" in script.stdout
        os.killpg(script.pid, number)
        output, errors = script.communicate(timeout=120)
    assert output.endswith("[]\n") and script.returncode in (-number, 128 + number), errors
    (folder,) = (tmp_path / "training-runs").iterdir()
    assert f"Stopped at {training.Run(folder).kimg:g} kimg" in (folder / "log.txt").read_text()


def test_importing_the_package_brings_no_library():
    imported = python("-c", "import sys, training; print(*sys.modules)").stdout.split()
    assert "training" in imported and not {"torch", "numpy", "click"} & set(imported)


@pytest.mark.thorough
def test_it_works_in_a_jupyter_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    settings = SMALL | {"kimg": 0.008, "outdir": str(tmp_path / "runs")}
    code = f"import training\nprint(training.train(**{settings}, on_event=print).finished)"
    shown = []
    with run_kernel(cwd=str(ROOT)) as kernel:
        reply = kernel.execute_interactive(
            code, timeout=300, output_hook=lambda m: shown.append(m["content"].get("text", ""))
        )
    assert (
        reply["content"]["status"] == "ok"
        and "Tick(tick=1, kimg=0.008)" in "".join(shown)
        and "".join(shown).endswith("True\n")
    )


def test_a_run_finds_its_snapshots(tmp_path):
    with pytest.raises(training.InputError, match="no run folder"):
        training.Run(tmp_path)
    files.write_options(tmp_path)
    run = training.Run(tmp_path)
    for kimg, score in ((0, 9), (4, 2), (8, 5)):
        (tmp_path / files.snapshot_name(kimg)).touch()
        files.add_tick(tmp_path, kimg + 0.1, {})
        files.add_score(tmp_path, "fid50k_full", kimg, {"fid50k_full": score})
    assert [run.snapshot(which).name[-7:-4] for which in ("latest", "best", 0, 8.1)] == ["008", "004", "000", "008"]
    assert (run.kimg, run.finished, len(run.stats), [record["kimg"] for record in run.metrics]) == (
        8.1,
        False,
        3,
        [0, 4, 8],
    )
    files.add_score(tmp_path, "is50k", 8, {"is50k_mean": 3})
    assert run.snapshot("best", "is50k").name == files.snapshot_name(8)
    for which, words in ((5, "0, 4, 8"), ("last", '"latest"'), ("best", "fid50k_full, is50k")):
        with pytest.raises(training.InputError, match=words):
            run.snapshot(which)


@pytest.mark.thorough
def test_the_gamma_sweep_picks_the_best_run(tmp_path):
    settings = SMALL | {"kimg": 0.008, "metrics": "ppl2_wend", "num_images": 10, "outdir": str(tmp_path / "runs")}
    settings["weights"] = str(add_vgg16(tmp_path))
    (tmp_path / "a.toml").write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
    result = python("examples/gamma_sweep.py", tmp_path / "a.toml", env={"PYTHONPATH": str(ROOT)})
    scores = {
        path.parent: json.loads(path.read_text())["results"]["ppl2_wend_quick10"]
        for path in tmp_path.glob("runs/*/metric-*")
    }
    assert len(set(scores.values())) == 3 and str(min(scores, key=scores.get)) in result.stdout, result.stderr
