import importlib
import subprocess
import sys

import pytest

_MODULES = {"legacy": "convert"}


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    """Runs a command in this process, in the test's folder, and returns what a subprocess would."""
    monkeypatch.chdir(tmp_path)

    def run_command(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            importlib.import_module(f"training.commands.{_MODULES.get(name, name)}").main()
        out, err = capfd.readouterr()
        errors = "".join(line for line in err.splitlines(True) if not line.startswith("Using the CPU"))
        return subprocess.CompletedProcess(sys.argv, stop.value.code, out, errors)

    return run_command
