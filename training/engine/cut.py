"""Backward passes through the discriminator, whose gradients do not depend on how the ranks share the batch.

The discriminator is cut in two. The trunk, which is nearly all of it, treats each sample alone. The head, its last
block, couples samples: its minibatch-stddev layer compares the members of a group. Usual data parallelism forms
those groups within each card's micro-batch, so other shares give other groups, and other gradients. Here the groups are
fixed runs of the global batch, and one may straddle two ranks:

    samples    0 1 2 3 | 4 5 6 7 | 8 9 10 11      three groups of four
    ranks      0 0 0 0   0 1 1 1   1 1  1  1      shares of 5 and 7, so the second group straddles

The head's input is only 4x4 pixels, so it is cheap to send, and the head is cheap to run twice. A pass goes:

1. Each rank runs the trunk on its own samples.
2. The ranks exchange the features of the straddling groups: each fills its rows of a table of zeros, and they sum it.
3. Each rank runs the head and the loss on every group that it touches, and backpropagates as far as the features. Both
   ranks above do that for the second group, but only the one with its first sample adds to the head's own gradient.
4. Each rank sends the gradient of its own samples' features back through its trunk.

A rank does those steps for one bundle at a time: as many groups as fit its micro-batch, with the straddling ones first.
No collective runs inside autograd, and the collectives do not depend on a rank's micro-batches. A rank that cannot hold
a whole group at once computes the features without an autograd graph in step 1, and runs the trunk again in step 4.

An exchange is a collective, so every rank must join it. One that shares no group, perhaps because it has no samples in
the pass, has nothing to give or to take. It joins as the pass begins and does not wait, so it holds nobody up.

The R1 penalty differentiates a gradient, and so crosses the cut twice: see `_r1`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.collectives import ProcessGroup, SideSums
from torch_utils.graphs import Recorder
from torch_utils.ops.function import input_gradients_only
from training.engine.schedule import Bundle, Samples, Schedule, consecutive
from training.networks.discriminator import Discriminator
from training.networks.numerics import Numerics

# A micro-batch may be computed twice, so `Images` and `Labels` must always give a sample the same values.
Images = Callable[[Samples], Tensor]
Labels = Callable[[Samples], Tensor | None]


class Side(NamedTuple):
    """One side of the discriminator's loss: the reals or the fakes. The two never share a stddev group."""

    images: Images
    labels: Labels
    loss: Callable[[Tensor], Tensor]  # from logits to a loss for each sample


class CutDiscriminator:
    """Runs the discriminator's backward passes on one rank, with stddev groups that may straddle ranks.

    Its methods add `scale` times the gradient of a loss that is summed over samples to the parameters' `.grad`.
    Summed over the ranks, that is the gradient for the whole batch. Results are for this rank's samples, in order.
    `after_bundle` is called whenever a bundle's gradient is complete.
    """

    def __init__(
        self,
        network: Discriminator,
        schedule: Schedule,
        process_group: ProcessGroup,
        side_sums: SideSums,
        recorder: Recorder,
        numerics: Numerics,
        before_use: Callable[[], None],
    ) -> None:
        self._network = network
        self._schedule = schedule
        self._process_group = process_group
        self._side_sums = side_sums
        self._recorder = recorder
        self._numerics = numerics
        # This makes D's pending update. It is called only once the images are made, which hides D's all-reduce.
        self._before_use = before_use
        self._begun: _Trunk | None = None

    def begin(self, sides: Sequence[Side]) -> None:
        """Runs the first forward pass of the next `backward`, which must get the same sides. It has no collective."""
        if self._schedule.bundles:
            self._begun = self._forward(sides, self._schedule.bundles[0])

    def forget(self) -> None:
        self._begun = None

    def backward(self, sides: Sequence[Side], scale: float, after_bundle: Callable[[], None]) -> Sequence[Tensor]:
        """Backpropagates each side's loss, and returns its logits. The sides share the passes through the trunk."""
        self._join_exchanges_idly(exchanges=1, extra_shape=[len(sides)])
        own_logits = []
        for bundle in self._schedule.bundles:
            trunk = self._begun or self._forward(sides, bundle)
            self.forget()
            features = self._with_other_ranks(bundle, trunk.features).requires_grad_()  # [members, sides, ...]
            logits = [
                self._head(bundle, part, side.labels) for side, part in zip(sides, features.unbind(1), strict=True)
            ]
            (torch.cat([side.loss(part) for side, part in zip(sides, logits, strict=True)]).sum() * scale).backward()
            trunk.backward(_gradient(features)[bundle.own_rows])
            own_logits.append(torch.stack(logits).detach()[:, bundle.own_rows])
            after_bundle()
        return self._in_order(own_logits, len(sides)).unbind()

    def backward_r1(
        self,
        pixels: Images,
        augment: Callable[[Tensor, Samples], Tensor],
        labels: Labels,
        scale: float,
        after_bundle: Callable[[], None],
    ) -> tuple[Tensor, Tensor]:
        """Backpropagates the R1 penalty, and returns the logits and the penalties.

        A sample's penalty is the squared gradient of the summed logits with respect to its pixels.
        """
        self._join_exchanges_idly(exchanges=2, extra_shape=[])
        results = []
        for bundle in self._schedule.bundles:
            results.append(self._r1(bundle, pixels, augment, labels, scale))
            after_bundle()
        return self._in_order([logits for logits, _ in results]), self._in_order([penalty for _, penalty in results])

    def _in_order(self, by_bundle: list[Tensor], *shape: int) -> Tensor:
        """Joins the bundles' values along their last axis, in the order of the batch.

        The first bundle has both straddling groups, and so the rank's last samples as well as its first.
        """
        if not by_bundle:
            return self._network.b4.out.weight.new_empty(*shape, 0)
        first, *others = by_bundle
        stop = first.shape[-1] - self._schedule.exchange.trailing
        return torch.cat([first[..., :stop], *others, first[..., stop:]], dim=-1)

    def _join_exchanges_idly(self, exchanges: int, extra_shape: Sequence[int]) -> None:
        """Joins the pass's exchanges at once, if this rank has no part in them.

        Each exchange sums a table of the shape [rows, *extra_shape, channels, height, width].
        """
        exchange = self._schedule.exchange
        if not exchange.rows or exchange.own_rows:
            return
        head = self._network.b4

        # The table is made within the action. A graph's memory could be reused before the sum has been written to it.
        def join() -> None:
            for _ in range(exchanges):
                table = head.out.weight.new_zeros(
                    exchange.rows, *extra_shape, head.in_channels, *self._network.init_res
                )
                self._side_sums.start(table)

        self._recorder.between(join)

    def _forward(self, sides: Sequence[Side], bundle: Bundle) -> "_Trunk":
        def run_trunk(samples: Samples) -> Tensor:
            images = [side.images(samples) for side in sides]
            features = self._trunk(torch.cat(images) if len(sides) > 1 else images.pop())
            return features.unflatten(0, (len(sides), -1)).transpose(0, 1)

        return _Trunk(bundle, run_trunk)

    def _r1(
        self, bundle: Bundle, pixels: Images, augment: Callable[[Tensor, Samples], Tensor], labels: Labels, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Backpropagates R1 for one bundle.

        With features f = trunk(x), the gradient of the summed logits by a sample's pixels x is the trunk's backward
        pass applied to v, their gradient by f. So the penalty depends on the weights in three ways: through that
        backward pass, through the head that computes v, and through the features from which the head computes it.
        """
        # This holds the pixels of the one micro-batch whose autograd graph is alive.
        inputs: list[Tensor] = []

        def run_trunk(samples: Samples) -> Tensor:
            inputs[:] = [pixels(samples).detach().requires_grad_()]
            return self._trunk(augment(inputs[0], samples))

        # The head gives v, the gradient of the summed logits with respect to the features.
        trunk = _Trunk(bundle, run_trunk)
        features = self._with_other_ranks(bundle, trunk.features).requires_grad_()
        logits = self._head(bundle, features, labels)
        with input_gradients_only():
            (v,) = torch.autograd.grad(logits.sum(), features, create_graph=True)

        # Each sample's trunk turns its v into the penalty. Backpropagating that gives the first part of the trunk's
        # gradient, and u: the gradient of the penalty with respect to v.
        own_v = v.detach()[bundle.own_rows].requires_grad_()
        penalties = own_v.new_empty(len(own_v))

        def penalise(rows: slice, outputs: Tensor) -> None:
            with input_gradients_only():
                (grad_pixels,) = torch.autograd.grad(outputs, inputs, own_v[rows], create_graph=True)
            penalty = grad_pixels.square().sum((1, 2, 3))
            (penalty.sum() * scale).backward(retain_graph=True)
            penalties[rows] = penalty.detach()

        trunk.visit(penalise)

        # v depends on the whole group, so the ranks exchange u as they did the features. It travels unscaled, since
        # each rank has a scale of its own. The head's second derivative then turns u into the head's gradient, and
        # into a gradient with respect to the features.
        v.backward(self._with_other_ranks(bundle, _gradient(own_v) / scale) * scale)

        # That goes back through the trunk, for the rest of the trunk's gradient. The pixels need none.
        weights = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        trunk.backward(_gradient(features)[bundle.own_rows], weights)
        return logits.detach()[bundle.own_rows], penalties

    def _trunk(self, images: Tensor) -> Tensor:
        self._before_use()
        return self._network.trunk(images, self._numerics)

    def _head(self, bundle: Bundle, features: Tensor, labels: Labels) -> Tensor:
        """Returns the members' logits. A group adds to the head's gradient only on the rank with its first sample."""
        head = self._network.head
        sizes = [len(group) for group in bundle.groups]
        embedding = self._network.embed(labels(bundle.members))
        if not bundle.before:
            return head(features, embedding, sizes)
        count = sizes[0]
        logits = [
            head(features[:count], None if embedding is None else embedding[:count].detach(), sizes[:1], frozen=True)
        ]
        if sizes[1:]:
            logits.append(head(features[count:], None if embedding is None else embedding[count:], sizes[1:]))
        return torch.cat(logits)

    def _with_other_ranks(self, bundle: Bundle, own: Tensor) -> Tensor:
        """Extends this rank's rows to those of all the bundle's members. Every rank joins the exchange."""
        exchange = self._schedule.exchange
        if not exchange.own_rows or bundle is not self._schedule.bundles[0]:
            return own
        start = exchange.start
        stop = exchange.start + exchange.own_rows
        table = own.new_zeros(exchange.rows, *own.shape[1:])
        table[start:stop] = torch.cat([own[: exchange.leading], own[len(own) - exchange.trailing :]])
        # The sum rounds nothing, since each row is zero on all ranks but one.
        self._recorder.between(lambda: self._process_group.sum_(table))
        return torch.cat([table[start - bundle.before : start], own, table[stop : stop + bundle.after]])


class _Trunk:
    """The trunk on a bundle's own samples. It holds one micro-batch's graph at a time, and recomputes the others."""

    def __init__(self, bundle: Bundle, run: Callable[[Samples], Tensor]) -> None:
        rows = (
            slice(span.start, span.stop) for span in consecutive([len(samples) for samples in bundle.micro_batches])
        )
        self._micro_batches = list(zip(rows, bundle.micro_batches, strict=True))
        self._run = run
        with torch.no_grad():
            earlier = [self._run(samples) for _, samples in self._micro_batches[:-1]]
        # Only the last micro-batch keeps its autograd graph. A list holds it, so that `visit` can free it.
        self._held = [self._run(self._micro_batches[-1][1])]
        self.features = torch.cat([*earlier, self._held[0].detach()])

    def visit(self, action: Callable[[slice, Tensor], None]) -> None:
        """Calls `action` with each micro-batch's rows and output, starting with the one whose graph is held."""
        self._micro_batches.reverse()
        for place, (rows, samples) in enumerate(self._micro_batches):
            if place:
                # The old graph is freed first, or two would be in memory at once.
                self._held.clear()
                self._held.append(self._run(samples))
            action(rows, self._held[0])

    def backward(self, gradient: Tensor, leaves: Sequence[Tensor] | None = None) -> None:
        # There is nothing to do if --freezed has frozen the whole trunk.
        if self._held[0].requires_grad:
            self.visit(lambda rows, outputs: outputs.backward(gradient[rows], inputs=leaves))
        self._held.clear()


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
