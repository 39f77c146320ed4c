"""Names and makes run folders: OUTDIR/00000-DESCRIPTION."""

import os
import re
from pathlib import Path

from dnnlib.errors import InputError
from training.data.dataset import Dataset
from training.recipe import Recipe

LOG_NAME = "log.txt"

_MAX_DESC_BYTES = 100


def describe_run(dataset: Dataset, recipe: Recipe, simulated: bool, desc: str | None) -> str:
    if desc and ("/" in desc or not desc.isprintable() or len(desc.encode()) > _MAX_DESC_BYTES):
        raise InputError(f"--desc {desc}: a folder name takes up to {_MAX_DESC_BYTES} bytes of text, without '/'.")
    words = (
        re.sub(r"[^\w.-]+", "_", dataset.archive.path.name.removesuffix(".zip"))[:24],
        dataset.labels.width and "cond",
        dataset.mirror and "mirror",
        recipe.cfg,
        f"batch{recipe.batch}",
        simulated and "simulated",
        desc,
    )
    return "-".join(str(word) for word in words if word)


def check_outdir(outdir: Path) -> None:
    """Writes nothing, so that a later refusal leaves nothing behind."""
    nearest = next(path for path in (outdir, *outdir.absolute().parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        raise InputError(f"--outdir {outdir}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--outdir {outdir}: {nearest} is not writable.")


def make_run_folder(outdir: Path, description: str) -> Path:
    try:
        outdir.mkdir(parents=True, exist_ok=True)
        while True:
            numbers = [int(match[0]) for name in os.listdir(outdir) if (match := re.match(r"[0-9]+(?=-|$)", name))]
            folder = outdir / f"{max(numbers, default=-1) + 1:05}-{description}"
            try:
                folder.mkdir()
                return folder
            except FileExistsError:  # a run that started at the same moment
                continue
    except OSError as error:
        raise InputError(f"--outdir {outdir}: cannot make a folder there: {error.strerror}.") from None
