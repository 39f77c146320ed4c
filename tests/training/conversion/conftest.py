import subprocess
import sys

import pytest

from tests.support.datasets import photo, save
from training.commands.dataset_tool import main


@pytest.fixture
def tool(tmp_path, monkeypatch, capfd):
    """Runs the command in tmp_path. The source is `in` unless one is given, and the last --dest counts."""
    monkeypatch.chdir(tmp_path)

    def run(flags=""):
        source = "" if "--source" in flags else "--source in"
        monkeypatch.setattr(sys, "argv", f"dataset_tool.py {source} --dest out.zip {flags}".split())
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(flags, stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def three(tool):
    """Puts a.png, b.png and c.png in the source folder."""
    for number, name in enumerate("abc"):
        save(photo(number, (8, 8)), f"in/{name}.png")
