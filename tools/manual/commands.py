"""Carries out one command of the manual, which bash hands over, and adds a line to the page's ledger.

Every way in which a command is changed, or is not run, is in this file. One that no rule knows fails.
"""

import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click

from dnnlib.spelling import INSTALLED_NAMES
from dnnlib.version import SOURCE_ROOT
from metrics.catalogue import parse_metrics

# This environment variable holds JSON: the `ledger` file, the real `path`, and the variables of the fake `rig`.
SETTINGS = "CHECK_DOCS"
SCRIPTS = {name: script.removeprefix("-m ") for script, name in INSTALLED_NAMES.items()}
TINY_RUN = ("--cbase=128", "--cmax=8", "--workers=1", "--resolution=32", "--kimg=0.064")

_CARD_FLAGS = {"--gpus", "--min-free", "--balance", "--batch-split"}
_DEVELOPERS = ("benchmarks", "tools")
_PLAIN_TOOLS = ("cat", "head", "ls", "mkdir", "tail")
_OTHERS_TOOLS = ("git", "nvidia-smi", "source", "sudo")


class Entry(NamedTuple):
    """What became of a command: ran, planned, parsed, not run or FAILED. The note says what was changed, or why."""

    outcome: str
    note: str = "as written"


def flags_of(target: str) -> Iterator[str]:
    command = _click_command(target)
    for part in (command, *getattr(command, "commands", {}).values()):
        for parameter in part.params:
            yield from (*parameter.opts, *parameter.secondary_opts)


def _carry_out(words: list[str]) -> Entry:
    match [Path(words[0]).name.removesuffix("3"), *words[1:]]:
        case [name, *flags] if name in SCRIPTS:
            return _script(SCRIPTS[name], flags)
        case ["python", "run.py", "train", *flags]:
            return _script("train.py", flags)
        case ["python", "run.py", "python", *rest]:
            return _carry_out(["python", *rest])
        case ["python", "run.py", "test", *flags]:
            _python("-m", "pytest", "--markers", *flags, cwd=SOURCE_ROOT)
            return Entry("parsed", "CI runs the tests by itself")
        case ["python", "run.py", "lint"]:
            return Entry("not run", "CI runs it by itself")
        case ["python", "-m", "pip", "install", *flags] | ["pip", "install", *flags]:
            return _pip(flags)
        case ["python", "-m", "venv", _]:
            return Entry("not run", "nothing is installed here")
        case ["python", "-c", code]:
            _python(*words[1:], on_rig="training.train(" not in code)  # The fake driver's cards cannot compute.
            return Entry("ran")
        case ["python", "-m", target, *flags] | ["python", target, *flags] if target in SCRIPTS.values():
            return _script(target, flags)
        case ["python", "-m", target, *flags] | ["python", target, *flags] if target.startswith(_DEVELOPERS):
            return _developers_tool(target, flags)
        case ["torchrun", *flags]:
            from torch.distributed.run import parse_args

            parsed = parse_args(flags)
            _parse(SCRIPTS.get(parsed.training_script, parsed.training_script), parsed.training_script_args)
            return Entry("parsed", "it needs a second machine")
        case ["docker", "run", *flags]:
            return _docker_run(flags)
        case ["docker", "build", *_]:
            return Entry("not run", "it needs Docker")
        case [name, *_] if name in _OTHERS_TOOLS:
            return Entry("not run", "it is no command of this project")
        case [name, *_] if name in _PLAIN_TOOLS:
            subprocess.run(words, check=True)
            return Entry("ran")
    raise ValueError(f"{Path(__file__).name} has no rule for this command")


def _script(target: str, flags: list[str]) -> Entry:
    """Runs one of the project's commands. Its flags are parsed first, since those added at the end overrule them."""
    if {"--help", "--version"} & set(flags):
        return _run(target, flags, [])
    given = _parse(target, flags)
    if any("://" in flag for flag in flags):
        return Entry("parsed", "it needs the network")
    if target == "gpu_planner":
        return _run(target, flags, ["--count=1"] if flags[:1] == ["watch"] else [], on_rig=True)
    if target == "train.py":
        return _train(flags, given)
    if target == "training.runs" and flags[:1] == ["sweep"]:
        return _sweep(flags)
    quick = {"projector.py": ["--num-steps=3"], "diagnose.py": ["--num-images=64"]}
    return _run(target, flags, quick.get(target) or _quick_metrics(given))


def _train(flags: list[str], given: dict[str, Any]) -> Entry:
    named = {flag.partition("=")[0] for flag in flags}
    if "--self-test" in named:
        return Entry("parsed", "it takes minutes, and has tests of its own")
    if given["dry_run"] or given["reproduce"]:
        return _run("train.py", flags, [], on_rig=given["dry_run"])
    # The fake driver's cards can be chosen, but cannot compute. Those of --rig can.
    chooses = named & _CARD_FLAGS or given["master_gpu"] not in (None, "auto") or "CUDA_VISIBLE_DEVICES" in os.environ
    if chooses and not given["rig"]:
        return _run("train.py", flags, ["--dry-run"], on_rig=True)._replace(outcome="planned")
    added = [flag for flag in TINY_RUN if given["data"] or given["resolution"] or "resolution" not in flag]
    if resume := given["resume"]:
        if Path(resume).is_file():
            # The ./ picks the scratch folder's file, even if it has the name of one of NVIDIA's networks.
            added.append(f"--resume=./{resume}")
        else:
            steps = [int(path.stem.rpartition("-")[2]) for path in Path().glob("*/*/training-state-*.safetensors")]
            # A continued run must have steps left, so its end is set beyond the progress of every run here.
            added[-1] = f"--kimg={(max(steps, default=0) + 1) * 0.064:g}"
    return _run("train.py", flags, added + _quick_metrics(given))


def _sweep(flags: list[str]) -> Entry:
    """Checks the whole sweep in a dry run. Then it trains tiny runs of the first combination, with two seeds."""
    end = flags.index("--")
    own, for_train = flags[:end], flags[end:]
    whole = _run("training.runs", [*own, "--dry-run", *for_train], [])
    if "--dry-run" in own:
        return whole
    fewer = {"--vary": lambda text: text.partition(",")[0], "--seeds": lambda _: "0-1"}
    own[1:] = [fewer[flag](word) if flag in fewer else word for flag, word in itertools.pairwise(own)]
    entry = _run("training.runs", [*own, *for_train], [*TINY_RUN, *_quick_metrics(_parse("train.py", for_train[1:]))])
    return entry._replace(note=f"two seeds of the first combination, {entry.note}")


def _quick_metrics(given: dict[str, Any]) -> list[str]:
    """Returns flags that make the metrics quick, and replace them where the extractor has no random weights.

    There are random weights for all but the large DINOv2.
    """
    if not (metrics := parse_metrics(given.get("metrics") or "none", given.get("num_images"))):
        return []
    lacking = any(metric.extractor == "dinov2-large" for metric in metrics)
    return ["--num-images=10", *(["--metrics=pr50k3_full"] if lacking else [])]


def _developers_tool(target: str, flags: list[str]) -> Entry:
    path = SOURCE_ROOT / target.removesuffix(".py").replace(".", "/")
    source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    # Only a click command can be stopped after parsing. Any other tool would start its work.
    if "import click" in source:
        _parse(target, flags)
    elif flags:
        raise ValueError(f"{target} takes no flags")
    return Entry("parsed", "a developer's tool, which takes minutes")


def _pip(flags: list[str]) -> Entry:
    _python("-m", "pip", "install", *flags, "--help")
    project = (SOURCE_ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for extras in re.findall(r"\[(.+?)\]", " ".join(flags)):
        if unknown := [extra for extra in extras.split(",") if f"\n{extra} = [" not in project]:
            raise ValueError(f"there is no extra '{unknown[0]}'")
    return Entry("parsed", "it needs the network")


def _docker_run(flags: list[str]) -> Entry:
    rest = flags[flags.index("stylegan2-hetero") + 1 :]
    program, *rest = rest if rest and not rest[0].startswith("-") else ["sg2-train", *rest]
    _parse(SCRIPTS[program], rest)
    return Entry("parsed", "it needs Docker, whose own flags are not checked")


def _run(target: str, flags: list[str], added: list[str], on_rig: bool = False) -> Entry:
    program = [str(SOURCE_ROOT / target)] if target.endswith(".py") else ["-m", target]
    try:
        _python(*program, *flags, *added, on_rig=on_rig)
    except subprocess.CalledProcessError as error:
        # The doctor is right to report a problem here, since this build of torch has no CUDA.
        if flags != ["doctor"] or "Traceback" in error.stdout or "PROBLEM" not in error.stdout:
            raise
    return Entry("ran", f"with {' '.join(added)}") if added else Entry("ran")


def _python(*arguments: str, on_rig: bool = False, cwd: Path | None = None) -> None:
    environment = os.environ | (json.loads(os.environ[SETTINGS])["rig"] if on_rig else {})
    command = [sys.executable, *arguments]
    print(subprocess.check_output(command, env=environment, cwd=cwd, stderr=subprocess.STDOUT, text=True), end="")


def _parse(target: str, flags: list[str]) -> dict[str, Any]:
    """Returns the flags as the real command parses them, without letting it do any of its work."""
    with mock.patch.object(click.Command, "invoke", autospec=True) as invoke:
        _click_command(target).main(flags, standalone_mode=False)
    return invoke.call_args.args[1].params if invoke.called else {}


def _click_command(target: str) -> click.Command:
    """Returns the click command of a script or a module, by running that and catching the command as it starts."""
    with (
        mock.patch.object(click.Command, "main", autospec=True, side_effect=SystemExit) as main,
        warnings.catch_warnings(),
    ):
        # runpy warns if the module has been imported already, as it has under pytest.
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
        try:
            runpy.run_module(target.removesuffix(".py").replace("/", "."), run_name="__main__")
        except SystemExit:
            return main.call_args.args[0]
    raise ValueError(f"{target} is no click command")


def _main(words: list[str]) -> int:
    settings = json.loads(os.environ[SETTINGS])
    os.environ["PATH"] = settings["path"]
    try:
        entry = _carry_out(words)
    except subprocess.CalledProcessError as error:
        entry = Entry("FAILED", f"status {error.returncode}\n{(error.stdout or '')[-2000:]}")
    except click.ClickException as error:
        entry = Entry("FAILED", error.format_message())
    except (Exception, SystemExit) as error:
        entry = Entry("FAILED", repr(error))
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        words = [f"CUDA_VISIBLE_DEVICES={visible}", *words]
    with open(settings["ledger"], "a", encoding="utf-8") as ledger:
        print(json.dumps([" ".join(words).partition("\n")[0], *entry]), file=ledger)
    return entry.outcome == "FAILED"


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
