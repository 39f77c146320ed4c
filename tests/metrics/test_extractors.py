"""The extractors, with random weights. Nothing is downloaded, not even for the comparisons with other libraries."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from dnnlib.errors import InputError
from metrics.extractors import load_extractor
from metrics.lpips import load_lpips
from metrics.weights import Weights, locate
from tests.support.pickles import Call
from tests.support.weights import INCEPTION, add_dinov2, add_inception, weights_folder


def random_pixels(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return weights_folder(tmp_path_factory.mktemp("weights"))


@pytest.mark.parametrize("side", [32, 512])
def test_dinov2_gives_transformers_class_token_for_pillows_bicubic_resize(folder, side):
    from transformers import Dinov2Model

    pixels = random_pixels(3, side, side)
    planes = np.stack(
        [Image.fromarray(np.float32(plane)).resize((224, 224), Image.BICUBIC) for plane in pixels.numpy()]
    )
    images = (planes.transpose(1, 2, 0) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    tokens = Dinov2Model.from_pretrained(folder / "dinov2-small")(torch.tensor(images).float().permute(2, 0, 1)[None])
    found = load_extractor(locate("dinov2-small", folder))(pixels[None])
    torch.testing.assert_close(found, tokens.last_hidden_state[:, 0], atol=1e-4, rtol=0)


def test_dinov2_with_a_tensor_missing_is_refused_and_not_left_random(tmp_path):
    file = add_dinov2(tmp_path) / "dinov2-small" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items() if name != "layernorm.bias"}
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"not contain tensor layernorm\.bias"):
        load_extractor(locate("dinov2-small", tmp_path))


@pytest.mark.parametrize("name", ["dinov2-small", "inception", "vgg16"])
def test_grey_is_repeated_to_rgb(folder, name):
    extractor, grey = load_extractor(locate(name, folder)), random_pixels(2, 1, 16, 16)
    torch.testing.assert_close(extractor(grey), extractor(grey.repeat(1, 3, 1, 1)))


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 16, 40)])
def test_lpips_has_a_gradient_at_any_size(folder, shape):
    lpips, images = load_lpips(folder), (random_pixels(2, *shape) / 127.5 - 1).requires_grad_()
    first, second = lpips.embed(images)
    (gradient,) = torch.autograd.grad((first - second).square().sum(), images)
    assert gradient.isfinite().all() and gradient.abs().min() > 0


def test_lpips_of_opposite_single_channels_is_the_sum_of_their_linear_weights(folder, monkeypatch):
    lpips, linear = load_lpips(folder), list(torch.load(folder / "lpips" / "vgg.pth").values())

    def stages(images):
        """A white image lights channel 1 everywhere, and a black one channel 0."""
        for depth, weights in enumerate(linear):
            lit = torch.eye(weights.shape[1])[images[:, 0, 0, 0].long()]
            yield 7 * lit[:, :, None, None].expand(-1, -1, 16 >> depth, 32 >> depth)

    monkeypatch.setattr(lpips.trunk, "forward", stages)
    white = torch.ones(1, 3, 16, 32)
    assert float(lpips(white, -white)) == pytest.approx(sum(float(weights[0, :2].sum()) for weights in linear))


@pytest.fixture(scope="module")
def torchvision_vgg16(tmp_path_factory):
    """A random one, in a file of its own and in a folder of weights."""
    from torchvision import models

    folder = tmp_path_factory.mktemp("vgg")
    torch.manual_seed(0)
    tensors = models.vgg16().state_dict()
    torch.save(tensors, folder / "torchvision.pth")
    (folder / "vgg16.tv_in1k").mkdir()
    save_file(tensors, folder / "vgg16.tv_in1k" / "model.safetensors")
    return folder


@pytest.mark.crosscheck
@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")  # lpips calls it with a deprecated argument.
def test_lpips_agrees_with_its_package(torchvision_vgg16):
    from lpips import LPIPS

    theirs = LPIPS(net="vgg", pnet_rand=True, verbose=False)
    tensors = torch.load(torchvision_vgg16 / "torchvision.pth")
    theirs.net.load_state_dict(
        {name: tensors[f"features.{name.partition('.')[2]}"] for name in theirs.net.state_dict()}
    )
    first, second = random_pixels(2, 2, 3, 48, 64) / 127.5 - 1
    found = load_lpips(torchvision_vgg16)(first, second)
    torch.testing.assert_close(found, theirs(first, second).flatten(), rtol=1e-5, atol=0)


@pytest.mark.crosscheck
@pytest.mark.parametrize("side", [32, 512])
def test_vgg16_agrees_with_torch_fidelity(torchvision_vgg16, side):
    from torch_fidelity.feature_extractor_vgg16 import FeatureExtractorVGG16

    theirs = FeatureExtractorVGG16(
        "vgg16", ["fc2_relu"], feature_extractor_weights_path=str(torchvision_vgg16 / "torchvision.pth")
    )
    pixels = random_pixels(1, 3, side, side)
    (expected,), found = theirs(pixels), load_extractor(locate("vgg16", torchvision_vgg16))(pixels)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.crosscheck
def test_inception_gives_torch_fidelitys_features_and_logits_without_bias(tmp_path, monkeypatch):
    from torch_fidelity import FeatureExtractorInceptionV3

    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        theirs = FeatureExtractorInceptionV3("random", ["2048"], feature_extractor_weights_path="nowhere")
    torch.manual_seed(0)
    for name, tensor in theirs.state_dict().items():
        if tensor.ndim == 4:
            torch.nn.init.kaiming_normal_(tensor)
        elif name.endswith(("bn.weight", "running_var")):
            tensor.uniform_(0.7, 1.3)
        elif name.endswith(("bn.bias", "running_mean")):
            tensor.normal_(0, 0.1)
    torch.save(theirs.state_dict(), tmp_path / INCEPTION)
    features_of, logits_of = (load_extractor(locate("inception", tmp_path), logits) for logits in (False, True))
    for shape in (1, 32, 32), (3, 384, 512):
        pixels = random_pixels(1, *shape)
        (features,) = theirs(pixels.expand(-1, 3, -1, -1))
        for found, expected in (features_of(pixels), features), (logits_of(pixels), features @ theirs.fc.weight.T):
            assert (found - expected).norm() < 1e-5 * expected.norm()


def test_an_inception_file_with_more_than_tensors_is_refused_unrun(tmp_path):
    torch.save(Call(open, str(tmp_path / "ran"), "w"), tmp_path / "inception.pth")
    with pytest.raises(InputError, match=r"inception\.pth"):
        load_extractor(Weights("inception", (tmp_path / "inception.pth",), ""))
    assert not (tmp_path / "ran").exists()


def test_torchvisions_inception_is_not_taken_for_the_one_that_defines_fid(tmp_path):
    with pytest.raises(InputError, match="it has 1000 classes"):
        load_extractor(locate("inception", add_inception(tmp_path, classes=1000)))
