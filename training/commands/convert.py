"""The command that converts a snapshot to another format. It is typed as legacy.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.errors import InputError
from dnnlib.settings import options, pass_settings
from training.commands import flags

_SNAPSHOT = "The snapshot"
_snapshot = flags.section(_SNAPSHOT)


def _generator_key(text: str) -> str:
    # click.Choice would show G_ema as G-ema, since it spells its choices as flags are spelt.
    if text not in ("G_ema", "G"):
        raise click.BadParameter(f"expected G_ema (the generator to draw with) or G (unaveraged), not '{text[:40]}'.")
    return text


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(flags.Settings):
    source: str = _snapshot(str, "A snapshot, a run, RUN@best or RUN@KIMG.", metavar="PATH|URL", required=True)
    dest: Path = flags.dest_flag(_snapshot)
    only: str | None = _snapshot(
        _generator_key,
        "Keep only that generator and its class names, for a small file to hand over. Usually G_ema.",
        metavar="G_ema|G",
    )
    force_fp16: bool = _snapshot(bool, "Run the 4 largest blocks in 16 bits.", value=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.force_fp16 and self.dest.suffix.lower() in (".pt", ".onnx"):
            raise InputError(f"--force-fp16 has no effect on a {self.dest.suffix} file, which is in float32. Drop it.")


@click.command(cls=Command, once=["--source", "--only"])
@options(ConvertSettings, _SNAPSHOT)
@pass_settings(ConvertSettings)
def _convert(settings: ConvertSettings) -> int:
    """Convert a snapshot of ours, of NVIDIA's PyTorch or TensorFlow releases, or of rosinality's. None is executed.

    \b
      python legacy.py --source ffhq.pkl --dest ffhq-clean.pkl
      python legacy.py --source training-runs/photos@best --only G_ema --dest photos.pkl
      python legacy.py --source network-snapshot-000200.pkl --dest weights.safetensors
      python legacy.py --source network-snapshot-000200.pkl --dest generator.onnx
    """
    from training.snapshots.sources import snapshot_file

    source = snapshot_file("--source", settings.source)
    flags.check_is_not_a_source(settings.dest, [source])

    from training.inference.convert import convert

    convert(source, settings.dest, settings.force_fp16, settings.only)
    return 0


def main() -> NoReturn:
    run_command(_convert, "python legacy.py")
