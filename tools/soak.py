"""Disturbs a run of several ranks at random moments, and checks that it loses nothing and gives the same weights.

It kills the run's processes, signals it, changes its gamma, takes a card from it, and freezes its loader. After every
stop, each step that was made must have been saved. At the end, every stop's snapshot and the checkpoint from before
every change must still be there, and --reproduce must give the same weights without any disturbance.

python tools/soak.py --kills 50 --seed 0
"""

import collections
import itertools
import json
import os
import pickletools
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import click
import psutil
import safetensors.numpy
from PIL import Image

_ROOT = Path(__file__).resolve().parents[1]
_BATCH = 6
# With so small a --tick, every step is a tick.
_FLAGS = (
    f"--gpus all --batch {_BATCH} --cfg auto --resolution 8 --cbase 64 --cmax 8 --subset 48 --workers 1 "
    "--deterministic --tick 0.001 --snap 2 --restarts 1000 --metrics none --name run"
)
_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_MOMENTS = ("starting", "training", "saving a checkpoint", "saving a snapshot")
_ENDLESS_STEPS = 10**8
_STEPS_AFTER_LAST_DISTURBANCE = 8
_TIMEOUT_SECONDS = 600
# Slurm kills a job this long after telling it to stop, so a stop must not take longer.
_STOP_SECONDS = 30
_MISHAPS = ("change", "release", "release and signal", "frozen worker")


class _Run:
    """The training run under test, through all its restarts."""

    def __init__(self, outdir: Path, ranks: int) -> None:
        self.gamma = 1.0
        # These are the steps at which the run was stopped, and the gamma that it got at each step of a change.
        self.stops: set[int] = set()
        self.changes: dict[int, float] = {}
        self._ranks = ranks
        self._rig = ["--rig", f"p40,{ranks - 1}xp100"]
        self._outdir = outdir
        self._steps = _ENDLESS_STEPS
        self._log = outdir.with_suffix(".txt")
        self.start()

    @property
    def folder(self) -> Path | None:
        return next((checkpoint.parent for checkpoint in self._outdir.glob("*/*.safetensors")), None)

    def start(self) -> None:
        flags = [*_FLAGS.split(), "--kimg", self._steps * _BATCH / 1000, "--gamma", self.gamma, *self._rig]
        self.launcher = self._python("train.py", *flags, "--outdir", self._outdir)
        self.kill_targets = [*(f"rank {number}" for number in range(self._ranks)), "worker", "launcher"]
        # This becomes true once one of the processes of this launch has been killed.
        self.recovering = False

    def release(self, card: int) -> None:
        """Asks for a card, and waits until the ranks have left."""
        releases = self.count_lines("Released")
        if self._python("-m", "gpu_planner", "release", card, *self._rig, log=os.devnull).wait(_TIMEOUT_SECONDS):
            self.fail("The card was not released")
        self.wait_for(lambda: self.count_lines("Released") > releases)
        self.kill_targets.remove(f"rank {self._ranks - 1}")

    @property
    def has_all_cards(self) -> bool:
        return f"rank {self._ranks - 1}" in self.kill_targets

    def _python(self, *arguments: object, log: str | None = None) -> psutil.Popen:
        environment = os.environ | {"GPU_PLANNER_LOCK_DIR": str(self._outdir.with_suffix(".claims"))}
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        with open(log or self._log, "a") as output:
            return psutil.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=_ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                # Under nohup the run would inherit an ignored SIGHUP.
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            )

    def wait_for(self, condition: Callable[[], object], pause: float = 0.01) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                self.fail("The run ended or stalled too soon")
            time.sleep(pause)

    def fail(self, problem: str) -> NoReturn:
        raise click.ClickException(f"{problem}:\n{self._log.read_text()[-3000:]}")

    def count_lines(self, start: str) -> int:
        return f"\n{self._log.read_text()}".count(f"\n{start}")

    def last_tick(self) -> int:
        return int(self._log.read_text().rpartition("\ntick ")[2].split()[0])

    def processes(self) -> dict[str, psutil.Process]:
        """Returns the process of each kill target, or an empty dict if they are not all there."""
        with suppress(psutil.Error, LookupError):
            ranks = {f"rank {child.cmdline()[-1]}": child for child in self.launcher.children()}
            found = {**ranks, "worker": ranks["rank 0"].children()[0], "launcher": self.launcher}
            return {name: found[name] for name in self.kill_targets}
        return {}

    def writing(self, name: str) -> bool:
        return any(self._outdir.glob(f"*/.{name}*.tmp"))

    def train_on(self, ticks: int = 1) -> None:
        ticks += self.count_lines("tick ")
        self.wait_for(lambda: self.count_lines("tick ") >= ticks)

    def stop(self, targets: list[psutil.Process], number: int, pauses: Sequence[float] = (0,)) -> int:
        """Sends the signal after each pause, checks that every step is saved and announced, and returns their count."""
        announcements = self.count_lines("Stopped at")
        self.end(targets, number, pauses)
        steps = self.last_tick() + 1
        saved = max(int(path.stem.rpartition("-")[2]) for path in self._outdir.glob("*/*.safetensors"))
        snapshot = self._manifest["snapshots"][-1]["step"]
        if (saved, snapshot, self.count_lines("Stopped at")) != (steps, steps, announcements + 1):
            self.fail(
                f"After {steps} steps the checkpoint is of step {saved} and the snapshot of step {snapshot}, "
                "or the stop was not announced"
            )
        self.stops.add(steps)
        return steps

    def end(self, targets: list[psutil.Process], number: int, pauses: Sequence[float]) -> None:
        """Like `stop`, for a run that may not have made a step yet."""
        for pause in pauses:
            with suppress(psutil.TimeoutExpired):
                self.launcher.wait(pause)
            for process in targets:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        try:
            status = self.launcher.wait(_STOP_SECONDS)
        except psutil.TimeoutExpired:
            self.fail(f"The stop takes over {_STOP_SECONDS} s")
        if status != 128 + number:
            self.fail(f"The status is {status}")
        if self.folder:
            _check_files(self.folder)

    def finish(self) -> int:
        """Lets the run end a few steps on, checks all that it has left, and returns the number of its steps."""
        self.train_on()
        self._steps = self.stop([self.launcher], signal.SIGTERM) + _STEPS_AFTER_LAST_DISTURBANCE
        self.start()
        if self.launcher.wait() or not self.folder:
            self.fail("The run failed")
        _check_files(self.folder)
        logged = [line.split()[1] for line in (self.folder / "log.txt").read_text().splitlines() if line[:5] == "tick "]
        recorded = [json.loads(line) for line in (self.folder / "stats.jsonl").read_text().splitlines()]
        for ticks in (logged, [record["Progress/tick"]["mean"] for record in recorded]):
            if list(map(int, ticks)) != list(range(self._steps)):
                raise click.ClickException(f"The ticks are {ticks}.")
        self._check_history(self.folder)
        self.launcher = self._python("train.py", "--reproduce", self.folder, "--outdir", self._outdir.with_name("calm"))
        if self.launcher.wait() or not self.count_lines("Reproduced: "):
            self.fail("The undisturbed run differs")
        return self._steps

    @property
    def _manifest(self) -> dict[str, Any]:
        return json.loads((self._outdir / "run/manifest.json").read_text())

    def _check_history(self, folder: Path) -> None:
        # If several entries name one file, the last is the one that it holds.
        held = {entry["file"]: entry["step"] for entry in self._manifest["snapshots"]}
        if lost := self.stops - {step for name, step in held.items() if name and (folder / name).exists()}:
            self.fail(f"The snapshots of the stops at steps {sorted(lost)} are gone")
        if lost := {step for step in self.changes if not (folder / f"training-state-{step:09}.safetensors").exists()}:
            self.fail(f"The checkpoints from before the changes at steps {sorted(lost)} are gone")
        gammas = [(plan["step"], plan["recipe"]["gamma"]) for plan in self._manifest["plans"]]
        recorded = dict(after for before, after in itertools.pairwise(gammas) if before[1] != after[1])
        if recorded != self.changes:
            self.fail(f"The changes of gamma were {self.changes}, and the manifest has {recorded}")


def _wait_for_moment(run: _Run, moment: str, rng: random.Random) -> dict[str, psutil.Process]:
    """Waits for such a moment, and returns the run's processes."""
    processes: dict[str, psutil.Process] = {}
    while not processes:
        run.wait_for(run.processes)
        processes = run.processes()
    if moment != "starting":
        run.train_on(rng.randint(1, 2))
    if moment.startswith("saving"):
        run.wait_for(lambda: run.writing("training-state" if "checkpoint" in moment else "network-snapshot"), 0.0005)
    else:
        time.sleep(rng.uniform(0, 4 if moment == "starting" else 0.3))
    return processes


def _signal(run: _Run, number: int, times: int, moment: str, rng: random.Random) -> None:
    """Sends a signal to the launcher, or to all as a scheduler does. The run must save every step, and say so."""
    processes = _wait_for_moment(run, moment, rng)
    targets = list(processes.values()) if rng.random() < 0.5 else [processes["launcher"]]
    pauses = [0, rng.choice([0, 0.05, 0.3, 1, 2.5])][:times]
    (run.end if moment == "starting" else run.stop)(targets, number, pauses)
    run.start()


def _cause_mishap(run: _Run, mishap: str, rng: random.Random) -> None:
    processes = _wait_for_moment(run, "training", rng)
    if mishap == "change":
        run.gamma += 1
        run.changes[run.stop([run.launcher], signal.SIGTERM)] = run.gamma
    elif mishap == "frozen worker":
        processes["worker"].suspend()
        run.stop([run.launcher], signal.SIGTERM, [rng.uniform(0, 3)])
    else:
        if not run.has_all_cards:
            run.stop([run.launcher], signal.SIGTERM)
            run.start()
            run.train_on()
        run.release(rng.randrange(len(run.kill_targets) - 2))
        if mishap == "release":
            return run.train_on()
        run.stop([run.launcher], signal.SIGTERM, [rng.uniform(0, 2)])
    run.start()


def _kill(run: _Run, target: str, moment: str, rng: random.Random) -> None:
    processes = _wait_for_moment(run, moment, rng)
    # That rank's card may have been released, and then rank 0 is killed instead.
    processes.get(target, processes["rank 0"]).kill()
    run.recovering = True

    def ended(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    if target == "launcher":
        run.launcher.wait()
        run.start()
    run.wait_for(lambda: all(ended(process) for name, process in processes.items() if name != "launcher"))
    if run.folder:
        _check_files(run.folder)


def _disturbances(kill_targets: list[str], rng: random.Random) -> Iterator[str | tuple[signal.Signals, int]]:
    """Yields processes to kill, mishaps, and signals with how often to send them. Each comes once a round."""
    disturbances: list[str | tuple[signal.Signals, int]] = [
        *kill_targets,
        *_MISHAPS,
        *itertools.product(_SIGNALS, (1, 2)),
    ]
    while True:
        yield from rng.sample(disturbances, len(disturbances))


def _check_files(folder: Path) -> None:
    readers: dict[str, Callable[[Path], object]] = {
        ".safetensors": safetensors.numpy.load_file,
        ".pkl": lambda path: collections.deque(pickletools.genops(path.read_bytes()), 0),
        ".png": lambda path: Image.open(path).load(),
        ".json": lambda path: json.loads(path.read_bytes()),
        ".jsonl": lambda path: [json.loads(line) for line in path.read_bytes().splitlines()],
    }
    for path in (path for path in folder.iterdir() if path.suffix in readers):
        try:
            readers[path.suffix](path)
        except Exception as error:
            # A file that has gone was pruned by the run in the meantime.
            if path.exists():
                raise click.ClickException(f"{path.name} is partial: {error}") from None


@click.command(help=__doc__)
@click.option("--kills", type=click.IntRange(1), default=50, help="How many disturbances in all.")
@click.option("--seed", type=int, default=0)
@click.option("--ranks", type=click.IntRange(2, 4), default=3)
def main(kills: int, seed: int, ranks: int) -> None:
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory(prefix="sg2-soak-") as scratch:
        run = _Run(Path(scratch, "soaked"), ranks)
        try:
            for count, disturbance in enumerate(itertools.islice(_disturbances(run.kill_targets, rng), kills), 1):
                if disturbance in _MISHAPS:
                    _cause_mishap(run, str(disturbance), rng)
                    click.echo(f"{count}: {disturbance}")
                elif isinstance(disturbance, str):
                    _kill(run, disturbance, moment := rng.choice(_MOMENTS), rng)
                    click.echo(f"{count}: killed {disturbance} while {moment}")
                else:
                    # A stop during a restart has status 1, since the kill has cost steps. So after a kill, the moment
                    # "starting" is left out.
                    _signal(run, *disturbance, moment := rng.choice(_MOMENTS[run.recovering :]), rng)
                    click.echo(
                        f"{count}: sent {disturbance[0].name} {('once', 'twice')[disturbance[1] - 1]} while {moment}"
                    )
            steps = run.finish()
        finally:
            with suppress(psutil.NoSuchProcess):
                run.launcher.kill()
    click.echo(
        f"After {kills} disturbances in {steps} steps nothing is lost, and the weights are an undisturbed run's."
    )


if __name__ == "__main__":
    main()
