"""An extension's `dataset()`."""

import numpy as np
import pytest

from tests.support.commands import inputs_for
from tests.support.extensions import ARRAY
from training import InputError
from training.data.dataset import SAMPLE

MAKE = "pixels = np.random.default_rng(0).integers(0, 256, (8, 3, 8, 16), np.uint8)\n"
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 3, 8, 16), np.uint8)


@pytest.mark.parametrize(
    ("result", "channels"),
    [
        ("pixels", 3),
        ("pixels.transpose(0, 2, 3, 1)", 3),
        ("torch.from_numpy(pixels)", 3),
        ("[Image.fromarray(each.transpose(1, 2, 0)) for each in pixels]", 3),
        ("pixels[:, 0]", 1),
        ("pixels[:, :1]", 1),
    ],
)
def test_every_usual_layout_gives_the_same_pixels(extension, result, channels):
    dataset = inputs_for(
        f"--extend {extension(f'from PIL import Image; {MAKE}def dataset(): return {result}')}"
    ).dataset
    assert np.array_equal(dataset.read(range(8)), PIXELS[:, :channels])


@pytest.mark.parametrize("labels", ["torch.arange(8) % 3", "torch.eye(3)[torch.arange(8) % 3]"])
def test_labels_may_be_classes_or_vectors(extension, labels):
    path = extension(f"{MAKE}def dataset(): return torch.utils.data.TensorDataset(torch.tensor(pixels), {labels})")
    assert np.array_equal(
        inputs_for(f"--cond 1 --extend {path}").dataset.labels.rows(np.arange(8)), np.eye(3)[np.arange(8) % 3]
    )


def test_cond_without_labels_and_data_beside_it_are_refused(extension):
    with pytest.raises(InputError, match=r"labels for 0 of its 8 images\. --cond needs them"):
        inputs_for(f"--cond 1 --extend {extension(f'{MAKE}def dataset(): return pixels')}")
    with pytest.raises(InputError, match=r"defines dataset\(\), which takes the place of --data"):
        inputs_for(f"--data {SAMPLE} --extend {ARRAY}")
