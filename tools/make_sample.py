"""Rebuilds the built-in sample from Fashion-MNIST's training files.

Debian's dataset-fashion-mnist has them: python -m tools.make_sample /usr/share/datasets/fashion-mnist
"""

import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from dnnlib.files import atomic_write
from training.data.dataset import SAMPLE

_COUNT = 2000


def _main(source: Path) -> None:
    pixels = gzip.decompress((source / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / "train-labels-idx1-ubyte.gz").read_bytes())[8 : 8 + _COUNT]
    images = np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28)[:_COUNT]
    names = [f"{index // 1000:05}/img{index:08}.png" for index in range(_COUNT)]
    with atomic_write(SAMPLE) as file, zipfile.ZipFile(file, "w") as archive:
        for name, image in zip(names, images, strict=True):
            png = io.BytesIO()
            Image.fromarray(np.pad(image, 2)).save(png, "PNG", optimize=True)
            archive.writestr(zipfile.ZipInfo(name), png.getvalue())  # a fixed date, so that the file is reproducible
        listing = json.dumps({"labels": list(zip(names, labels, strict=True))})
        archive.writestr(zipfile.ZipInfo("dataset.json"), listing, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
