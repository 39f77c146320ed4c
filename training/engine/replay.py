"""Replays the parts of a rank's step as graphs, which saves the host from launching each kernel.

A graph repeats the same launches on the same addresses. So all that changes between steps is read from memory: the
reals are copied to a fixed tensor, and whatever the host computes goes into one `StepTable`. Collectives and updates
cannot be in a graph. The `Recorder` ends a graph at each of them, and makes the call between two replays.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.cpu_graphs import CpuPool
from torch_utils.graphs import Recorder, Recording
from torch_utils.upload import StepTable
from training.engine.losses import Reals
from training.engine.state import TrainingState

# Each graph's gradient is compared with that of the launches, on at most this many values of the whole, and of each
# layer's weights.
_MAX_COMPARED_VALUES = 1 << 20
_MAX_COMPARED_VALUES_OF_LAYER = 1 << 12
# The two may differ by this much of their norm, since cuDNN may add in any order, and 16 bits then round differently.
# A value that was frozen into the graph by mistake gives a difference of about 1.
_TOLERANCE = 0.05
# A launch that is missing from a graph may spoil only one layer's gradient, which can be a small part of the whole. So
# each layer is compared too, with more room for rounding. Biases are not, since their sums can cancel to almost 0.
_LAYER_TOLERANCE = 0.5
# Each graph is checked twice, since one that fails to clear some memory can still be right the first time.
_CHECKED_REPLAYS = 2


class Part(NamedTuple):
    """A phase, or one of its halves."""

    # This returns the gradient, or None if the part is only the early start of a phase.
    run: Callable[[Reals], Tensor | None]
    # The gradient begins with those of these parameters, in order.
    parameters: Sequence[Tensor]


class GraphError(RuntimeError):
    """The parts were captured, but their graphs cannot be used."""


class Replay:
    """The recordings of a step's parts, which have been checked against running them.

    The parts are given in an order in which they can run. One may leave tensors for a later one, provided that every
    step replays just the same parts between the two. If they must be `exact`, a card's graphs get no room for rounding.
    """

    def __init__(
        self,
        parts: Mapping[str, Part],
        reals: Reals,
        state: TrainingState,
        recorder: Recorder,
        table: StepTable,
        exact: bool,
    ) -> None:
        self._reals = Reals(reals.pixels.clone(), reals.indices.copy())
        self._table = table
        self._recordings: dict[str, Recording] = {}
        self._gradients: dict[str, Tensor | None] = {}

        # The graphs are captured at this step and checked at the next, which exposes anything frozen into them.
        on_cpu = reals.pixels.is_cpu
        samples_of = _all_values if on_cpu else _samples
        with nullcontext() if on_cpu else _on_a_stream_of_its_own():
            with recorder.muted(), _one_step_later(state):
                expected = {name: samples_of(part.run(self._reals), part.parameters) for name, part in parts.items()}
            if not on_cpu:
                gc.collect()  # Nothing may be freed to the driver during a capture.
                torch.cuda.empty_cache()
            table.allocate()
            pool = CpuPool() if on_cpu else torch.cuda.graph_pool_handle()
            for name, (run, _) in parts.items():
                table.section = name
                self._recordings[name] = recorder.record(lambda: self._gradients.update({name: run(self._reals)}), pool)  # noqa: B023 (it is called at once)

        table.fill(state.step + 1, parts)
        for name in [*parts] * _CHECKED_REPLAYS:
            self._recordings[name].replay(acting=False)
            found = samples_of(self._gradients[name], parts[name].parameters)
            if not (all(map(torch.equal, found, expected[name])) if on_cpu or exact else _agree(found, expected[name])):
                raise GraphError(f"the graph of {name} gives another gradient than its launches do")

    def begin_step(self, step: int, reals: Reals, parts: Iterable[str]) -> None:
        self._reals.pixels.copy_(reals.pixels)
        self._reals.indices[...] = reals.indices
        self._table.fill(step, parts)

    def run(self, name: str) -> Tensor | None:
        self._recordings[name].replay()
        return self._gradients[name]


def _all_values(gradient: Tensor | None, _: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns a gradient's bytes. On the CPU they must all agree, so that no result depends on the use of graphs."""
    return [] if gradient is None else [gradient.clone().view(torch.uint8)]


def _samples(gradient: Tensor | None, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns evenly spread values of a gradient, and then of each layer's part of it.

    They are on the host, with 0 for any that is not finite.
    """
    if gradient is None:
        return []
    sizes = [parameter.numel() for parameter in parameters]
    samples = [gradient[:: 1 + len(gradient) // _MAX_COMPARED_VALUES]]
    for parameter, values in zip(parameters, gradient[: sum(sizes)].split(sizes), strict=True):
        if parameter.ndim > 1:
            samples.append(values[:: 1 + len(values) // _MAX_COMPARED_VALUES_OF_LAYER])
    return torch.cat(samples).cpu().double().nan_to_num(0, 0, 0).split([len(sample) for sample in samples])


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        (one - right).norm() <= (_LAYER_TOLERANCE if place else _TOLERANCE) * right.norm()
        for place, (one, right) in enumerate(zip(found, expected, strict=True))
    )


@contextmanager
def _one_step_later(state: TrainingState) -> Iterator[None]:
    state.step += 1
    try:
        yield
    finally:
        state.step -= 1


@contextmanager
def _on_a_stream_of_its_own() -> Iterator[None]:
    """The default stream cannot be captured. The first run is here too, as cuBLAS has a workspace for each stream."""
    # The trainer has waited for its all-reduces, so these waits for the whole card take in none.
    torch.cuda.synchronize()  # noqa: TID251
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        torch.cuda.synchronize()  # noqa: TID251
