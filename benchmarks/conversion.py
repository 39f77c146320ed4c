"""Measures dataset_tool.py --dedupe on collections of growing size, a tenth of them smaller, recompressed copies."""

import io
import json
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import click
import numpy as np
import psutil
from PIL import Image

from dnnlib.terminal import text_table
from dnnlib.version import SOURCE_ROOT


def _write_collection(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(count * 9 // 10):
            blots = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
            image = blots.resize((64, 64), Image.Resampling.BICUBIC)
            for kind, side, quality in [("original", 64, 95), ("copy", 48, 75)][: 2 if number % 9 == 0 else 1]:
                image.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=quality)
                archive.writestr(f"{kind}/{number}.jpg", file.getvalue())


def _measure(folder: Path, count: int) -> dict[str, object]:
    source, dest = folder / f"{count}-in.zip", folder / f"{count}-out.zip"
    _write_collection(source, count)
    flags = [f"--source={source}", f"--dest={dest}", "--dedupe", "--resolution=32"]
    tool = psutil.Popen([sys.executable, SOURCE_ROOT / "dataset_tool.py", *flags], stdout=subprocess.DEVNULL)
    peak = 0
    # The memory is polled, because the peak that the system records would include this process's own from before the
    # exec.
    while tool.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.02)
        peak = max(peak, tool.memory_info().rss)
    seconds = sum(tool.cpu_times()[:2])
    tool.wait()
    with zipfile.ZipFile(dest) as archive:
        kept = [name for _, name in json.loads(archive.read("dataset.json"))["sources"]]
    missed = sum(name.startswith("copy/") for name in kept)
    return {
        "Images": f"{count:,}",
        "CPU seconds": f"{seconds:.1f}",
        "Peak MiB": peak >> 20,
        "Copies missed": missed,
        "Originals lost": count * 9 // 10 - (len(kept) - missed),
    }


@click.command(help=__doc__)
@click.option("--images", type=click.IntRange(10), multiple=True, default=(10_000, 100_000))
def conversion(images: tuple[int, ...]) -> None:
    with tempfile.TemporaryDirectory(prefix="sg2-conversion-") as folder:
        click.echo(text_table("", [_measure(Path(folder), count) for count in images]))
