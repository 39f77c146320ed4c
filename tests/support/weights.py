"""Folders of tiny random extractors, which stand where the real weights would."""

import torch
from safetensors.torch import save_file

_VGG_WIDTHS = {0: 6, 2: 6, 5: 7, 7: 7, 10: 8, 12: 8, 14: 8, 17: 9, 19: 9, 21: 9, 24: 10, 26: 10, 28: 10}


def weights_folder(folder, seed=0):
    """For --weights. It serves fd_dinov2_small, precision and recall, the path lengths and the projector."""
    return add_dinov2(add_vgg16(folder, seed), seed)


def add_dinov2(folder, seed=0):
    from transformers import Dinov2Config, Dinov2Model  # takes seconds

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=56, image_size=224)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Dinov2Model(config)
        for parameter in model.parameters():
            if parameter.ndim == 2:  # as transformers draws them, the class token hardly notices the image
                torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder / "dinov2-small")
    return folder


def add_vgg16(folder, seed=0):
    """With LPIPS's linear weights."""
    random, tensors, widths, dense = torch.Generator().manual_seed(seed), {}, _VGG_WIDTHS, 16
    inputs = [3, *widths.values()]
    shapes = {
        f"features.{n}": (width, before, 3, 3) for (n, width), before in zip(widths.items(), inputs, strict=False)
    }
    shapes |= {"pre_logits.fc1": (dense, inputs[-1], 7, 7), "pre_logits.fc2": (dense, dense, 1, 1)}
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=random)
        tensors[f"{name}.weight"] = weight * (2 / weight[0].numel()) ** 0.5
        tensors[f"{name}.bias"] = 0.1 * torch.rand(shape[0], generator=random)
    linear = {
        f"lin{stage}.model.1.weight": torch.rand(1, widths[number], 1, 1, generator=random)
        for stage, number in enumerate((2, 7, 14, 21, 28))
    }
    for name in ("vgg16.tv_in1k", "lpips"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "vgg16.tv_in1k" / "model.safetensors")
    torch.save(linear, folder / "lpips" / "vgg.pth")
    return folder
