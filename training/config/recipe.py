"""What is learned. A recipe and a dataset determine the result; the cards determine only the speed."""

import dataclasses
import functools
import math
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from dnnlib.errors import InputError
from training.config.augpipe import PIPES, TRANSFORMS
from training.config.extension_file import ExtensionFile
from training.config.sizes import ImageShape, block_widths

_Count = Annotated[int, Meta(ge=1)]
_Whole = Annotated[int, Meta(ge=0)]
_Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_NotNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Probability = Annotated[float, Meta(ge=0, le=1)]

# Checkpoints and manifests have these fields under other names.
_STORED_NAMES = {"g_lr": "g_rate", "d_lr": "d_rate"}


class Stage(NamedTuple):
    """A stretch of a run with one batch, by its first step and the count of images before that."""

    step: int
    images: int
    batch: int


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run, checked when made. A new field's default must be how earlier runs trained.

    Under --batch-start, `batch`, `gamma` and `ema_kimg` are those that the run ends with. See `at_step`.
    """

    cfg: str
    batch: _Count
    group: _Count  # the largest minibatch-stddev group
    channel_base: _Count
    mapping_layers: _Count
    g_lr: _NotNegative
    d_lr: _NotNegative
    gamma: _NotNegative  # the weight of R1
    ema_kimg: _NotNegative  # the half-life of G_ema
    ema_ramp: _Positive | None = None  # The half-life is at most this share of the images seen so far.
    kimg: _Positive = 25000
    channel_max: _Count = 512
    latent_dim: _Whole = 512
    d_architecture: Literal["resnet", "orig", "skip"] = "resnet"
    pl_weight: _NotNegative = 2  # the weight of the path-length penalty
    mixing: _Probability = 0.9  # the probability of style mixing
    conv_clamp: _Positive | None = 256
    num_fp16_res: _Whole = 4
    frozen_layers: _Whole = 0
    transforms: tuple[str, ...] = PIPES["bgc"]
    augment_p: _Probability = 0  # where ADA starts, or the fixed probability
    ada_target: _Probability | None = 0.6  # None keeps p fixed.
    ada_kimg: _Positive = 500  # ADA can move p from 0 to 1 in so many kimg.
    seed: _Whole = 0
    w_dim: _Count | None = None  # None means `latent_dim`.
    mapping_rate: _Positive = 0.01  # the mapping networks' learning-rate multiplier
    d_mapping_layers: _Whole = 8
    image_offset: int = 0  # See `images_at`. --resume-kimg sets it, and a new --batch moves it.
    frozen_mapping: _Whole = 0  # the generator's first mapping layers that are not trained
    frozen_embedding: bool = False  # likewise its labels' embedding
    blur_kimg: _NotNegative = 0  # The blur of the discriminator's input fades until then.
    max_p: _Probability = 1  # ADA moves p no higher.
    extension: ExtensionFile | None = None  # the file of --extend
    batch_start: _Count | None = None
    # The batch doubles from `batch_start` at each of these counts of images, and at the last one it becomes `batch`.
    doublings: tuple[_Count, ...] = ()
    gamma_follows: bool = False  # Until then, gamma is in inverse proportion to the batch.
    ema_follows: bool = False  # Until then, the half-life is in proportion to it.
    # The rest differ from their defaults only after a transfer from an unusual snapshot.
    g_architecture: Literal["skip", "orig", "resnet"] = "skip"
    init_res: tuple[_Count, _Count] | None = None  # the first block's height and width, where the usual would not do
    mapping_width: _Count | None = None  # of the generator's inner mapping layers
    embed_width: _Count | None = None  # of its labels' embedding
    cmap_dim: _Count | None = None  # the width of the discriminator's mapping
    d_mapping_rate: _Positive | None = None  # None means `mapping_rate`.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            try:
                msgspec.convert(getattr(self, field.name), field.type)
            except msgspec.ValidationError as error:
                raise InputError(f"A recipe's {field.name} cannot be {getattr(self, field.name)!r}. {error}.") from None
        if unknown := set(self.transforms) - set(TRANSFORMS):
            raise InputError(f"A recipe's transforms cannot include {min(unknown)!r}.")

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The batches in their order, whether or not --kimg reaches them. Each lasts for whole steps."""
        step, images, batch = 0, self.image_offset, self.batch_start or self.batch
        stages = []
        for doubling in self.doublings:
            if images < doubling:
                stages.append(Stage(step, images, batch))
                steps = -((images - doubling) // batch)
                step, images = step + steps, images + steps * batch
            batch *= 2
        return (*stages, Stage(step, images, self.batch))

    @property
    def steps(self) -> int:
        return max(1, self.step_reaching(whole_images(self.kimg)))

    def step_reaching(self, images: int) -> int:
        """Returns the least number of steps after which the run's count is at least `images`."""
        stage = next((stage for stage in reversed(self.stages) if stage.images <= images), self.stages[0])
        return stage.step - (stage.images - images) // stage.batch

    def stage_at(self, step: int) -> Stage:
        return next((stage for stage in reversed(self.stages) if stage.step <= step), self.stages[0])

    def stages_from(self, step: int) -> list[tuple[int, range]]:
        """Returns the batch of each stage that has steps left from `step` on, with the counts of images it covers."""
        firsts = [max(stage.step, step) for stage in self.stages]
        ends = [min(end, self.steps) for end in (*firsts[1:], self.steps)]
        return [
            (stage.batch, range(self.images_at(first), self.images_at(end)))
            for stage, first, end in zip(self.stages, firsts, ends, strict=True)
            if first < end
        ]

    def at_step(self, step: int) -> "Recipe":
        """Returns the recipe by which that step is made. Its batch is constant, so it holds for that stage only."""
        stage = self.stage_at(step)
        offset = stage.images - stage.step * stage.batch
        return dataclasses.replace(self._following(stage.batch), batch=stage.batch, image_offset=offset, doublings=())

    def grows_after(self, step: int) -> bool:
        return step < self.stages[-1].step

    def describe_batch_at(self, step: int) -> str:
        own = self.at_step(step)
        return f"the batch is {own.batch}, with gamma {own.gamma:g} and an EMA of {own.ema_kimg:g} kimg"

    def _following(self, batch: int) -> "Recipe":
        """Returns the recipe with the gamma and the EMA of that batch, where they follow it."""
        factor = self.batch / batch
        return dataclasses.replace(
            self,
            gamma=self.gamma * factor if self.gamma_follows else self.gamma,
            ema_kimg=self.ema_kimg / factor if self.ema_follows else self.ema_kimg,
        )

    def resolution_for(self, shape: ImageShape) -> int:
        """Returns the nominal side of the networks' last block."""
        return 4 * shape.height // self.init_res[0] if self.init_res else shape.resolution

    def widths_for(self, shape: ImageShape) -> dict[int, int]:
        """Returns each block's number of channels, by its nominal side."""
        return block_widths(self.resolution_for(shape), self.channel_base, self.channel_max)

    def activations_for(self, shape: ImageShape) -> dict[int, tuple[int, int, int]]:
        """Returns the channels, height and width at which each block works, by its nominal side."""
        last = self.resolution_for(shape)
        widths = self.widths_for(shape).items()
        return {side: (width, shape.height * side // last, shape.width * side // last) for side, width in widths}

    def images_at(self, step: int) -> int:
        """Returns the run's count of images before that step, for any step since --batch last changed."""
        stage = self.stage_at(step)
        return stage.images + (step - stage.step) * stage.batch

    def kimg_at(self, step: int) -> float:
        return self.images_at(step) / 1000

    def with_batch(self, batch: int, step: int) -> "Recipe":
        """Returns the recipe with that --batch. A new one holds from `step` on, and so ends any doubling.

        The count of images goes on from where it is. Gamma and the EMA move too, if they were still following.
        """
        if batch == self.batch:
            return self
        followed = self._following(batch) if self.grows_after(step) else self
        offset = self.images_at(step) - step * batch
        return dataclasses.replace(followed, batch=batch, image_offset=offset, doublings=())

    def p_after(self, earlier: "Recipe", present_p: float) -> float:
        """Returns p for going on from an earlier recipe. ADA keeps the present one, unless it is to start elsewhere."""
        if self.ada_target is None:
            return self.augment_p
        return min(present_p if self.augment_p == earlier.augment_p else self.augment_p, self.max_p)

    def to_document(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"extension": self.extension and self.extension.sha256}
        return {_STORED_NAMES.get(name, name): value for name, value in fields.items()}

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Recipe":
        names = {stored: name for name, stored in _STORED_NAMES.items()}
        fields = {names.get(key, key): value for key, value in document.items()}
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        if isinstance(sha256 := fields.get("extension"), str):
            fields["extension"] = ExtensionFile(sha256)
        return cls(**fields)


def whole_images(kimg: float) -> int:
    """Converts kimg to a number of images, rounding up."""
    return math.ceil(round(kimg * 1000, 6))  # 1.001 * 1000 is not quite 1001.


_CIFAR: dict[str, Any] = {"d_architecture": "orig", "pl_weight": 0, "mixing": 0}
# The demo must learn within minutes on a CPU. So it is wide only where the images are small, and its mapping learns ten
# times as fast as usual.
_DEMO: dict[str, Any] = {"channel_max": 64, "latent_dim": 64, "mapping_rate": 0.1, "pl_weight": 0, "mixing": 0}
PRESETS = {
    recipe.cfg: recipe
    for recipe in (
        # name, batch, group, channel base, mapping layers, learning rates, gamma, EMA half-life, EMA ramp, kimg
        Recipe("stylegan2", 32, 4, 32768, 8, 0.002, 0.002, 10, 10),
        Recipe("paper256", 64, 8, 16384, 8, 0.0025, 0.0025, 1, 20),
        Recipe("paper512", 64, 8, 32768, 8, 0.0025, 0.0025, 0.5, 20),
        Recipe("paper1024", 32, 4, 32768, 8, 0.002, 0.002, 2, 10),
        Recipe("cifar", 64, 32, 32768, 2, 0.0025, 0.0025, 0.01, 500, 0.05, 100000, **_CIFAR),
        Recipe("demo", 32, 4, 256, 2, 0.008, 0.008, 0.5, 5, 0.05, 200, **_DEMO),
    )
}
# The recipes of dvschultz/stylegan2-ada-pytorch. Most are `stylegan2` with another batch and group.
_BATCHES = {"11gb-gpu": (4, 4), "24gb-gpu": (8, 8), "48gb-gpu": (16, 16), "48gb-2gpu": (32, 16), "aydao": (16, 8)}
_BATCHES |= {f"{name}-complex": _BATCHES[name] for name in ("11gb-gpu", "24gb-gpu")}
FORKS_PRESETS = {
    name: dataclasses.replace(PRESETS["stylegan2"], cfg=name, batch=batch, group=group)
    for name, (batch, group) in _BATCHES.items()
} | {"cifarbaseline": Recipe("cifarbaseline", 64, 32, 16384, 8, 0.0025, 0.0025, 0.01, 500, 0.05, 100000)}
