"""The generator: the modules of `portable_networks.py`, with a forward pass that uses the fused kernels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_utils.ops.conv import conv2d
from torch_utils.snapshots import portable_networks
from torch_utils.snapshots.portable_networks import HALF_POWER, SynthesisBlock, SynthesisLayer, checked
from training.config.sizes import ImageShape
from training.networks.earlier import present_state
from training.networks.hooks import is_hooked, outline
from training.networks.layers import double, modulate, to_rgb
from training.networks.mapping import Mapping
from training.networks.numerics import Numerics
from training.networks.options import flat_options, nested_options
from training.networks.styles import find_styles

# Takes a layer and the index of its w, and returns the layer's noise.
NoiseSource = Callable[[SynthesisLayer, int], Tensor | None]


class Synthesis(portable_networks.SynthesisNetwork):
    b4: SynthesisBlock

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._as_built = outline(self)

    def forward(self, ws: Tensor, noise_mode: str = "random", force_fp32: bool = False, **options: Any) -> Tensor:
        """Uses the fused kernels, unless a hook or an edit requires each layer to be called as a module."""
        if is_hooked(self, self._as_built) or not self._kernels_can_draw(noise_mode, options):
            return super().forward(ws, noise_mode, force_fp32, **options)
        ws = checked("ws", ws, self.num_ws, self.w_dim).to(self.b4.const.dtype)
        sources: dict[str, NoiseSource] = {
            "random": lambda layer, _: ws.new_empty(len(ws), 1, *layer.noise_const.shape).normal_(),
            "const": lambda layer, _: layer.noise_const,
            "none": lambda layer, _: None,
        }
        return self.draw(ws, sources[noise_mode], Numerics.for_inference(ws.device, force_fp32))

    @property
    def blocks(self) -> list[SynthesisBlock]:
        return [getattr(self, f"b{side}") for side in self.block_resolutions]

    @property
    def convs(self) -> list[SynthesisLayer]:
        """The modulated convolutions, in the order of their w."""
        return [layer for block in self.blocks for layer in _convs(block)]

    def draw(self, ws: Tensor, noise: NoiseSource, numerics: Numerics) -> Tensor:
        """Returns the images for `ws` by the kernels, with the given noise, precision and layout."""
        blocks = self.blocks
        formats = numerics.block_formats({block.resolution: block.use_fp16 for block in blocks}, ws.dtype)
        convs = [(layer, format) for block, format in zip(blocks, formats, strict=True) for layer in _convs(block)]
        styles, rgb_styles = find_styles(ws, convs, [block.torgb for block in blocks if block.num_torgb])

        x = self.b4.const.expand(len(ws), -1, -1, -1)
        image = None
        index = 0
        for block, format in zip(blocks, formats, strict=True):
            x = format.convert(x)
            skipped = None
            if block.architecture == "resnet" and block.in_channels:
                skipped = double(conv2d(x, format.convert(block.skip.weight * (block.skip.weight_gain * HALF_POWER))))
            for layer in _convs(block):
                gain = HALF_POWER if skipped is not None and layer is block.conv1 else 1.0
                x = modulate(layer, format.convert(x), styles[index], noise(layer, index), gain)
                index += 1
            x = x if skipped is None else x + skipped
            if block.num_torgb:
                x, image = to_rgb(block.torgb, x, rgb_styles.pop(0), image)
        assert image is not None
        return image

    def _kernels_can_draw(self, noise_mode: str, options: dict[str, Any]) -> bool:
        """The kernels cannot serve a tool that passes options of its own, or has reshaped the constant or the noise."""
        if noise_mode not in ("random", "const", "none") or options.keys() - {"fused_modconv", "update_emas"}:
            return False
        height, width = self.b4.const.shape[-2:]
        return self.b4.const.ndim == 3 and all(
            layer.noise_const.shape == (layer.resolution * height // 4, layer.resolution * width // 4)
            for layer in self.convs
        )


class Generator(portable_networks.Generator):
    """Takes the options of either of NVIDIA's repositories, or the flat ones that `init_kwargs` gives."""

    _parts = (Synthesis, Mapping)
    synthesis: Synthesis
    mapping: Mapping

    def __init__(self, **options: Any) -> None:
        options = flat_options(options)
        super().__init__(**nested_options(options))
        self._init_kwargs = options

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(present_state(type(self), state))

    @property
    def portable_kwargs(self) -> dict[str, Any]:
        return nested_options(self.init_kwargs)

    @property
    def image_shape(self) -> ImageShape:
        return ImageShape.of_network(self.img_channels, self.img_resolution, self.init_res)


def _convs(block: SynthesisBlock) -> list[SynthesisLayer]:
    return [block.conv0, block.conv1] if block.in_channels else [block.conv1]
