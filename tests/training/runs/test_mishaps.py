"""What happens around a run: signals, and a dataset, a folder or a disk that goes away."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from dnnlib.errors import InputError
from tests.support import ROOT, exhaustive, thorough
from tests.support.commands import SPECK, eventually, last_digest, manifest, python, train, with_faults, write_images
from training.data.archive import DatasetAway
from training.data.dataset import open_dataset
from training.rundir.checkpoint import newest_checkpoint
from training.rundir.folder import run_state

FLAGS = (*SPECK, "--name", "run", "--kimg", "0.08")  # twenty steps, and no checkpoint between the first and the last


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    home = tmp_path_factory.mktemp("calm")
    return last_digest(train(home / "runs", "--data", write_images(home / "images", range(12)), *FLAGS, "--in-process"))


@pytest.fixture
def job(tmp_path):
    images = write_images(tmp_path / "images", range(12))
    (tmp_path / "tmp").mkdir()
    arguments = ["train.py", "--outdir", tmp_path, "--data", images, *FLAGS]

    def run(*faults, flags=(), through=(), **options):
        env = os.environ | with_faults(tmp_path, *faults) | {"TMPDIR": str(tmp_path / "tmp")}
        if not (through or options):
            return python(*arguments, *flags, env=env, timeout=300)
        command = [*through, sys.executable, *arguments, *flags]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, text=True, timeout=300, **streams)

    return SimpleNamespace(run=run, arguments=arguments, images=images, folder=tmp_path / "run")


def saved_step(folder):
    step = newest_checkpoint(folder)[0].step
    assert last_digest(folder)[0] == step
    return step


@pytest.mark.parametrize(
    ("signals", "flags"),
    [
        ("SIGTERM 2.5 SIGTERM 0.1 SIGINT 0.1 SIGUSR2", ""),
        ("SIGHUP SIGHUP", ""),
        thorough("SIGUSR1", "--rig 2xp100"),
        exhaustive("SIGUSR2 0.5 SIGUSR2", ""),
    ],
)
def test_a_signal_saves_and_stops_and_no_other_hurries_that(job, signals, flags):
    result = job.run(f"0 5 tell {signals}", flags=flags.split())
    first = signal.Signals[signals.split()[0]]
    assert (result.returncode, result.stderr) == (128 + first, "") and saved_step(job.folder) >= 6
    assert first.name in (job.folder / "log.txt").read_text() and run_state(job.folder).name == "stopped"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("through", "flags"), [("", "--in-process"), ("-m gpu_planner run --rig p40 -- {}", "--gpus cpu")]
)
def test_two_sigterms_save_a_run_in_its_own_process_or_under_the_planner(job, through, flags):
    command = [sys.executable, *through.format(sys.executable).split(), *job.arguments, *flags.split(), "--kimg", "99"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any(line.startswith("tick 0") for line in process.stdout)
        for _ in range(2):
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.1)
        output = process.stdout.read()
    assert process.returncode == 143 and f"Stopped at {saved_step(job.folder) * 0.004:g} kimg" in output


def test_under_nohup_a_hangup_is_ignored(job, calm):
    assert job.run("0 5 tell SIGHUP", through=["nohup"]).returncode == 0 and last_digest(job.folder) == calm


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        (["0 5 tell SIGTERM", "0 5 die"], "During the stop: Rank 0"),
        (["0 5 tell SIGINT 0.5 SIGINT 5"], "A second Ctrl-C has ended the run unsaved"),
    ],
)
def test_a_stop_that_saves_nothing_does_not_have_the_signals_status(job, faults, words):
    result = job.run(*faults)
    assert result.returncode == 1 and words in result.stderr and "training-state-000000001" in result.stderr
    assert run_state(job.folder).name == "failed"


@pytest.mark.thorough
def test_nor_does_a_stop_during_a_restart(job, tmp_path):
    env = os.environ | with_faults(tmp_path, "0 5 die")
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *job.arguments], cwd=ROOT, env=env, **pipes) as launcher:
        assert any(line.startswith("Restart 1") for line in launcher.stderr)
        launcher.terminate()
        assert "before it had recovered" in launcher.stderr.read()
    assert launcher.returncode == 1


def test_a_terminal_that_closes_under_the_progress_bar_leaves_a_saved_run(job):
    screen, terminal = pty.openpty()
    command = ["setsid", "--ctty", "--wait", sys.executable, *job.arguments, "--kimg", "99"]
    with subprocess.Popen(command, cwd=ROOT, stdin=terminal, stdout=terminal, stderr=terminal) as launcher:
        os.close(terminal)
        shown = b""
        while b"kimg, about" not in shown:
            shown += os.read(screen, 4096)
        os.close(screen)
    assert launcher.returncode == 128 + signal.SIGHUP and saved_step(job.folder) > 1


def test_a_killed_launcher_leaves_a_run_and_a_report_that_say_so(job):
    assert job.run("0 5 kill_launcher").returncode == -signal.SIGKILL
    assert eventually(lambda: (job.folder / "report.html").read_text().endswith('<template id="died"></template>\n'))
    assert eventually(lambda: run_state(job.folder).name == "died")


@pytest.mark.parametrize("flags", ["", exhaustive("--rig 2xp100")])
def test_a_stop_saves_the_run_although_its_loader_is_stuck(job, flags):
    result = job.run("0 5 freeze_workers", "0 5 stop_after 1.5", flags=flags.split())
    assert (result.returncode, result.stderr) == (143, "") and saved_step(job.folder) > 5


@pytest.mark.thorough
def test_a_stuck_loader_is_replaced_at_no_cost_in_steps(job, calm):
    result = job.run("0 5 freeze_workers", flags=["--hang-seconds", "3"])
    assert result.returncode == 0 and "A loader worker has not answered" in result.stderr
    assert manifest(job.folder)["plans"][1]["step"] > 5 and last_digest(job.folder) == calm


@pytest.mark.thorough
def test_a_signal_while_the_cards_change_finds_the_run_saved_and_says_so(job):
    rig = ("--rig", "2xp100")
    command = [sys.executable, *job.arguments, *rig, "--gpus", "all", "--kimg", "99"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("tick 0") for line in launcher.stdout)
            with subprocess.Popen([sys.executable, "-m", "gpu_planner", "release", *rig, "1"], cwd=ROOT):
                assert any(line.startswith("Released") for line in launcher.stdout)
                launcher.terminate()
            output = launcher.stdout.read()
        finally:
            launcher.terminate()
    stopped = f"Stopped at {saved_step(job.folder) * 0.004:g} kimg: {job.folder}/network-snapshot"
    assert launcher.returncode == 143 and stopped in output and "To continue" in output and "Run folder" not in output


def test_a_dataset_that_is_away_for_a_moment_is_waited_for_and_changes_no_bit(job, tmp_path, calm):
    result = job.run(f"0 3 move {job.images} {tmp_path / 'away'} 3", flags=["--in-process"])
    assert result.returncode == 0 and result.stdout.count("Waiting for it") == 1, result.stderr
    assert last_digest(job.folder) == calm and "takes its place" not in result.stdout


@pytest.mark.parametrize("flags", [thorough(""), exhaustive("--rig 2xp100")])
def test_a_dataset_that_stays_away_saves_and_stops_the_run(job, tmp_path, calm, flags):
    result = job.run(f"0 3 move {job.images} {tmp_path / 'away'}", flags=["--hang-seconds", "2", *flags.split()])
    assert result.returncode == 2 and "It has not come back in" in result.stderr and saved_step(job.folder) > 3
    if not flags:
        (tmp_path / "away").rename(job.images)
        assert job.run(flags=["--in-process"]).returncode == 0 and last_digest(job.folder) == calm


@pytest.mark.parametrize("kind", ["zip", "folder"])
def test_images_that_are_replaced_before_a_restart_are_not_trained_on(job, tmp_path, kind):
    others = write_images(tmp_path / "others", range(12))
    shutil.copy(others / "000.png", others / "001.png")
    data, other = job.images / "001.png", others / "001.png"
    if kind == "zip":
        data, other = (shutil.make_archive(folder, "zip", folder) for folder in (job.images, others))
        job.arguments[job.arguments.index(job.images)] = data
    result = job.run(f"0 5 move {other} {data}", "0 5 die")
    assert result.returncode == 2 and "--accept-data-change" in result.stderr and saved_step(job.folder) == 1


def test_a_zip_that_is_overwritten_is_away_and_then_the_same_or_another(tmp_path):
    path, other = (
        shutil.make_archive(tmp_path / n, "zip", write_images(tmp_path / n, range(int(n)))) for n in ("99", "98")
    )
    path = Path(path)
    whole, dataset = path.read_bytes(), open_dataset(path)
    path.write_bytes(whole[:100])  # as at the beginning of a copy
    with pytest.raises(DatasetAway):
        dataset.read_or_replace(range(99))
    path.write_bytes(whole)
    assert dataset.read_or_replace(range(99))[1] == {}
    path.write_bytes(b"padding" + Path(other).read_bytes())
    with pytest.raises(InputError, match="has been replaced"):
        dataset.read_or_replace(range(99))


def test_a_renamed_folder_gets_all_the_rest_even_if_the_output_has_no_room(job, tmp_path, calm):
    moved = tmp_path / "moved"
    with open("/dev/full", "w") as full:
        result = job.run(f"0 3 move {job.folder} {moved}", "0 5 die", "0 9 stop", stdout=full, stderr=full)
    assert result.returncode == 143 and saved_step(moved) == 10 and not job.folder.exists()
    assert f"--resume {moved}" in (moved / "log.txt").read_text() and '"moved"' in (moved / "report.html").read_text()


def test_a_result_that_cannot_be_printed_gets_one_message():
    with open("/dev/full", "w") as full:
        result = subprocess.run([sys.executable, "train.py", "-n"], cwd=ROOT, stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"Error: Cannot write the output: No space left on device.\n")


def test_a_disk_that_gets_room_during_a_stop_has_the_run_after_all(job, tmp_path):
    result = job.run("0 5 fill_disk 2", "0 5 stop")
    assert result.returncode == 143 and saved_step(job.folder) == 6 and not list((tmp_path / "tmp").glob("rescued*"))


@pytest.mark.parametrize(
    "faults", [thorough(["0 5 fill_disk 99", "0 5 stop"]), exhaustive(["0 5 fill_disk 99"]), ["0 5 remove {}"]]
)
def test_a_run_that_its_folder_cannot_take_is_saved_in_the_temporary_one(job, tmp_path, calm, faults):
    result = job.run(*(fault.format(job.folder) for fault in faults))
    assert result.returncode == 1 and "Traceback" not in result.stderr and "last good" not in result.stderr
    *_, copy = shlex.split(re.search("To continue from there: (.*)", result.stderr)[1])
    assert Path(copy).is_relative_to(tmp_path / "tmp") and saved_step(Path(copy)) == (6 if len(faults) == 2 else 20)
    if len(faults) == 2:
        subprocess.run(re.search("bring it back: (.*)", result.stderr)[1], shell=True, check=True)
        copy = job.folder
    assert python("train.py", "--resume", copy, "--in-process").returncode == 0 and last_digest(Path(copy)) == calm
