import dataclasses
import math
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch

from tests.support import ROOT
from tests.support.backends import KERNELS, relative_error, running
from training.augment.corruptions import band_taps, filter_bands, filter_bank
from training.augment.geometry import move, position_matrices, warp_maps, without_still_samples
from training.augment.pipe import AugmentPipe, augment
from training.augment.transforms import draw_parameters
from training.config.augpipe import PIPES, TRANSFORMS
from training.draws import Draws
from training.rundir.checkpoint import checkpoint_at
from training.snapshots.reader import load_file
from training.snapshots.writer import write_snapshot

ONE = ("scale", "aniso", "contrast", "saturation", "imgfilter")  # whose neutral value is 1


def draws(count):
    return Draws(1, 2, "test", tuple(range(count)), torch.device("cpu"), torch.float64)


def test_each_transform_applies_independently_with_probability_p():
    parameters, neutral = (draw_parameters(TRANSFORMS, p, 1024, draws(40000)) for p in (0.4, 0))
    changed = {name: values != neutral[name] for name, values in parameters.items()}
    visible = {
        "xflip": 0.5,
        "lumaflip": 0.5,
        "rotate90": 0.75,
        "imgfilter": (1 - 0.6**4) / 0.4,
    }  # some draws are neutral
    for name in TRANSFORMS:
        assert changed[name].any(1).mean() == pytest.approx(0.4 * visible.get(name, 1), abs=0.01), name
    assert np.abs(np.corrcoef([values.any(1) for values in changed.values()]) - np.eye(len(TRANSFORMS))).max() < 0.02


def test_the_parameters_have_the_published_spread():
    parameters = draw_parameters(TRANSFORMS, 1, 256, draws(40000))
    uniform, half_normal = 1 / math.sqrt(3), math.sqrt(2 / math.pi)
    expected = {  # mean and standard deviation; of log2 for the factors
        **dict.fromkeys(["xflip", "lumaflip"], (0.5, 0.5)),
        **dict.fromkeys(["scale", "aniso", "brightness"], (0, 0.2)),
        **dict.fromkeys(["rotate", "hue"], (0, math.pi * uniform)),
        **dict.fromkeys(["saturation", "imgfilter"], (0, 1)),
        "rotate90": (1.5, math.sqrt(1.25)),
        "xint": (0, 32 * uniform),
        "xfrac": (0, 32),
        "contrast": (0, 0.5),
        "noise": (0.1 * half_normal, 0.1 * math.sqrt(1 - half_normal**2)),
        "cutout": (0.5, 0.5 * uniform),
    }
    for name, values in parameters.items():
        values, (mean, spread) = np.log2(values) if name in ONE else values, expected[name]
        assert (values.mean(), values.std()) == pytest.approx((mean, spread), abs=0.02 * spread), name


@pytest.mark.parametrize("channels", [1, 3])
def test_at_p_0_the_images_pass_unchanged(channels):
    images = torch.randn(2, channels, 16, 16, dtype=torch.float64)
    assert relative_error(AugmentPipe(TRANSFORMS)(images), images) < 1e-6  # the low-pass is stored to 7 digits


@running("plain")
def test_reflecting_only_what_is_reached_changes_nothing():
    images, matrices = (
        torch.randn(24, 1, 32, 32).double(),
        position_matrices(draw_parameters(TRANSFORMS, 0.3, 32, draws(24)), 24),
    )
    matrices[0, :2, :2] *= 9  # makes the whole batch take the full reflection
    matrices = warp_maps(matrices)
    together = move(images, matrices)
    assert relative_error(torch.cat([move(images[[n]], matrices[[n]]) for n in range(24)]), together) < 1e-13


def test_images_smaller_than_the_band_filter_are_reflected_again_and_again():
    image, gains = np.random.default_rng(0).normal(size=(8, 8)), np.array([2.0, 1, 1, 1])
    taps = gains / math.sqrt(43 / 13) @ filter_bank()
    expected = np.pad(image, 21, mode="reflect")
    for axis in (0, 1):
        expected = np.apply_along_axis(np.correlate, axis, expected, taps)
    assert (
        relative_error(
            filter_bands(torch.tensor(image)[None, None], torch.tensor(band_taps(gains[None], 1)))[0, 0], expected
        )
        < 1e-13
    )


def test_noise_has_each_samples_strength():
    noisy = augment(torch.zeros(2, 3, 64, 64).double(), lambda _: {"noise": np.array([[0.0], [0.3]])}, draws(2))
    assert noisy.std((1, 2, 3)).tolist() == pytest.approx([0, 0.3], abs=0.01)


def test_the_whole_pipe_is_twice_differentiable():
    pipe, images = AugmentPipe(TRANSFORMS, 1), torch.randn(2, 3, 8, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: pipe(x, draws(2)), images, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: pipe(x, draws(2)).square(), images, fast_mode=True)


@pytest.mark.parametrize("way", KERNELS)
def test_samples_that_drew_no_geometry_skip_the_warp_with_the_same_result(way):
    pipe, results = AugmentPipe(("xflip", "rotate", "xfrac"), 0.3), []
    maps = warp_maps(position_matrices(draw_parameters(pipe.transforms, 0.3, 16, draws(6)), 6))
    still = without_still_samples(maps, 16)[1] == 1
    images, weights = torch.randn(2, 6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    with running(way) as device:
        for dtype in (torch.float64, torch.float32):
            x = images.to(device, dtype, copy=True).requires_grad_()
            y = pipe(x, dataclasses.replace(draws(6), device=device))
            results.append((y, *torch.autograd.grad(y, x, weights.to(y))))
    assert 0 < still.sum() < 6 and torch.equal(y.cpu()[still], images[still])
    assert max(map(relative_error, results[1], results[0])) < 1e-5


def test_appending_a_transform_leaves_stored_files_and_the_draws_as_they_were(monkeypatch, tmp_path):
    for name in ("exports-1c7dd6b.zip", "run-1c7dd6b.zip"):
        zipfile.ZipFile(ROOT / "tests/fixtures" / name).extractall(tmp_path)
    earlier, pickled = TRANSFORMS, pickle.dumps(AugmentPipe(PIPES["bg"], 0.25))
    before = draw_parameters(earlier, 0.5, 32, draws(5))
    for name, module in list(sys.modules.items()):
        if name.startswith("training.") and "TRANSFORMS" in vars(module):
            monkeypatch.setattr(module, "TRANSFORMS", (*earlier, "solarise"))

    write_snapshot(tmp_path / "again.pkl", {**load_file(tmp_path / "pets.pkl"), "augment_pipe": pickle.loads(pickled)})
    for name in ("pets.pkl", "pets.safetensors", "again.pkl"):
        pipe = load_file(tmp_path / name)["augment_pipe"]
        assert (tuple(pipe.transforms), float(pipe.p), pipe.solarise) == (PIPES["bg"], 0.25, 0)
    assert checkpoint_at(next(tmp_path.glob("runs/*/*.safetensors"))).recipe.transforms == PIPES["bgc"]
    np.testing.assert_equal(draw_parameters(earlier, 0.5, 32, draws(5)), before)
