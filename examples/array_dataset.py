"""Trains on an array, in place of --data: python train.py --cond 1 --extend examples/array_dataset.py

The array here holds squares and discs, which are the two classes. Yours might come from np.load.
"""

import numpy as np
from numpy.typing import NDArray


def dataset() -> list[tuple[NDArray[np.uint8], int]]:
    # With a seed the images are the same every time, so the run can be continued.
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 500)
    centres = random.uniform(10, 22, (500, 2, 1, 1))
    offsets = np.abs(np.indices((32, 32)) - centres)
    distances = np.where(labels[:, None, None], np.hypot(offsets[:, 0], offsets[:, 1]), offsets.max(1))
    colours = random.integers(64, 256, (500, 1, 1, 3))
    images = ((distances < 8)[..., None] * colours).astype(np.uint8)  # [500, 32, 32, 3]
    return list(zip(images, labels, strict=True))
