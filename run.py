"""Runs the project from a fresh clone, in an environment of its own with a torch build that suits the cards.

    python3 run.py train [FLAGS]     train.py
    python3 run.py test [ARGUMENTS]  the tests; -m fake_cuda and -m crosscheck install CUDA builds of torch for theirs
    python3 run.py lint              ruff, mypy and the import rules
    python3 run.py python [...]      the environment's Python, as in: python3 run.py python -m gpu_planner list

The environments are folders of .venv, one for each torch build. This file must parse on Python 3.6, to say that
3.6 is too old.
"""

import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_planner.torch_builds import Build

_ROOT = Path(__file__).resolve().parent
_DOCKER = "or use the Dockerfile (see docs/reference/install.md)"
# For each verb: the extra that it needs, and the arguments of each Python command. The user's go to the last.
_VERBS: "dict[str, tuple[str, list[list[str]]]]" = {
    "train": ("", [[str(_ROOT / "train.py")]]),
    "python": ("", [[]]),
    # The tests differ much in length, so a worker that has finished takes over some of another's.
    "test": ("[test]", [["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]]),
    "lint": (
        "[lint]",
        [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-m", "mypy"],
            ["-c", "from importlinter.cli import lint_imports_command as lint; lint()"],
        ],
    ),
}


def _main(arguments: "list[str]") -> int:
    if not arguments or arguments[0] not in _VERBS:
        print(__doc__.partition("\n\nThe environments")[0], file=sys.stderr)
        return 0 if arguments in (["-h"], ["--help"]) else 2
    extra, (*earlier, last) = _VERBS[arguments[0]]
    try:
        _check_platform()
        *others, python = map(str, _pythons(arguments, extra))
    except ValueError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    if extra:
        os.chdir(_ROOT)
    else:
        from dnnlib.spelling import RUN_PY_VARIABLE

        os.environ[RUN_PY_VARIABLE] = "1"
    if others:
        # Each test keeps several processes busy, and may touch 6 GiB.
        pytest = [*last, "--maxprocesses=2", *arguments[1:]]
        return max(abs(subprocess.call([each, *pytest])) for each in (*others, python))
    if any([subprocess.call([python, *command]) for command in earlier]):  # noqa: C419 (a list, so that all run)
        return 1
    os.execv(python, [python, *last, *arguments[1:]])


def _check_platform() -> None:
    """Refuses an old glibc or Python. glibc comes first: where both are too old, a newer Python would not help."""
    library, version = platform.libc_ver()
    if library == "glibc" and [int(part) for part in version.split(".")[:2]] < [2, 28]:
        raise ValueError(f"torch needs glibc 2.28, and this system has {version}. Upgrade it, {_DOCKER}.")
    if tuple(sys.version_info) < (3, 10):
        raise ValueError(
            f"torch needs Python 3.10 or newer, and this is {platform.python_version()}. Get one, {_DOCKER}."
        )


def _pythons(arguments: "list[str]", extra: str) -> "list[Path]":
    """Returns the Python of each environment in which the command is to run, and sets those up."""
    from gpu_planner.torch_builds import suitable_build

    def selects(marker: str) -> bool:
        return arguments[0] == "test" and f"-m{marker}" in "".join(arguments)

    for_pascal, newest = (suitable_build([capability], None) for capability in ((6, 0), (12, 0)))
    if selects("fake_cuda"):
        return [_environment(build, extra) for build in (for_pascal, newest)]
    if selects("crosscheck"):
        # torch-fidelity and lpips bring PyPI's torchvision, which loads only beside PyPI's own build of torch.
        # That is the newest CUDA build. It is pinned, or pip would replace it to suit a newer torchvision.
        return [_environment(newest, "[test,crosscheck]", *newest.sources[-1])]
    return [_environment(_choose_build(), extra)]


def _choose_build() -> "Build":
    """Returns a build of torch for all the machine's cards, or failing that for the visible ones."""
    from gpu_planner.cards.cuda import ask_cuda
    from gpu_planner.torch_builds import suitable_build

    def build_for(visible: "str | None") -> "Build":
        cuda = ask_cuda({"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ}, visible)
        if cuda.error and cuda.installed:
            raise ValueError(f"The NVIDIA driver does not work ({cuda.error}). See whether nvidia-smi does.")
        return suitable_build(cuda.cards.values(), cuda.version)

    try:
        return build_for(None)
    except ValueError:
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise
        return build_for(os.environ["CUDA_VISIBLE_DEVICES"])


def _environment(build: "Build", extra: str, *pins: str) -> Path:
    """Returns the Python of the build's environment, after any set-up steps that have not yet run to their end."""
    import fcntl

    from gpu_planner.cards.pci import unserved_cards

    folder = _ROOT / ".venv" / build.name
    python = folder / "bin" / "python"
    torch_done = folder / f"torch-{_digest(build.sources)}.done"
    project_done = folder / f"project-{_digest((_ROOT / 'pyproject.toml').read_bytes(), _ROOT, extra)}.done"
    if python.exists() and torch_done.exists() and project_done.exists():
        return python

    def pip(*arguments: str) -> bool:
        return subprocess.call([str(python), "-m", "pip", "install", "--quiet", *arguments], stdout=sys.stderr) == 0

    try:
        folder.parent.mkdir(exist_ok=True)
        lock = (folder.parent / f"{build.name}.lock").open("w")
        checkout_lock = (folder.parent / "lock").open("w")
    except OSError as error:
        raise ValueError(f"Cannot make {folder}: {error.strerror}.") from None
    with lock, checkout_lock:
        # Two jobs may start at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and torch_done.exists()):
            for cards in unserved_cards():  # The build was chosen without them.
                print(f"Warning: {cards}", file=sys.stderr)
            if subprocess.call([sys.executable, "-m", "venv", "--clear", str(folder)], stdout=sys.stderr):
                raise ValueError("Python cannot make an environment. On Debian and Ubuntu: apt install python3-venv")
            pip("pip>=24")  # older ones reject some names on PyTorch's index; without it another source may still do
            for source in build.sources:
                print(f"Installing {' '.join(source)} into {folder}", file=sys.stderr)
                if pip(*source):
                    break
            else:
                raise ValueError("None of those builds of torch could be installed; pip's reasons are above.")
            torch_done.touch()
        if not project_done.exists():
            # An editable install writes into the checkout, which the environments of all builds share.
            fcntl.flock(checkout_lock, fcntl.LOCK_EX)
            print(f"Installing the libraries of stylegan2-hetero{extra}", file=sys.stderr)
            if not pip("--editable", f"{_ROOT}{extra}", *pins):
                raise ValueError("The project's libraries could not be installed; pip's reasons are above.")
            project_done.touch()
    return python


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


if __name__ == "__main__":
    try:
        sys.exit(_main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
