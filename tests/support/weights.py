"""Folders of tiny random extractors, which stand where the real weights would."""

import json

import torch
from safetensors.torch import save_file

INCEPTION = "weights-inception-2015-12-05-6726825d.pth"

_VGG_WIDTHS = {0: 6, 2: 6, 5: 7, 7: 7, 10: 8, 12: 8, 14: 8, 17: 9, 19: 9, 21: 9, 24: 10, 26: 10, 28: 10}
# For Inception's blocks, these are each branch's name and the endings of its convolutions' names.
_INCEPTION_BRANCHES = {
    "5b 5c 5d": {"1x1": [""], "5x5": "12", "3x3dbl": "123", "_pool": [""]},
    "6a": {"3x3": [""], "3x3dbl": "123"},
    "6b 6c 6d 6e": {"1x1": [""], "7x7": "123", "7x7dbl": "12345", "_pool": [""]},
    "7a": {"3x3": "12", "7x7x3": "1234"},
    "7b 7c": {"1x1": [""], "3x3": ["1", "2a", "2b"], "3x3dbl": ["1", "2", "3a", "3b"], "_pool": [""]},
}


def weights_folder(folder, seed=0):
    """For --weights. It serves the projector, and every metric but those on the large DINOv2."""
    return add_inception(add_dinov2(add_vgg16(folder, seed), seed), seed)


def add_dinov2(folder, seed=0):
    """Its position embeddings are for a larger grid than 224 px gives, as the real ones are."""
    width, patch, grid = 8, 56, 6
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 1 + grid**2, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, patch, patch), "layernorm": (width,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{part}"] = (width, width)
        layers |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        layers |= {f"{block}.norm{number}": (width,) for number in (1, 2)}
        shapes |= {f"{block}.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(shape, generator=random) / 2 for name, shape in shapes.items()}
    tensors["embeddings.patch_embeddings.projection.weight"] /= patch  # or the patches would drown their positions
    config = {"model_type": "dinov2", "hidden_size": width, "patch_size": patch, "image_size": patch * grid}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "layer_norm_eps": 1e-6}
    (folder / "dinov2-small").mkdir(parents=True, exist_ok=True)
    (folder / "dinov2-small" / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "dinov2-small" / "model.safetensors", {"format": "pt"})
    return folder


def add_inception(folder, seed=0, classes=1008):
    """It has the real file's names, but each convolution has two channels, and a 1x1 kernel unless it is unpadded."""
    random, tensors, width = torch.Generator().manual_seed(seed), {"fc.bias": torch.zeros(classes)}, 2

    def add(name, inputs, side=1):
        weight = torch.rand(width, inputs, side, side, generator=random)  # positive, so that no channel is dead
        tensors[f"{name}.conv.weight"] = weight / weight.sum((1, 2, 3), keepdim=True)
        for part, value in {"weight": 1.0, "bias": 0.1, "running_mean": 0.0, "running_var": 1.0}.items():
            tensors[f"{name}.bn.{part}"] = torch.full([width], value)

    add("Conv2d_1a_3x3", 3, 3)
    for name, side in {"2a_3x3": 3, "2b_3x3": 1, "3b_1x1": 1, "4a_3x3": 3}.items():
        add(f"Conv2d_{name}", width, side)
    inputs = width
    for blocks, branches in _INCEPTION_BRANCHES.items():
        for block in blocks.split():
            reduces = block.endswith("a")
            for branch, endings in branches.items():
                for place, ending in enumerate(endings):
                    side = 3 if reduces and ending == endings[-1] else 1
                    add(f"Mixed_{block}.branch{branch}{ending and '_'}{ending}", width if place else inputs, side)
            inputs = inputs + 2 * width if reduces else (6 if block[0] == "7" else 4) * width
    tensors["fc.weight"] = torch.randn(classes, inputs, generator=random)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(tensors, folder / INCEPTION)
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
