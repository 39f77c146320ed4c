"""legacy.py as a command."""

import os
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, heading, run_command
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.text import printable
from training.commands.drawing import snapshot_file

_EXTENSIONS = (".pkl", ".safetensors", ".pt", ".onnx")

dest_option = click.option(
    "--dest", required=True, metavar="FILE", help="A .pkl, a .safetensors, rosinality's .pt, or an .onnx of G_ema."
)


@click.command(cls=Command, once=["--source"])
@heading("The snapshot")
@click.option("--source", required=True, metavar="PATH|URL", help="A snapshot, a run, RUN@best or RUN@KIMG.")
@dest_option
@click.option("--force-fp16", type=bool, default=False, metavar="BOOL", help="Run the 4 largest blocks in 16 bits.")
def _convert(source: str, dest: str, force_fp16: bool) -> int:
    """Convert a snapshot of ours, of NVIDIA's PyTorch or TensorFlow releases, or of rosinality's. None is executed.

    \b
      python legacy.py --source ffhq.pkl --dest ffhq-clean.pkl
      python legacy.py --source network-snapshot-000200.pkl --dest weights.safetensors
      python legacy.py --source network-snapshot-000200.pkl --dest generator.onnx
    """
    path = destination(dest)
    original = snapshot_file("--source", source)
    check_is_not_a_source(path, [original])
    if force_fp16 and path.suffix.lower() in (".pt", ".onnx"):
        raise InputError(f"--force-fp16 has no effect on a {path.suffix} file, which is in float32. Drop it.")

    from training.inference.convert import save_as
    from training.snapshots.reader import load_file

    contents = load_file(original, force_fp16)
    save_as(path, contents)
    click.echo(f"Wrote {printable(str(path))}")
    return 0


def destination(dest: str) -> Path:
    path = user_path(dest)
    if os.path.isdir(path) or dest.endswith("/"):
        raise InputError(f"--dest {dest}: expected the name of a file, not of a folder.")
    if path.suffix.lower() not in _EXTENSIONS:
        raise InputError(f"--dest {dest}: the name must end in one of {', '.join(_EXTENSIONS)}, to say what to write.")
    return path


def check_is_not_a_source(dest: Path, sources: list[Path]) -> None:
    if os.path.exists(dest) and any(map(dest.samefile, sources)):
        raise InputError(f"--dest {dest} is the source itself. Choose another name.")


def main() -> NoReturn:
    run_command(_convert, "python legacy.py")
