"""DINOv2 (Oquab et al., 2023), from its authors' files on Hugging Face.

It is written out here so that every installation has it, without a library as large as transformers.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

# This returns the file's tensor of a name.
_Read = Callable[[str], Tensor]


class Dinov2(nn.Module):
    """Maps normalised RGB images of `side` px to their class tokens, after the last layer normalisation."""

    def __init__(self, config_file: Path, file: Path, side: int) -> None:
        super().__init__()
        config = json.loads(config_file.read_bytes())
        patch, heads, epsilon = config["patch_size"], config["num_attention_heads"], config["layer_norm_eps"]
        with safe_open(file, "pt") as tensors:

            def read(name: str) -> Tensor:
                return tensors.get_tensor(name).float()

            patches = nn.Conv2d(1, 1, patch, stride=patch)
            self.patches = _filled(patches, read, "embeddings.patch_embeddings.projection")
            positions = read("embeddings.position_embeddings")
            self.class_token = nn.Parameter(read("embeddings.cls_token") + positions[:, :1])
            self.positions = nn.Parameter(_resampled(positions[:, 1:], side // patch))
            layers = range(config["num_hidden_layers"])
            self.blocks = nn.Sequential(*(_Block(read, f"encoder.layer.{layer}", heads, epsilon) for layer in layers))
            self.norm = _filled(nn.LayerNorm(positions.shape[2], epsilon), read, "layernorm")

    def forward(self, images: Tensor) -> Tensor:
        patches = (self.patches(images) + self.positions).flatten(2).transpose(1, 2)  # [N, patches, D]
        tokens = torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1)
        return self.norm(self.blocks(tokens)[:, 0])


class _Block(nn.Module):
    def __init__(self, read: _Read, name: str, heads: int, epsilon: float) -> None:
        super().__init__()

        def dense(part: str) -> nn.Module:
            return _filled(nn.Linear(1, 1), read, f"{name}.{part}")

        def norm(part: str) -> nn.Module:
            return _filled(nn.LayerNorm(len(self.attention_gain), epsilon), read, f"{name}.{part}")

        self._heads = heads
        self.attention_gain = nn.Parameter(read(f"{name}.layer_scale1.lambda1"))
        self.attention_norm = norm("norm1")
        self.projections = nn.ModuleList(dense(f"attention.attention.{part}") for part in ("query", "key", "value"))
        self.attention_output = dense("attention.output.dense")
        self.mlp_gain = nn.Parameter(read(f"{name}.layer_scale2.lambda1"))
        self.mlp = nn.Sequential(norm("norm2"), dense("mlp.fc1"), nn.GELU(), dense("mlp.fc2"))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.attention_norm(tokens)
        # Each of these is [N, heads, tokens, D / heads].
        query, key, value = (layer(x).unflatten(2, (self._heads, -1)).transpose(1, 2) for layer in self.projections)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.attention_gain * self.attention_output(attended)
        return tokens + self.mlp_gain * self.mlp(tokens)


def _filled(layer: nn.Module, read: _Read, name: str) -> nn.Module:
    """Replaces the layer's weight and bias with the file's, whose shapes then decide its numbers of channels."""
    layer.weight, layer.bias = (nn.Parameter(read(f"{name}.{part}")) for part in ("weight", "bias"))
    return layer


def _resampled(positions: Tensor, side: int) -> Tensor:
    """Resizes the embeddings [1, patches, D] of the square grid that training used, to [1, D, side, side]."""
    grid = positions.transpose(1, 2).unflatten(2, (math.isqrt(positions.shape[1]), -1))
    return F.interpolate(grid, (side, side), mode="bicubic")
