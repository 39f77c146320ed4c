"""The phases' losses. Each adds `scale` times its gradient, summed over this rank's samples, to `.grad`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpu_planner.plans.arithmetic import Split
from torch_utils.collectives import ProcessGroup, SideSums
from torch_utils.graphs import Recorder
from torch_utils.ops.conv import input_gradients_only
from torch_utils.statistics import Statistics
from torch_utils.upload import Arrays, StepTable
from training.augment.corruptions import blur, blur_taps
from training.config.recipe import Recipe
from training.data.labels import LabelTable
from training.draws import Array, Draws
from training.engine.cut import CutDiscriminator, Side
from training.engine.optimiser import FlatAdam
from training.engine.phases import Images, Mean, phases_of
from training.engine.schedule import MicroBatchSizes, Samples, Schedule, consecutive, make_schedule
from training.engine.state import TrainingState
from training.networks.numerics import Numerics

# The gradients inside the path-length penalty's second pass grow with the square of the length, which falls a long way
# in a run. For float16 they are scaled as if that square were this. They overflow from about 100 times as much.
_SQUARED_LENGTH = 64.0
_BLUR_SIGMA = 10  # pixels, at the start
_BLUR_REACH = 3 * _BLUR_SIGMA
_PLACES: dict[Mean, slice | int] = {Mean.W_AVG: slice(-2), Mean.PL_MEAN: -2, Mean.REAL_SIGN: -1}  # within `Sums`


@dataclass(frozen=True)
class Reals:
    """The real images of one step."""

    pixels: Tensor  # uint8, on the card: this rank's range of the batch, which may be empty
    indices: Array  # in the dataset, for the whole batch


class Sums:
    """What a phase sums over its samples for the running means, as one vector that travels behind its gradient."""

    def __init__(self, values: Tensor, send_signs: Callable[[Tensor], None] = lambda signs: None) -> None:
        self.values = values
        self._send_signs = send_signs
        self.added_to: set[Mean] = set()

    def __getitem__(self, mean: Mean) -> Tensor:
        return self.values[_PLACES[mean]]

    def add(self, mean: Mean, total: Tensor) -> None:
        self[mean].add_(total.detach())
        self.added_to.add(mean)

    def close_signs(self) -> None:
        """Says that no more signs will be added, so that ADA's sum can set off. Every rank must call it, or none."""
        self._send_signs(self[Mean.REAL_SIGN])

    @staticmethod
    def zeros(state: TrainingState) -> Tensor:
        return state.pl_mean.new_zeros(state.G.w_dim + 2)


Backward = Callable[[Reals, Sums, float], Tensor | None]  # returns a further loss scale, if it has used one
Begin = Callable[[Reals], None]


class Losses:
    """The losses of the phases on one rank.

    `flush` is called with a network's optimiser before that network is used, and as late as can be.
    """

    def __init__(
        self,
        state: TrainingState,
        recipe: Recipe,
        labels: LabelTable,
        split: Split,
        micro_batch_sizes: MicroBatchSizes,
        process_group: ProcessGroup,
        side_sums: SideSums,
        recorder: Recorder,
        numerics: Numerics,
        flush: Callable[[FlatAdam], None],
        statistics: Statistics,
    ) -> None:
        self._state = state
        self._recipe = recipe
        self._labels = labels
        self._numerics = numerics
        self._is_master = process_group.rank == 0
        self._side_sums = side_sums
        self._own_reals = consecutive(split.reals)[process_group.rank]
        self._sides_match = split.fakes["Dmain"] == split.reals  # so each rank has the same samples of both
        self._joint = micro_batch_sizes.joint and self._sides_match
        self._recorder = recorder
        self._flush = lambda optimiser: recorder.between(lambda: flush(optimiser), once=optimiser)
        self.table: StepTable | None = None  # is set while CUDA graphs are being made
        self.statistics = statistics
        self._blurs = False
        # Each pass has its own shares, and so its own micro-batches and its own straddling groups.
        self._schedules: dict[tuple[str, Images], Schedule] = {}
        for phase in phases_of(recipe):
            size = micro_batch_sizes.in_phase(phase)
            for each in phase.passes:
                shares = split.fakes[phase.name] if each.images == "fakes" else split.reals
                self._schedules[phase.name, each.images] = make_schedule(shares, process_group.rank, size, recipe.group)
        self._cuts = {
            name: CutDiscriminator(
                state.D, schedule, process_group, side_sums, recorder, numerics, lambda: self._flush(state.d_optimiser)
            )
            for name, schedule in self._schedules.items()
        }

    def has_samples(self, phase: str) -> bool:
        """Says whether this rank has samples in every pass of the phase."""
        return all(schedule.own for (name, _), schedule in self._schedules.items() if name == phase)

    def g_main(self, reals: Reals, sums: Sums, scale: float) -> None:
        side = Side(self._fakes("Gmain", sums), self._fake_labels("Gmain"), _real_loss)
        (logits,) = self._cuts["Gmain", "fakes"].backward([side], scale)
        self._report_scores("fake", logits)
        self._report("Loss/G/loss", _real_loss(logits))

    def g_reg(self, reals: Reals, sums: Sums, scale: float) -> Tensor | None:
        """Backpropagates the path-length penalty. In float16 it returns a further loss scale, found on the card."""
        loss_scale = None
        for samples in self._schedules["Greg", "fakes"].micro_batches:
            length = self._path_length(self._draws("Greg", samples), sums)
            penalty = (length - self._state.pl_mean).square()
            if loss_scale is None and self._numerics.half == torch.float16:
                longest = torch.maximum(length.detach().max(), self._state.pl_mean)
                loss_scale = _SQUARED_LENGTH / (longest.square() + 1e-12)
            (penalty.sum() * (self._recipe.pl_weight * scale)).backward(loss_scale)
            sums.add(Mean.PL_MEAN, length.detach().sum())
            self._report("Loss/pl_penalty", penalty)
            self._report("Loss/G/reg", penalty.detach() * self._recipe.pl_weight)
        return loss_scale

    def begin_d_main(self, reals: Reals) -> None:
        """Runs the first forward pass over the reals, which does not need the generator. `d_main` goes on from it."""
        self._cuts["Dmain", "reals"].begin([self._real_side(reals)])

    def forget(self) -> None:
        """Drops whatever a pass that failed has left."""
        for cut in self._cuts.values():
            cut.forget()
        for network in (self._state.G, self._state.D):
            network.zero_grad()

    def d_main(self, reals: Reals, sums: Sums, scale: float) -> None:
        # Cached for one bundle, so that running the trunk again does not run the generator again.
        bundles = self._schedules["Dmain", "fakes"].bundles
        remember = functools.lru_cache(max((len(bundle.micro_batches) for bundle in bundles), default=0))
        fakes = remember(torch.no_grad()(self._fakes("Dmain", sums)))
        real_side, fake_side = self._real_side(reals), Side(fakes, self._fake_labels("Dmain"), F.softplus)
        # The reals come first: they do not need the generator, whose gradient may still be on its way.
        sides = [real_side, fake_side] if self._joint else [real_side]
        real_logits, *joint = self._cuts["Dmain", "reals"].backward(sides, scale)
        sums.add(Mean.REAL_SIGN, real_logits.sign().sum())
        sums.close_signs()
        (fake_logits,) = joint or self._cuts["Dmain", "fakes"].backward([fake_side], scale)
        fakes.cache_clear()
        self._report_scores("fake", fake_logits)
        self._report_scores("real", real_logits)
        self._report_d_loss(_real_loss(real_logits), F.softplus(fake_logits))

    def d_reg(self, reals: Reals, sums: Sums, scale: float) -> None:
        weight = self._recipe.gamma / 2
        pixels = functools.partial(self._pixels, reals)
        augment = functools.partial(self._augment, "Dreg")
        cut = self._cuts["Dreg", "reals"]
        logits, penalty = cut.backward_r1(pixels, augment, self._real_labels(reals), weight * scale)
        sums.add(Mean.REAL_SIGN, logits.sign().sum())
        self._report_scores("real", logits)
        self._report("Loss/r1_penalty", penalty)
        self._report("Loss/D/reg", penalty * weight)

    def _path_length(self, draws: Draws, sums: Sums) -> Tensor:
        ws = self._styles(draws, sums)
        if not ws.requires_grad:  # The whole mapping is frozen.
            ws = ws.detach().requires_grad_()
        images = self._synthesise(ws, draws)
        direction = draws.normal("direction", *images.shape[1:])
        with input_gradients_only():
            (grad_ws,) = torch.autograd.grad(images, ws, direction, create_graph=True)
        # The method divides the direction by the side. Doing that last keeps 16-bit gradients from vanishing.
        return grad_ws.square().sum(2).mean(1).sqrt() / math.sqrt(math.prod(images.shape[2:]))

    def _real_side(self, reals: Reals) -> Side:
        def images(samples: Samples) -> Tensor:
            return self._augment("Dmain/real", self._pixels(reals, samples), samples)

        return Side(images, self._real_labels(reals), _real_loss)

    def _fakes(self, phase: str, sums: Sums) -> Callable[[Samples], Tensor]:
        counted: set[Samples] = set()  # already in `sums`; a micro-batch may be computed twice

        def images(samples: Samples) -> Tensor:
            draws = self._draws(phase, samples)
            ws = self._styles(draws, None if samples in counted else sums)
            counted.add(samples)
            return self._augment(f"{phase}/fake", self._synthesise(ws, draws), samples)

        return images

    def _styles(self, draws: Draws, sums: Sums | None) -> Tensor:
        """Returns ws with style mixing, and adds the first latents' w to `sums`."""
        G = self._state.G
        mixing = self._recipe.mixing
        self._flush(self._state.g_optimiser)
        latents = 2 if mixing else 1
        labels = self._fake_labels(draws.phase)(draws.samples)
        z = draws.normal("z", latents * G.z_dim).view(-1, G.z_dim)
        w = G.mapping.to_w(z, None if labels is None else labels.repeat_interleave(latents, 0))
        first, *second = w.view(-1, latents, G.w_dim).split(1, dim=1)
        if sums is not None:
            sums.add(Mean.W_AVG, first.detach().sum((0, 1)))
        if not second:
            return first.expand(-1, G.num_ws, -1)

        def mask(drawn: Draws) -> Arrays:
            gate, place = drawn.host_uniform("mixing", 2).T
            cut = np.where(gate < mixing, 1 + np.floor(place * (G.num_ws - 1)), G.num_ws)
            return {"mask": np.arange(G.num_ws) >= cut[:, None]}

        takes_second = draws.upload(mask)["mask"]  # [N, num_ws]
        return torch.where(takes_second[:, :, None], second[0], first)

    def _synthesise(self, ws: Tensor, draws: Draws) -> Tensor:
        synthesis = self._state.G.synthesis
        sizes = [layer.noise_const.numel() for layer in synthesis.convs]
        planes = draws.normal("noise", sum(sizes)).split(sizes, dim=1)
        return synthesis.draw(
            ws, lambda layer, place: planes[place].view(-1, 1, *layer.noise_const.shape), self._numerics
        )

    def _augment(self, phase: str, images: Tensor, samples: Samples) -> Tensor:
        if self._blurs:
            planes = images.shape[0] * images.shape[1]

            def taps(drawn: Draws) -> Arrays:
                return {"taps": blur_taps(self._blur_sigma(drawn.step), _BLUR_REACH, planes)}

            images = blur(images, self._draws(phase, samples).upload(taps)["taps"])
        pipe = self._state.augment_pipe
        return pipe(images, self._draws(phase, samples)) if pipe else images

    def begin_step(self) -> None:
        """Decides once for all of a step's passes, and for any graphs. Those keep a filter that comes to do nothing."""
        self._blurs = 3 * self._blur_sigma(self._state.step) >= 1

    def _blur_sigma(self, step: int) -> float:
        recipe = self._recipe
        return _BLUR_SIGMA * max(1 - recipe.kimg_at(step) / recipe.blur_kimg, 0) if recipe.blur_kimg else 0

    def _pixels(self, reals: Reals, samples: Samples) -> Tensor:
        rows = self._draws("", samples).indices(self._own_reals.start)
        return reals.pixels.index_select(0, rows).to(self._state.pl_mean.dtype).div_(127.5).sub_(1)

    def _fake_labels(self, phase: str) -> Callable[[Samples], Tensor | None]:
        return self._labels_at(phase, lambda drawn: drawn.host_integers("label", len(self._labels)))

    def _real_labels(self, reals: Reals) -> Callable[[Samples], Tensor | None]:
        return self._labels_at("", lambda drawn: reals.indices[list(drawn.samples)])

    def _labels_at(self, phase: str, indices: Callable[[Draws], Array]) -> Callable[[Samples], Tensor | None]:
        def rows(drawn: Draws) -> Arrays:
            return {"labels": self._labels.rows(indices(drawn))}

        return lambda samples: self._draws(phase, samples).upload(rows)["labels"] if self._labels.width else None

    def _draws(self, phase: str, samples: Samples) -> Draws:
        like = self._state.pl_mean
        return Draws(self._recipe.seed, self._state.step, phase, samples, like.device, like.dtype, self.table)

    def _report(self, name: str, values: Tensor) -> None:
        if not len(values):
            return
        values = values.detach()
        in_a_graph = self._recorder.recording  # whose next replay overwrites the values
        self._recorder.afterwards(lambda: self.statistics.add(name, values.clone() if in_a_graph else values))

    def _report_d_loss(self, of_reals: Tensor, of_fakes: Tensor) -> None:
        """Reports each sample's loss: that of its real and of its fake together, which different ranks may have."""
        if self._sides_match:
            self._report("Loss/D/loss", of_fakes + of_reals)
            return
        own_fakes = self._schedules["Dmain", "fakes"].own
        losses = of_reals.new_zeros(self._recipe.batch)
        losses[self._own_reals.start : self._own_reals.stop].add_(of_reals)
        losses[own_fakes.start : own_fakes.stop].add_(of_fakes)

        def report(totals: Tensor) -> None:
            if self._is_master:
                self.statistics.add("Loss/D/loss", totals)

        self._recorder.afterwards(lambda: self._side_sums.start(losses.clone(), report))

    def _report_scores(self, kind: str, logits: Tensor) -> None:
        self._report(f"Loss/scores/{kind}", logits)
        self._report(f"Loss/signs/{kind}", logits.sign())


def _real_loss(logits: Tensor) -> Tensor:
    """Returns the loss of images that should pass for real."""
    return F.softplus(-logits)
