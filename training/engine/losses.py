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
from torch_utils.ops.function import input_gradients_only
from torch_utils.statistics import Statistics
from torch_utils.upload import Arrays, StepTable
from training.augment.corruptions import blur, blur_taps
from training.config.recipe import Recipe
from training.data.labels import LabelTable
from training.draws import Array, Draws
from training.engine.cut import CutDiscriminator, Labels, Side
from training.engine.optimiser import FlatAdam
from training.engine.phases import D_MAIN, D_REG, G_MAIN, G_REG, Images, Mean, Phase, phases_of, unit_sizes
from training.engine.running_means import Sums
from training.engine.schedule import MicroBatchSizes, Samples, Schedule, consecutive, make_schedule, make_unit_schedule
from training.engine.state import TrainingState
from training.extension.functions import Context, UserFunctions
from training.networks.numerics import Numerics

# The gradients inside the path-length penalty's second pass grow with the square of the path length, which falls a long
# way during a run. To keep them in float16's range, the loss is scaled as if that square were always this value. They
# would overflow at about 100 times as much.
_TARGET_SQUARED_LENGTH = 64.0
# The blur of --blur-percent starts at this sigma, in pixels, and its filter reaches three times as far.
_FIRST_BLUR_SIGMA = 10
_BLUR_REACH = 3 * _FIRST_BLUR_SIGMA


@dataclass(frozen=True)
class Reals:
    """The real images of one step."""

    pixels: Tensor  # uint8, on the card: this rank's range of the batch, which may be empty
    indices: Array  # in the dataset, for the whole batch


# A phase's loss takes the reals, the sums and the scale. If it has scaled the loss further, it returns that factor.
Backward = Callable[[Reals, Sums, float], Tensor | None]
Begin = Callable[[Reals], None]


class Losses:
    """The losses of the phases on one rank.

    A network's last update may still be waiting for its all-reduce. So `flush` is called with the network's optimiser
    just before the network is used: the later that is, the more of the all-reduce is hidden behind other work.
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
        extension: UserFunctions,
    ) -> None:
        self._state = state
        self._recipe = recipe
        self._labels = labels
        self._numerics = numerics
        self._is_master = process_group.rank == 0
        self._side_sums = side_sums
        self._own_reals = consecutive(split.reals)[process_group.rank]
        # If the shares of Dmain's two passes are equal, each rank has the same places of the batch in both.
        self._sides_match = split.fakes[D_MAIN.name] == split.reals
        self._joint = micro_batch_sizes.joint and self._sides_match
        self._in_units = micro_batch_sizes.in_units
        self._recorder = recorder
        self._flush = lambda optimiser: recorder.between(lambda: flush(optimiser), once=optimiser)
        # The trainer sets this while it captures CUDA graphs, which then read the host's values from it.
        self.table: StepTable | None = None
        self.statistics = statistics
        self._blurs = False
        self._extension = extension
        self._generator_loss = self._users_or("generator_loss", _loss_for_passing_as_real)
        self._real_loss = self._users_or("real_loss", _loss_for_passing_as_real)
        self._fake_loss = self._users_or("fake_loss", F.softplus)
        # Each pass has its own shares, and so its own micro-batches and its own straddling groups.
        self._schedules: dict[tuple[Phase, Images], Schedule] = {}
        for phase in phases_of(recipe):
            size = micro_batch_sizes.in_phase(phase)
            for each in phase.passes:
                shares = split.fakes[phase.name] if each.images == "fakes" else split.reals
                self._schedules[phase, each.images] = (
                    make_unit_schedule(shares, process_group.rank, unit_sizes(recipe, phase))
                    if self._in_units
                    else make_schedule(shares, process_group.rank, size, recipe.group)
                )
        self._cuts = {
            key: CutDiscriminator(
                state.D, schedule, process_group, side_sums, recorder, numerics, lambda: self._flush(state.d_optimiser)
            )
            for key, schedule in self._schedules.items()
        }

    def has_samples(self, phase: Phase) -> bool:
        """Says whether this rank has samples in every pass of the phase."""
        return all(schedule.own for (owner, _), schedule in self._schedules.items() if owner is phase)

    def g_main(self, reals: Reals, sums: Sums, scale: float) -> None:
        """Backpropagates the generator's loss, through the discriminator and the augmentation."""
        image_losses = None
        on_generated = None
        if "image_loss" in self._extension:
            image_losses = self._state.pl_mean.new_zeros(len(self._schedules[G_MAIN, "fakes"].own))
            on_generated = functools.partial(self._add_image_loss, scale=scale, losses=image_losses)
        side = Side(self._fakes(G_MAIN, sums, on_generated), self._fake_labels(G_MAIN.name), self._generator_loss)
        (logits,) = self._cuts[G_MAIN, "fakes"].backward([side], scale, sums.unit_complete)
        self._report_scores("fake", logits)
        losses = self._to_report(self._generator_loss, logits, G_MAIN, "fakes")
        if image_losses is not None:
            self._report("Loss/G/image_loss", image_losses)
            losses = losses + image_losses
        self._report("Loss/G/loss", losses)

    def g_reg(self, reals: Reals, sums: Sums, scale: float) -> Tensor | None:
        """Backpropagates the path-length penalty. In float16 it returns a further loss scale, found on the card."""
        loss_scale = None
        for samples in self._schedules[G_REG, "fakes"].micro_batches:
            length = self._path_length(self._draws(G_REG.name, samples), sums)
            penalty = (length - self._state.pl_mean).square()
            # Gradients that autograd adds up must have one scale. A unit's must not depend on the unit before it.
            if self._numerics.half == torch.float16 and (loss_scale is None or self._in_units):
                longest = torch.maximum(length.detach().max(), self._state.pl_mean)
                loss_scale = _TARGET_SQUARED_LENGTH / (longest.square() + 1e-12)
            (penalty.sum() * (self._recipe.pl_weight * scale)).backward(loss_scale)
            sums.add(Mean.PL_MEAN, length.detach().sum())
            sums.unit_complete(loss_scale)
            self._report("Loss/pl_penalty", penalty)
            self._report("Loss/G/reg", penalty.detach() * self._recipe.pl_weight)
        return loss_scale

    def begin_d_main(self, reals: Reals) -> None:
        """Runs the first forward pass over the reals, which does not need the generator. `d_main` goes on from it."""
        self._cuts[D_MAIN, "reals"].begin([self._real_side(reals)])

    def forget(self) -> None:
        """Drops whatever a pass that failed has left."""
        for cut in self._cuts.values():
            cut.forget()
        for network in (self._state.G, self._state.D):
            network.zero_grad()

    def d_main(self, reals: Reals, sums: Sums, scale: float) -> None:
        """Backpropagates the discriminator's loss on the reals, and then on the fakes."""
        # The cut may run D's trunk over a micro-batch twice. Caching one bundle's fakes spares G the second run.
        bundles = self._schedules[D_MAIN, "fakes"].bundles
        remember = functools.lru_cache(max((len(bundle.micro_batches) for bundle in bundles), default=0))
        fakes = remember(torch.no_grad()(self._fakes(D_MAIN, sums)))
        real_side, fake_side = self._real_side(reals), Side(fakes, self._fake_labels(D_MAIN.name), self._fake_loss)
        # The reals come first: they do not need the generator, whose gradient may still be on its way.
        sides = [real_side, fake_side] if self._joint else [real_side]
        # A lone rank has no all-reduce to hide, and may put both sides through D at once, which saves launches.
        real_logits, *joint = self._cuts[D_MAIN, "reals"].backward(sides, scale, sums.unit_complete)
        sums.add(Mean.REAL_SIGN, real_logits.sign().sum())
        sums.signs_complete()
        (fake_logits,) = joint or self._cuts[D_MAIN, "fakes"].backward([fake_side], scale, sums.unit_complete)
        fakes.cache_clear()
        self._report_scores("fake", fake_logits)
        self._report_scores("real", real_logits)
        self._report_d_loss(
            self._to_report(self._real_loss, real_logits, D_MAIN, "reals"),
            self._to_report(self._fake_loss, fake_logits, D_MAIN, "fakes"),
        )

    def d_reg(self, reals: Reals, sums: Sums, scale: float) -> None:
        """Backpropagates the R1 penalty. Its gradient is taken by the pixels before they are augmented."""
        weight = self._recipe.gamma / 2
        pixels = functools.partial(self._pixels, reals)
        labels = self._real_labels(reals)
        augment = functools.partial(self._augment, D_REG.name, labels)
        cut = self._cuts[D_REG, "reals"]
        logits, penalty = cut.backward_r1(pixels, augment, labels, weight * scale, sums.unit_complete)
        sums.add(Mean.REAL_SIGN, logits.sign().sum())
        self._report_scores("real", logits)
        self._report("Loss/r1_penalty", penalty)
        self._report("Loss/D/reg", penalty * weight)

    def _path_length(self, draws: Draws, sums: Sums) -> Tensor:
        """Returns, for each sample, how far its image moves along a random direction as its w changes."""
        ws = self._styles(draws, sums)
        # If the whole mapping is frozen, nothing has asked for a gradient by ws yet.
        if not ws.requires_grad:
            ws = ws.detach().requires_grad_()
        images = self._synthesise(ws, draws)
        direction = draws.normal("direction", *images.shape[1:])
        with input_gradients_only():
            (grad_ws,) = torch.autograd.grad(images, ws, direction, create_graph=True)
        # The method divides the direction by the side. Doing that last keeps 16-bit gradients from vanishing.
        return grad_ws.square().sum(2).mean(1).sqrt() / math.sqrt(math.prod(images.shape[2:]))

    def _real_side(self, reals: Reals) -> Side:
        labels = self._real_labels(reals)

        def images(samples: Samples) -> Tensor:
            return self._augment(f"{D_MAIN.name}/real", labels, self._pixels(reals, samples), samples)

        return Side(images, labels, self._real_loss)

    def _fakes(
        self, phase: Phase, sums: Sums, on_generated: Callable[[Tensor, Samples], None] | None = None
    ) -> Callable[[Samples], Tensor]:
        """Returns a function that generates and augments the fakes at some places of the batch."""
        # The cut may ask for a micro-batch twice, and its w must count towards w_avg only once.
        counted: set[Samples] = set()

        def generate(samples: Samples) -> Tensor:
            draws = self._draws(phase.name, samples)
            ws = self._styles(draws, None if samples in counted else sums)
            counted.add(samples)
            images = self._synthesise(ws, draws)
            if on_generated:
                on_generated(images, samples)
            return images

        labels = self._fake_labels(phase.name)
        return lambda samples: self._augment(f"{phase.name}/fake", labels, generate(samples), samples)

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

    def _augment(self, phase: str, labels: Labels, images: Tensor, samples: Samples) -> Tensor:
        """Returns the images as D sees them: after any blur, ADA's transforms, and the extension's own."""
        if self._blurs:
            planes = images.shape[0] * images.shape[1]

            def taps(drawn: Draws) -> Arrays:
                return {"taps": blur_taps(self._blur_sigma(drawn.step), _BLUR_REACH, planes)}

            images = blur(images, self._draws(phase, samples).upload(taps)["taps"])
        if pipe := self._state.augment_pipe:
            images = pipe(images, self._draws(phase, samples))
        if "augment" in self._extension:
            images = self._extension("augment", images, self._context("augment", phase, labels, samples))
        return images

    def _users_or(self, name: str, usual: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Returns the extension's loss of that name if it has one. That is never called without samples."""
        if name not in self._extension:
            return usual
        return lambda logits: self._extension(name, logits) if len(logits) else logits

    def _add_image_loss(self, images: Tensor, samples: Samples, scale: float, losses: Tensor) -> None:
        """Makes the extension's `image_loss` count in the backward pass that will come through these fakes.

        Its gradient by the images is computed at once, which frees its activations before D makes its own. A hook adds
        that to D's gradient, so G needs no second backward pass. The values go into `losses`, for the log.
        """
        # The cut may first compute a micro-batch without a graph. It computes each one with a graph exactly once.
        if not images.requires_grad:
            return
        leaf = images.detach().requires_grad_()
        context = self._context("image_loss", G_MAIN.name, self._fake_labels(G_MAIN.name), samples)
        values = self._extension("image_loss", leaf, context)
        if values.requires_grad:
            (gradient,) = torch.autograd.grad(values.sum() * scale, leaf, materialize_grads=True)
            images.register_hook(lambda from_d: from_d + gradient)
        rows = self._draws("", samples).indices(self._schedules[G_MAIN, "fakes"].own.start)
        losses.index_copy_(0, rows, values.detach())

    def _context(self, function: str, phase: str, labels: Labels, samples: Samples) -> Context:
        state = self._state
        kimg = self._recipe.kimg_at(state.step)
        return Context(function, self._draws(phase, samples), lambda: labels(samples), state.augment_p, kimg)

    def as_seen(self, images: Tensor, labels: Tensor | None, samples: Samples, purpose: str) -> Tensor:
        """Returns images as D would see them at those places of a batch, with random values that no phase uses."""
        return self._augment(purpose, lambda _: labels, images, samples)

    def begin_step(self) -> None:
        """Decides whether this step blurs, once for all its passes.

        Graphs that were captured with the blur keep it. Once it has faded, their filter is the identity.
        """
        self._blurs = 3 * self._blur_sigma(self._state.step) >= 1

    def _blur_sigma(self, step: int) -> float:
        recipe = self._recipe
        return _FIRST_BLUR_SIGMA * max(1 - recipe.kimg_at(step) / recipe.blur_kimg, 0) if recipe.blur_kimg else 0

    def _pixels(self, reals: Reals, samples: Samples) -> Tensor:
        rows = self._draws("", samples).indices(self._own_reals.start)
        return reals.pixels.index_select(0, rows).to(self._state.pl_mean.dtype).div_(127.5).sub_(1)

    def _fake_labels(self, phase: str) -> Labels:
        return self._labels_at(phase, lambda drawn: drawn.host_integers("label", len(self._labels)))

    def _real_labels(self, reals: Reals) -> Labels:
        return self._labels_at("", lambda drawn: reals.indices[list(drawn.samples)])

    def _labels_at(self, phase: str, indices: Callable[[Draws], Array]) -> Labels:
        def rows(drawn: Draws) -> Arrays:
            return {"labels": self._labels.rows(indices(drawn))}

        return lambda samples: self._draws(phase, samples).upload(rows)["labels"] if self._labels.width else None

    def _draws(self, phase: str, samples: Samples) -> Draws:
        like = self._state.pl_mean
        return Draws(self._recipe.seed, self._state.step, phase, samples, like.device, like.dtype, self.table)

    def _to_report(self, loss: Callable[[Tensor], Tensor], logits: Tensor, phase: Phase, images: Images) -> Tensor:
        """Returns the losses of this rank's samples in a pass, for the log."""
        units = self._schedules[phase, images].micro_batches
        if not self._in_units or len(units) < 2:
            return loss(logits).detach()
        # Torch does not vectorise the last few values of a tensor, so they round otherwise. Each unit thus goes alone.
        return torch.cat([loss(part) for part in logits.split(list(map(len, units)))]).detach()

    def _report(self, name: str, values: Tensor) -> None:
        if not len(values):
            return
        values = values.detach()
        # A graph's next replay would overwrite the values before the statistics are read, so they are copied.
        in_a_graph = self._recorder.recording
        self._recorder.afterwards(lambda: self.statistics.add(name, values.clone() if in_a_graph else values))

    def _report_d_loss(self, of_reals: Tensor, of_fakes: Tensor) -> None:
        """Reports the loss at each place of the batch, which is that of its real plus that of its fake.

        Those two may be on different ranks. The standard deviation must not depend on that, so they are then summed.
        """
        if self._sides_match:
            self._report("Loss/D/loss", of_fakes + of_reals)
            return
        own_fakes = self._schedules[D_MAIN, "fakes"].own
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


def _loss_for_passing_as_real(logits: Tensor) -> Tensor:
    """Returns the non-saturating logistic loss, which D has for the reals and G for its fakes."""
    return F.softplus(-logits)
