"""VGG16, from timm's file of torchvision's weights. It is written out here so that it needs neither library."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

# For each stage, these are the numbers that its convolutions have in the file.
_STAGES = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
_MEAN = (0.485, 0.456, 0.406)
_DEVIATION = (0.229, 0.224, 0.225)


def imagenet_normalised(images: Tensor) -> Tensor:
    """Returns RGB images normalised by ImageNet's mean and deviation, from grey or RGB ones in 0..1."""
    return (images - images.new_tensor(_MEAN)[:, None, None]) / images.new_tensor(_DEVIATION)[:, None, None]


class _Layer(nn.Module):
    """A 3x3 convolution or a dense layer, with its ReLU. The file may have it under any of `names`."""

    def __init__(self, file: Path, *names: str) -> None:
        super().__init__()
        with safe_open(file, "pt") as tensors:
            present = tensors.keys()
            name = next((name for name in names if f"{name}.weight" in present), names[0])
            self.weight = nn.Parameter(tensors.get_tensor(f"{name}.weight").float(), requires_grad=False)
            self.bias = nn.Parameter(tensors.get_tensor(f"{name}.bias").float(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return F.linear(x, self.weight.flatten(1), self.bias).relu_()
        return F.conv2d(x, self.weight, self.bias, padding=1).relu_()


class Trunk(nn.Module):
    """The convolutional stages of VGG16."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(*(_Layer(file, f"features.{number}") for number in numbers)) for numbers in _STAGES
        )

    def forward(self, images: Tensor) -> Iterator[Tensor]:
        """Yields each stage's output, for images in 0..1."""
        x = imagenet_normalised(images)
        for depth, stage in enumerate(self.stages):
            x = stage(F.max_pool2d(x, 2) if depth else x)
            yield x


def dense_layers(file: Path) -> nn.Module:
    """Loads the two dense layers before the classifier's, by timm's names or torchvision's."""
    return nn.Sequential(_Layer(file, "pre_logits.fc1", "classifier.0"), _Layer(file, "pre_logits.fc2", "classifier.3"))
