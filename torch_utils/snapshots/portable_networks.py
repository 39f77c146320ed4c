"""StyleGAN2's networks in plain torch, by stylegan2-hetero (MIT licence).

Every snapshot carries this text, for readers that execute it. Those run on anything from Python 3.7 and torch 1.7.1,
so it must too. Names and arguments are those that programs written for NVIDIA's snapshots use.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TEXT = ""  # of this file: `stored_form` appends the assignment


def stored_form(module: nn.Module, text: str) -> dict[str, Any]:
    """What a snapshot holds for one module."""
    record = {"type": "class", "version": 6, "module_src": sys.intern(f"{text}\nTEXT = {text!r}\n")}
    return {**record, "class_name": type(module).__name__, "state": vars(module)}


class _Module(nn.Module):
    _init_args: tuple[Any, ...]
    _init_kwargs: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        vars(module).update(_init_args=args, _init_kwargs=kwargs)
        return module

    @property
    def init_kwargs(self) -> dict[str, Any]:
        return dict(self._init_kwargs)

    def __reduce__(self) -> Any:
        """A reader's subclasses pickle themselves, but the layers that a constructor makes here are not of those."""
        rebuild = getattr(sys.modules.get("torch_utils.persistence"), "_reconstruct_persistent_obj", None)
        if TEXT and rebuild and globals().get(type(self).__name__) is type(self):
            return rebuild, (stored_form(self, TEXT),)
        return super().__reduce__()


class _Resampling(_Module):
    resample_filter: Tensor

    def __init__(self) -> None:
        super().__init__()
        taps = torch.tensor([1, 3, 3, 1]) / 8.0
        self.register_buffer("resample_filter", taps[:, None] * taps)

    def _filters(self, x: Tensor) -> Tensor:
        return self.resample_filter.to(x.dtype).repeat(x.shape[1], 1, 1, 1)

    def _blur(self, x: Tensor, padding: int, stride: int = 1) -> Tensor:
        return functional.conv2d(x, self._filters(x), stride=stride, padding=padding, groups=x.shape[1])

    def _doubled(self, x: Tensor) -> Tensor:
        return functional.conv_transpose2d(x, 4 * self._filters(x), stride=2, padding=1, groups=x.shape[1])


def _finish(x: Tensor, bias: Tensor, activation: str, clamp: float | None = None, gain: float = 1.0) -> Tensor:
    x = x + bias.to(x.dtype).reshape([-1] + [1] * (x.ndim - 2))
    if activation == "lrelu":
        x = functional.leaky_relu(x, 0.2) * (2**0.5 * gain)
    return x if clamp is None else x.clamp(-clamp * gain, clamp * gain)


def _per_channel(x: Tensor, factors: Tensor) -> Tensor:
    return x * factors.to(x.dtype)[:, :, None, None]


def _working_type(weight: Tensor, use_fp16: bool) -> torch.dtype:
    return torch.float16 if use_fp16 and weight.is_cuda else weight.dtype


def _widths(resolution: int, channel_base: int, channel_max: int) -> dict[int, int]:
    return {1 << power: min(channel_base >> power, channel_max) for power in range(2, resolution.bit_length())}


class FullyConnectedLayer(_Module):
    def __init__(self, inputs: int, outputs: int, activation: str = "linear", rate: float = 1, bias: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], float(bias)))
        self.in_features, self.out_features, self.activation = inputs, outputs, activation
        self.weight_gain, self.bias_gain = rate / inputs**0.5, rate

    def forward(self, x: Tensor) -> Tensor:
        product = functional.linear(x.to(self.weight.dtype), self.weight) * self.weight_gain
        return _finish(product, self.bias * self.bias_gain, self.activation)


class MappingNetwork(_Module):
    w_avg: Tensor

    def __init__(
        self, z_dim: int, c_dim: int, w_dim: int, num_ws: int | None, num_layers: int = 8, lr_multiplier: float = 0.01
    ) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim, self.num_ws, self.num_layers = z_dim, c_dim, w_dim, num_ws, num_layers
        if c_dim:
            self.embed = FullyConnectedLayer(c_dim, w_dim)
        for depth in range(num_layers):
            inputs = w_dim if depth else z_dim + (w_dim if c_dim else 0)
            self.add_module(f"fc{depth}", FullyConnectedLayer(inputs, w_dim, "lrelu", lr_multiplier))
        if num_ws:
            self.register_buffer("w_avg", torch.zeros(w_dim))

    def forward(
        self,
        z: Any,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        skip_w_avg_update: bool = False,
        update_emas: bool = False,
    ) -> Tensor:
        parts = ([z.to(next(self.parameters()).dtype)] if self.z_dim else []) + ([self.embed(c)] if self.c_dim else [])
        w = torch.cat([part / (part.pow(2).mean(1, keepdim=True) + 1e-8).sqrt() for part in parts], 1)
        for depth in range(self.num_layers):
            w = getattr(self, f"fc{depth}")(w)
        if not self.num_ws:
            return w
        if update_emas and not skip_w_avg_update:
            self.w_avg.add_(0.005 * (w.detach().mean(0) - self.w_avg))
        near = w if truncation_psi == 1 else self.w_avg + truncation_psi * (w - self.w_avg)
        count = len(range(self.num_ws)[:truncation_cutoff])
        return torch.stack([near] * count + [w] * (self.num_ws - count), 1)


class SynthesisLayer(_Resampling):
    noise_const: Tensor

    def __init__(self, inputs: int, outputs: int, w_dim: int, side: int, up: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = FullyConnectedLayer(w_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("noise_const", torch.randn(side, side))
        self.in_channels, self.out_channels, self.resolution, self.up = inputs, outputs, side, up
        self.activation, self.conv_clamp = "lrelu", clamp

    def forward(self, x: Tensor, w: Tensor, noise_mode: str = "random", fused_modconv: Any = None) -> Tensor:
        if noise_mode not in ("random", "const", "none"):
            raise ValueError(f"noise_mode must be 'random', 'const' or 'none', not {noise_mode!r}.")
        style = self.affine(w)
        weight: Tensor = self.weight
        scale = (style.pow(2) @ weight.pow(2).sum((2, 3)).t() + 1e-8).rsqrt()
        if x.dtype == torch.float16:  # shrink both so that no sum overflows; the scale undoes it
            of_style = style.detach().abs().amax(1, keepdim=True).clamp(min=1e-8)
            of_filter = weight.detach().abs().amax((1, 2, 3)).clamp(min=1e-8) * weight[0].numel() ** 0.5
            style, weight = style / of_style, weight / of_filter[:, None, None, None]
            scale = scale * of_style * of_filter
        x, weight = _per_channel(x, style), weight.to(x.dtype)
        if self.up == 2:
            x = 4 * self._blur(functional.conv_transpose2d(x, weight.transpose(0, 1), stride=2), 1)
        else:
            x = functional.conv2d(x, weight, padding=1)
        x = _per_channel(x, scale)
        if noise_mode != "none":
            noise = self.noise_const if noise_mode == "const" else torch.randn_like(x[:, :1])
            x = x + (noise * self.noise_strength).to(x.dtype)
        return _finish(x, self.bias, self.activation, self.conv_clamp)


class ToRGBLayer(_Module):
    def __init__(self, inputs: int, outputs: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.affine = FullyConnectedLayer(w_dim, inputs, bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.weight_gain, self.conv_clamp = inputs**-0.5, clamp

    def forward(self, x: Tensor, w: Tensor, fused_modconv: Any = None) -> Tensor:
        colours = functional.conv2d(_per_channel(x, self.affine(w) * self.weight_gain), self.weight.to(x.dtype))
        return _finish(colours, self.bias, "linear", self.conv_clamp)


class SynthesisBlock(_Resampling):
    def __init__(
        self, side: int, widths: dict[int, int], w_dim: int, channels: int, clamp: float | None, use_fp16: bool
    ) -> None:
        super().__init__()
        self.resolution, self.use_fp16, self.is_last = side, use_fp16, side == max(widths)
        self.in_channels, self.num_conv, self.num_torgb = widths.get(side // 2, 0), 1 if side == 4 else 2, 1
        if side == 4:
            self.const = nn.Parameter(torch.randn(widths[4], 4, 4))
        else:
            self.conv0 = SynthesisLayer(self.in_channels, widths[side], w_dim, side, 2, clamp)
        self.conv1 = SynthesisLayer(widths[side], widths[side], w_dim, side, 1, clamp)
        self.torgb = ToRGBLayer(widths[side], channels, w_dim, clamp)

    def forward(
        self, x: Any, img: Tensor | None, ws: Tensor, force_fp32: bool = False, update_emas: Any = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """`ws` has an entry for each convolution, and then one for `torgb`."""
        if self.resolution == 4:
            x = self.const.expand(len(ws), -1, -1, -1)
        else:
            x = x.to(_working_type(self.conv0.weight, self.use_fp16 and not force_fp32))
            x = self.conv0(x, ws[:, 0], **options)
        x = self.conv1(x, ws[:, -2], **options)
        colours = self.torgb(x, ws[:, -1]).to(self.torgb.weight.dtype)
        return x, colours if img is None else self._doubled(img) + colours


class SynthesisNetwork(_Module):
    def __init__(
        self,
        w_dim: int,
        img_resolution: int,
        img_channels: int,
        *,
        channel_base: int,
        channel_max: int,
        num_fp16_res: int,
        conv_clamp: float | None,
    ) -> None:
        super().__init__()
        widths = _widths(img_resolution, channel_base, channel_max)
        self.w_dim, self.img_resolution, self.img_channels = w_dim, img_resolution, img_channels
        self.block_resolutions, self.num_ws = list(widths), 2 * len(widths)
        for side in widths:
            use_fp16 = side > max(4, img_resolution >> num_fp16_res)
            self.add_module(f"b{side}", SynthesisBlock(side, widths, w_dim, img_channels, conv_clamp, use_fp16))

    def forward(self, ws: Tensor, **options: Any) -> Any:
        if ws.shape[1:] != (self.num_ws, self.w_dim):
            raise ValueError(f"ws must have the shape [N, {self.num_ws}, {self.w_dim}], not {list(ws.shape)}.")
        x = img = None
        for level, side in enumerate(self.block_resolutions):
            x, img = getattr(self, f"b{side}")(x, img, ws[:, max(2 * level - 1, 0) : 2 * level + 2], **options)
        return img


class Generator(_Module):
    def __init__(self, z_dim: int, c_dim: int, w_dim: int, img_resolution: int, img_channels: int, **options: Any):
        """NVIDIA's first repository gathers the synthesis options in `synthesis_kwargs`, and its second does not."""
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim = z_dim, c_dim, w_dim
        self.img_resolution, self.img_channels = img_resolution, img_channels
        for_mapping, gathered = options.pop("mapping_kwargs", {}), options.pop("synthesis_kwargs", {})
        self.synthesis = SynthesisNetwork(w_dim, img_resolution, img_channels, **{**gathered, **options})
        self.num_ws = self.synthesis.num_ws
        self.mapping = MappingNetwork(z_dim, c_dim, w_dim, self.num_ws, **for_mapping)

    def forward(
        self,
        z: Tensor,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        update_emas: bool = False,
        **options: Any,
    ) -> Tensor:
        return self.synthesis(self.mapping(z, c, truncation_psi, truncation_cutoff, update_emas=update_emas), **options)


class Conv2dLayer(_Resampling):
    """With the activation 'linear' it is a residual block's skip, which has no bias."""

    def __init__(
        self, inputs: int, outputs: int, size: int, clamp: float | None, down: int = 1, activation: str = "lrelu"
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs)) if activation == "lrelu" else None
        self.weight_gain, self.down, self.activation, self.conv_clamp = inputs**-0.5 / size, down, activation, clamp

    def forward(self, x: Tensor, gain: float = 1.0) -> Tensor:
        weight = (self.weight * self.weight_gain).to(x.dtype)
        if self.bias is None:
            return gain * functional.conv2d(self._blur(x, 1, stride=2), weight)
        if self.down == 2:
            x = functional.conv2d(self._blur(x, 2), weight, stride=2)
        else:
            x = functional.conv2d(x, weight, padding=weight.shape[-1] // 2)
        return _finish(x, self.bias, self.activation, self.conv_clamp, gain)


class DiscriminatorBlock(_Resampling):
    def __init__(
        self, side: int, widths: dict[int, int], channels: int, architecture: str, clamp: float | None, use_fp16: bool
    ) -> None:
        super().__init__()
        self.resolution, self.architecture, self.use_fp16 = side, architecture, use_fp16
        if side == max(widths):
            self.fromrgb = Conv2dLayer(channels, widths[side], 1, clamp)
        self.conv0 = Conv2dLayer(widths[side], widths[side], 3, clamp)
        self.conv1 = Conv2dLayer(widths[side], widths[side // 2], 3, clamp, 2)
        if architecture == "resnet":
            self.skip = Conv2dLayer(widths[side], widths[side // 2], 1, None, 2, "linear")

    def forward(self, x: Any, img: Any, force_fp32: bool = False) -> tuple[Tensor, None]:
        """The first block takes `img`, and the others take `x`."""
        dtype = _working_type(self.conv0.weight, self.use_fp16 and not force_fp32)
        x = self.fromrgb(img.to(dtype)) if hasattr(self, "fromrgb") else x.to(dtype)
        if self.architecture != "resnet":
            return self.conv1(self.conv0(x)), None
        return self.conv1(self.conv0(x), 0.5**0.5) + self.skip(x, 0.5**0.5), None


class MinibatchStdLayer(_Module):
    def __init__(self, group_size: int | None) -> None:
        super().__init__()
        self.group_size = group_size

    def forward(self, x: Tensor) -> Tensor:
        """The groups are consecutive samples, and differ in size by at most one."""
        count = -(-len(x) // (self.group_size or len(x)))
        groups = x.split([len(x) // count + (place < len(x) % count) for place in range(count)])
        spreads = [((group - group.mean(0)).pow(2).mean(0) + 1e-8).sqrt().mean().repeat(len(group)) for group in groups]
        return torch.cat([x, torch.cat(spreads)[:, None, None, None].expand(-1, 1, 4, 4)], 1)


class DiscriminatorEpilogue(_Module):
    def __init__(self, width: int, conditional: bool, clamp: float | None, mbstd_group_size: int | None) -> None:
        super().__init__()
        self.mbstd = MinibatchStdLayer(mbstd_group_size)
        self.conv = Conv2dLayer(width + 1, width, 3, clamp)
        self.fc = FullyConnectedLayer(16 * width, width, "lrelu")
        self.out = FullyConnectedLayer(width, width if conditional else 1)

    def forward(self, x: Tensor, img: None, cmap: Tensor | None) -> Tensor:
        out = self.out(self.fc(self.conv(self.mbstd(x.to(self.out.weight.dtype))).flatten(1)))
        return out if cmap is None else (out * cmap).sum(1, keepdim=True) / out.shape[1] ** 0.5


class Discriminator(_Module):
    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        *,
        architecture: str,
        channel_base: int,
        channel_max: int,
        num_fp16_res: int,
        conv_clamp: float | None,
        mapping_kwargs: dict[str, Any],
        epilogue_kwargs: dict[str, Any],
    ) -> None:
        super().__init__()
        widths = _widths(img_resolution, channel_base, channel_max)
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.block_resolutions = list(widths)[:0:-1]
        for side in self.block_resolutions:
            use_fp16 = side > img_resolution >> num_fp16_res
            block = DiscriminatorBlock(side, widths, img_channels, architecture, conv_clamp, use_fp16)
            self.add_module(f"b{side}", block)
        if c_dim:
            self.mapping = MappingNetwork(0, c_dim, widths[4], None, **mapping_kwargs)
        self.b4 = DiscriminatorEpilogue(widths[4], c_dim > 0, conv_clamp, **epilogue_kwargs)

    def forward(
        self, img: Tensor, c: Tensor | None = None, force_fp32: bool = False, update_emas: Any = None
    ) -> Tensor:
        x = None
        for side in self.block_resolutions:
            x, img = getattr(self, f"b{side}")(x, img, force_fp32)
        return self.b4(x, None, self.mapping(None, c) if self.c_dim else None)


class AugmentPipe(_Module):
    """Records `p`, and which transforms the run used. It does not apply them."""

    def __init__(self, **transforms: float) -> None:
        super().__init__()
        vars(self).update(transforms)
        self.register_buffer("p", torch.zeros(()))
