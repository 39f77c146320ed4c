"""The help of every command, and the commands that messages name."""

import re
import shlex
import sys

import pytest

from dnnlib import spelling
from gpu_planner.cli import commands as planner
from tests.support.commands import python
from training.commands import (
    blend,
    calc_metrics,
    convert,
    dataset_tool,
    diagnose,
    directions,
    gen_images,
    gen_video,
    generate,
    projector,
    style_mixing,
    train,
)
from training.runs import __main__ as runs

COMMANDS = [
    (train, "python train.py", "sg2-train"),
    (dataset_tool, "python dataset_tool.py", "sg2-dataset"),
    (generate, "python generate.py", "sg2-generate"),
    (style_mixing, "python style_mixing.py", "sg2-mix"),
    (gen_images, "python gen_images.py", "sg2-gen-images"),
    (gen_video, "python gen_video.py", "sg2-gen-video"),
    (blend, "python blend.py", "sg2-blend"),
    (diagnose, "python diagnose.py", "sg2-diagnose"),
    (directions, "python directions.py", "sg2-directions"),
    (projector, "python projector.py", "sg2-project"),
    (calc_metrics, "python calc_metrics.py", "sg2-metrics"),
    (convert, "python legacy.py", "sg2-convert"),
    (runs, "python -m training.runs", "sg2-runs"),
    (planner, "python -m gpu_planner", "gpu-planner"),
]


@pytest.fixture
def output(monkeypatch, capsys):
    def run(module, *argv):
        monkeypatch.setattr(sys, "argv", list(argv))
        with pytest.raises(SystemExit) as stop:
            module.main()
        assert stop.value.code == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("module", "script", "installed"), COMMANDS)
def test_the_help_names_the_command_as_it_was_started(output, module, script, installed):
    for started, name in ("script.py", script), (f"/env/bin/{installed}", installed):
        text = output(module, started, "--help")
        examples = text.partition("\nExamples:\n")[2].splitlines()
        assert text.startswith(f"Usage: {name} ") and examples
        assert all(line.startswith(f"  {name} ") for line in examples)
    assert ".py" not in text.replace("my_script.py", "")
    assert re.fullmatch(r"stylegan2-hetero \d+\.\d+\.\d+\n", output(module, installed, "--version"))


@pytest.mark.parametrize(
    ("module", "words", "title", "flags"),
    [
        (train, [], "Augmentation", "--aug --p --target --initstrength --ada-kimg --max-p --augpipe --blur-percent"),
        (train, [], "Sharing the batch", "--balance --balance-fakes --batch-split --batch-gpu"),
        (generate, [], "A video", "--video --loop --space --radius --frames --fps --video-grid --process"),
        (planner, ["plan"], "Output", "--json"),
    ],
)
def test_flags_stand_under_their_heading(output, module, words, title, flags):
    section = output(module, "script.py", *words, "-h").partition(f"\n{title}:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^  (--\S+)", section, re.MULTILINE) == flags.split()


@pytest.mark.parametrize(("module", "script", "installed"), COMMANDS)
def test_the_help_waits_for_no_large_library(module, script, installed):
    result = python("-X", "importtime", *script.split()[1:], "--help")
    imported = {line.rpartition(" ")[2] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "click" in imported
    assert not imported & {"torch", "numpy"}


def test_an_installed_copy_names_its_own_commands(monkeypatch):
    hint = "Try dataset_tool.py, then python -m gpu_planner watch"
    assert spelling.as_typed(hint) == hint
    monkeypatch.setattr(spelling, "_IN_CHECKOUT", False)
    assert spelling.as_typed(hint) == "Try sg2-dataset, then gpu-planner watch"


def test_an_install_line_is_for_the_running_python(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/bin/python")
    assert shlex.split(spelling.pip_install("lmdb")) == ["/my env/bin/python", "-m", "pip", "install", "lmdb"]
