"""The reference networks' pictures, and those that the commands wrote."""

import numpy as np
import torch
from PIL import Image

import legacy
from tests.support import REFERENCE

RGB, CONDITIONAL = REFERENCE / "rgb.pkl", REFERENCE / "conditional.pkl"


def generator(path):
    with open(path, "rb") as file:
        return legacy.load_network_pkl(file)["G_ema"]


def seed_ws(G, seed, c=None, truncation=1):
    return G.mapping(torch.from_numpy(np.random.RandomState(seed).randn(1, G.z_dim)), c, truncation)


def pixels(source):
    return np.atleast_3d(np.asarray(source if isinstance(source, Image.Image) else Image.open(source), int))


def levels_apart(source, image):
    """From a generator's output [1, channels, side, side], quantised as NVIDIA's tools do."""
    expected = np.clip(np.asarray(image[0]) * 127.5 + 128, 0, 255).astype(int).transpose(1, 2, 0)
    assert pixels(source).shape == expected.shape
    return np.abs(pixels(source) - expected).max()


def mp4_frames(path):
    import imageio_ffmpeg

    frames = imageio_ffmpeg.read_frames(str(path))
    size = next(frames)["size"]
    return [pixels(Image.frombytes("RGB", size, frame)) for frame in frames]
