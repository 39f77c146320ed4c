"""Builds the wheel through the sdist, installs it in an empty environment, and uses it: python -m tools.check_wheel

That environment borrows this one's torch, with what torch requires. All else comes from the wheel's own metadata.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from dnnlib.files import file_digest
from dnnlib.version import SOURCE_ROOT, VERSION

_PACKAGES = ("dnnlib", "gpu_planner", "metrics", "torch_utils", "training")
_COMMANDS = (
    "gpu-planner sg2-train sg2-dataset sg2-generate sg2-gen-images sg2-gen-video sg2-mix sg2-project sg2-blend "
    "sg2-diagnose sg2-directions sg2-metrics sg2-convert sg2-runs"
)
_IMPORT_ALL = "import importlib, sys; [importlib.import_module(name) for name in sys.argv[1:]]"
_MAKE_WEIGHTS = "import pathlib, sys, tests.support.weights as tiny; tiny.weights_folder(pathlib.Path(sys.argv[1]))"


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="sg2-wheel-") as name:
        folder = Path(name)
        listing = _run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=SOURCE_ROOT)
        sources = [source for source in listing.split("\0") if (SOURCE_ROOT / source).is_file()]
        library = _install(_build(sources, folder), folder)

        shipped = [source for source in sources if source.partition("/")[0] in (*_PACKAGES, "legacy.py")]
        installed = _digests(library)
        wrong = [source for source in shipped if installed.get(source) != file_digest(SOURCE_ROOT / source)]
        _require(not wrong, f"The wheel lacks or alters {wrong}.")

        _run(sys.executable, "-c", _MAKE_WEIGHTS, folder / "work" / "weights", cwd=SOURCE_ROOT)
        _become_a_user(folder)
        modules = [source.removesuffix(".py").replace("/", ".") for source in shipped if source.endswith(".py")]
        # Importing every module shows that the wheel declares all the libraries that they need.
        _run("python", "-I", "-c", _IMPORT_ALL, *modules)
        _run("python", "-I", "-c", "import huggingface_hub")  # Only a download imports it.
        _use_the_commands()
        _require(_digests(library) == installed, "The commands wrote in the installed copy.")
    print("The wheel works.")


def _build(sources: list[str], folder: Path) -> Path:
    """Builds the wheel from a copy: the checkout's egg-info would make up for files that pyproject.toml omits."""
    for source in sources:
        (folder / "source" / source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SOURCE_ROOT / source, folder / "source" / source)
    _run(sys.executable, "-m", "pip", "install", "--target", folder / "builder", "build")
    _run(sys.executable, "-m", "build", folder / "source", "--outdir", folder / "dist", cwd=folder / "builder")
    shutil.rmtree(folder / "source")
    return next((folder / "dist").glob("*.whl"))


def _install(wheel: Path, folder: Path) -> Path:
    """Installs the wheel in a new environment, and returns that environment's site-packages."""
    venv.create(folder / "venv", symlinks=True)
    library = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
    # The links are kept outside the environment, so that pip cannot remove anything through them.
    (borrowed := folder / "borrowed").mkdir()
    for path in _files_of("torch", set()):
        (borrowed / path.name).symlink_to(path)
    (library / "borrowed.pth").write_text(f"{borrowed}\n")
    python = folder / "venv" / "bin" / "python"
    torch = f"torch=={metadata.version('torch')}"
    _run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", wheel, torch)
    return library


def _files_of(name: str, seen: set[str]) -> set[Path]:
    """Returns the entries of site-packages that make up a package and its requirements, with CUDA's from extras."""
    seen.add(name)
    package = metadata.distribution(name)
    tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
    found = {Path(str(package.locate_file(top))) for top in tops}
    for requirement in package.requires or ():
        needed = re.split(r"[^\w.-]", requirement)[0]
        if needed not in seen and ("extra" not in requirement or needed.startswith("nvidia")):
            # A requirement that is not installed is for another platform.
            with suppress(metadata.PackageNotFoundError):
                found |= _files_of(needed, seen)
    return found


def _become_a_user(folder: Path) -> None:
    """Sets this process up as a user who has no card and an empty cache, and works in another StyleGAN's checkout."""
    for name in (*(f"{package}/__init__.py" for package in _PACKAGES), "legacy.py"):
        (folder / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "work" / name).write_text("raise SystemExit('The current folder was imported from.')\n")
    os.chdir(folder / "work")
    for name in "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "SG2_WEIGHTS_DIR":
        os.environ.pop(name, None)
    os.environ["PATH"] = f"{folder / 'venv' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(SG2_CACHE_DIR=str(folder / "cache"), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


def _use_the_commands() -> None:
    for command in _COMMANDS.split():
        _use(f"{command} --version", says=f"stylegan2-hetero {VERSION}")
        _use(f"{command} --help", says=f"Examples:\n  {command} ")
    _use("env -u CUDA_VISIBLE_DEVICES gpu-planner plan --batch 32 --rig p40,2xp100", says="Tesla P40")
    _use("sg2-train --batch 32 --master-gpu auto --kimg 0.064 --kernels on", makes="training-runs/*/report.html")
    network = next(Path().glob("training-runs/*/*.pkl"))

    os.environ["CXX"] = "no-such-compiler"
    _use("sg2-runs compare training-runs", makes="comparison.html")
    _use(f"sg2-convert --source {network} --dest weights.safetensors", makes="weights.safetensors")
    _use(f"sg2-mix --network {network} --rows 1 --cols 2 --outdir mixed", makes="mixed/1-2.png")
    _use(f"sg2-generate --network {network} --seeds 0-7 --outdir drawn", makes="drawn/seed0007.png")
    _use("sg2-dataset --source drawn --dest drawn.zip --resolution 8", says="8 images, 8x8")
    _use("sg2-train --data drawn.zip --cmax 8 --batch 4 --kimg 0.004", says="there is no C++ compiler")
    _use("sg2-train --data drawn.zip --cond 1", says="sg2-dataset --labels-from-folders", status=2)
    # These show that no extractor needs a library that the wheel does not declare.
    metrics = "--metrics fid50k_full,pr_dinov2_small --num-images 10 --weights weights"
    _use(f"sg2-metrics --network {network} {metrics}", says='"pr_dinov2_small_quick10_recall"')
    search = "--target drawn/seed0000.png --num-steps 1 --save-video 0 --weights weights"
    _use(f"sg2-project --network {network} {search} --outdir found", makes="found/proj.png")


def _use(line: str, *, says: str = "", makes: str = "", status: int = 0) -> None:
    print(line, flush=True)
    output = _run(*shlex.split(line), status=status)
    _require(says in output, f"{output}\nThat should have said: {says}")
    _require(not makes or any(Path().glob(makes)), f"{output}\nThat should have made {makes}.")


def _run(*command: str | Path, status: int = 0, cwd: Path | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    _require(result.returncode == status, f"{result.stdout}\n{command[0]} ended with status {result.returncode}.")
    return result.stdout


def _digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(folder)): file_digest(path) for path in files}


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


if __name__ == "__main__":
    main()
