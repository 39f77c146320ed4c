"""Makes the files that the manual's commands name, and the machine that they run on."""

import importlib
import io
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dnnlib.version import SOURCE_ROOT
from tools.manual.commands import TINY_RUN

_RUN = "training-runs/00003-faces"
_SNAPSHOT = "network-snapshot-000200.pkl"


class Scratch:
    """Makes each file that the manual names once, when a page first needs it, and copies it for every such page."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._folder = folder
        self._environment = environment
        self._makers: dict[str, Callable[[Path], object]] = {
            "photos": lambda path: _photos(path, 64),
            "animals": _animals,
            "pets": _pets,
            "pets.csv": lambda path: path.write_text("file,age,breed\n0.jpg,3,pug\n1.jpg,5,collie\n"),
            "me.jpg": lambda path: _noise(50, 70).save(path),
            "faces.zip": self._dataset,
            "cats.zip": self._dataset,
            "other-model.zip": self._dataset,
            "cifar-10-python.tar.gz": _cifar,
            "my_script.py": lambda path: path.write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"),
            "examples": lambda path: shutil.copytree(SOURCE_ROOT / "examples", path),
            "weights": lambda path: _support("weights").weights_folder(path),
            _RUN: self._run,
            **dict.fromkeys((_SNAPSHOT, "ffhq.pkl", "ffhq256", "theirs.pkl", "cartoons.pkl"), self._snapshot),
        }
        self._locks = {name: threading.Lock() for name in self._makers}

    def furnish(self, folder: Path, commands: str) -> None:
        """Copies into `folder` the files that `commands` name."""
        if re.search("--metrics|--target|--features", commands):
            # SG2_WEIGHTS_DIR points at this folder, so it needs no copy.
            self._made("weights")
        for name in self._makers:
            if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w.])", commands):
                made = self._made(name)
                (shutil.copytree if made.is_dir() else shutil.copy)(made, folder / name)

    def _made(self, name: str) -> Path:
        path = self._folder / name
        with self._locks[name]:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                self._makers[name](path)
        return path

    def _dataset(self, path: Path) -> None:
        self._script("dataset_tool.py", f"--source={self._made('photos')}", f"--dest={path}", "--resolution=32")

    def _run(self, path: Path) -> None:
        self._script("train.py", f"--data={self._made('faces.zip')}", f"--outdir={path.parent}", *TINY_RUN)
        next(path.parent.iterdir()).rename(path)
        shutil.copy(next(path.glob("*.pkl")), path / _SNAPSHOT)

    def _snapshot(self, path: Path) -> None:
        shutil.copy(self._made(_RUN) / _SNAPSHOT, path)

    def _script(self, name: str, *flags: str) -> None:
        subprocess.check_output([sys.executable, str(SOURCE_ROOT / name), *flags], env=self._environment)


def machines() -> dict[str, dict[str, str]]:
    """Returns the variables under which the fake driver shows no card ("bare"), or seven P100s and a P40 ("rig")."""
    fake = _support("fake_cuda.machine")
    cards = [fake.FakeCard()] * 7
    cards.insert(3, fake.FakeCard("Tesla P40", 24576, (6, 1)))
    return {"bare": fake.machine([]), "rig": fake.machine(cards)}


def _support(name: str) -> Any:
    """Imports a helper of the tests by name, so that mypy does not follow it into untyped code."""
    return importlib.import_module(f"tests.support.{name}")


def _noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def _photos(folder: Path, count: int = 12) -> None:
    folder.mkdir(parents=True)
    for number in range(count):
        _noise(40 + 5 * number, 60).save(folder / f"{number}.{'png' if number % 3 else 'jpg'}")


def _animals(folder: Path) -> None:
    for kind in ("cats", "dogs"):
        _photos(folder / kind)


def _pets(folder: Path) -> None:
    folder.mkdir()
    for number in range(2):
        _noise(32, 32).rotate(90 * number).save(folder / f"{number}.jpg")


def _cifar(path: Path) -> None:
    batch = pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0, 1]}, protocol=2)
    with tarfile.open(path, "w:gz") as archive:
        for number in range(1, 6):
            member = tarfile.TarInfo(f"cifar-10-batches-py/data_batch_{number}")
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))
