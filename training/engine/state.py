"""All that a run has learned. Every rank holds the same."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_utils.collectives import ProcessGroup
from training.augment.pipe import AugmentPipe
from training.config.recipe import Recipe
from training.config.sizes import ImageShape
from training.engine.optimiser import FlatAdam, flatten_parameters
from training.engine.phases import D_REG_INTERVAL, G_REG_INTERVAL
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator


@dataclass(frozen=True)
class Networks:
    G: Generator
    D: Discriminator
    G_ema: Generator


def new_networks(recipe: Recipe, shape: ImageShape, label_dim: int) -> Networks:
    """Returns fresh networks, on the CPU and in float32, so that every card and precision gets the same weights."""
    resolution = recipe.resolution_for(shape)
    shared: dict[str, Any] = {
        "c_dim": label_dim,
        "img_resolution": resolution,
        "img_channels": shape.channels,
        "init_res": (4 * shape.height // resolution, 4 * shape.width // resolution),
        "channel_base": recipe.channel_base,
        "channel_max": recipe.channel_max,
        "num_fp16_res": recipe.num_fp16_res,
        "conv_clamp": recipe.conv_clamp,
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        G = Generator(
            z_dim=recipe.latent_dim,
            w_dim=recipe.w_dim or recipe.latent_dim,
            architecture=recipe.g_architecture,
            mapping_layers=recipe.mapping_layers,
            mapping_rate=recipe.mapping_rate,
            mapping_width=recipe.mapping_width,
            embed_width=recipe.embed_width,
            **shared,
        )
        D = Discriminator(
            architecture=recipe.d_architecture,
            group_size=recipe.group,
            mapping_layers=recipe.d_mapping_layers,
            mapping_rate=recipe.d_mapping_rate or recipe.mapping_rate,
            cmap_dim=recipe.cmap_dim,
            **shared,
        )
    return Networks(G, D, copy.deepcopy(G))


class TrainingState:
    """The networks, optimisers, running means and counters that training changes."""

    def __init__(self, networks: Networks, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        self.G = networks.G.to(device, dtype).requires_grad_()
        self.D = networks.D.to(device, dtype).requires_grad_()
        self.G_ema = networks.G_ema.to(device, dtype).requires_grad_(False)
        self.D.freeze(recipe.frozen_layers)
        self.augment_pipe = AugmentPipe(recipe.transforms, recipe.augment_p) if recipe.transforms else None

        self.g_optimiser = FlatAdam(self.G, recipe.g_lr, G_REG_INTERVAL)
        self.d_optimiser = FlatAdam(self.D, recipe.d_lr, D_REG_INTERVAL)
        self.optimisers = {"G": self.g_optimiser, "D": self.d_optimiser}
        # G's frozen parameters stay in its optimiser, because G_ema follows that optimiser's weights as one vector.
        # They get no gradient, and so they do not move.
        frozen = [f"fc{layer}." for layer in range(recipe.frozen_mapping)]
        if recipe.frozen_embedding:
            frozen.append("embed.")
        self.frozen = {value for name, value in self.G.mapping.named_parameters() if name.startswith(tuple(frozen))}
        self.ema_weights = flatten_parameters(list(self.G_ema.parameters()))
        self.pl_mean = self.ema_weights.new_zeros(())
        # The sum and the count of the real logits' signs, since ADA last moved p.
        self.sign_sum = self.ema_weights.new_zeros(())
        self.sign_count = 0
        self.step = 0

    @property
    def augment_p(self) -> float:
        return float(self.augment_pipe.p) if self.augment_pipe else 0.0

    @property
    def counters(self) -> dict[str, int]:
        updates = {"g_updates": self.g_optimiser.updates, "d_updates": self.d_optimiser.updates}
        return {"step": self.step, "sign_count": self.sign_count, **updates}

    def load(self, arrays: Mapping[str, NDArray[Any]], counters: dict[str, int]) -> None:
        """Restores what `tensors` and `counters` gave for a checkpoint.

        If layers have been thawed since, D's whole optimiser is reset. Those layers have no second moment yet, and
        without Adam's bias correction, which follows the count of updates, their first steps would be far too long.
        """
        tensors = self.tensors()
        if any(name.startswith("adam.D.") for name in tensors.keys() - arrays.keys()):
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("adam.D.")}
            counters = counters | {"d_updates": 0}
        for name, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(arrays[name]))
        self._set_counters(counters)

    def _set_counters(self, values: dict[str, int]) -> None:
        self.step = values["step"]
        self.sign_count = values["sign_count"]
        self.g_optimiser.updates = values["g_updates"]
        self.d_optimiser.updates = values["d_updates"]

    def tensors(self) -> dict[str, Tensor]:
        """Returns the live tensors, which can be copied into. With `counters` they are the whole training state."""
        return {
            **self._weights(),
            **{f"adam.G.{name}": moment for name, moment in self.g_optimiser.moments().items()},
            **{f"adam.D.{name}": moment for name, moment in self.d_optimiser.moments().items()},
            "pl_mean": self.pl_mean,
            "sign_sum": self.sign_sum,
            **({"augment_p": self.augment_pipe.p} if self.augment_pipe else {}),
        }

    def digest(self) -> str:
        """Returns the SHA-256 of the three networks' tensors, in the order of their names."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self._weights().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def copy_from_master(self, process_group: ProcessGroup) -> None:
        """Gives every rank the training state of rank 0. All ranks call this together."""
        trained = set(self.d_optimiser.parameters)
        frozen = [parameter.data for parameter in self.D.parameters() if parameter not in trained]
        for tensor in [*self._changing(), *frozen, *self.G.synthesis.buffers(), *self.G_ema.buffers()]:
            process_group.copy_from_master_(tensor)
        p, counters = process_group.gather((self.augment_p, self.counters))[0]
        self._set_counters(counters)
        if self.augment_pipe:
            self.augment_pipe.p.fill_(p)

    def checksum(self) -> tuple[float, ...]:
        """Returns wrapping sums of the bits, which unlike sums of the values do not depend on the order of adding."""
        sums = [tensor.reshape(-1).view(torch.int32).sum(dtype=torch.int32) for tensor in self._changing()]
        return (*torch.stack(sums).tolist(), self.augment_p)

    def _weights(self) -> dict[str, Tensor]:
        networks = {"G": self.G, "D": self.D, "G_ema": self.G_ema}
        return {key: t for name, net in networks.items() for key, t in net.state_dict(prefix=f"{name}.").items()}

    def _changing(self) -> list[Tensor]:
        adam = [tensor for o in (self.g_optimiser, self.d_optimiser) for tensor in (o.weights, o.second_moment)]
        return [*adam, self.ema_weights, self.G.mapping.w_avg, self.pl_mean, self.sign_sum]
