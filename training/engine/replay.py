"""Replays the parts of a rank's step as CUDA graphs, which saves the host from launching each kernel.

A graph repeats the same launches on the same addresses. So all that changes between steps is read from memory: the
reals are copied to a fixed tensor, and whatever the host computes goes into one `StepTable`. Collectives and updates
cannot be in a graph. The `Recorder` ends a graph at each of them, and makes the call between two replays.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from torch_utils.graphs import Recorder, Recording
from torch_utils.upload import StepTable
from training.engine.losses import Reals
from training.engine.state import TrainingState

# A part returns its gradient, or None if it is only the early start of a phase.
Part = Callable[[Reals], Tensor | None]

# Each graph's gradient is compared with that of the launches, on at most this many values.
_MAX_COMPARED_VALUES = 1 << 20
# The two may differ by this much of their norm, since cuDNN may add in any order, and 16 bits then round differently.
# A value that was frozen into the graph by mistake gives a difference of about 1.
_TOLERANCE = 0.05


class GraphError(RuntimeError):
    """The parts were captured, but their graphs cannot be used."""


class Replay:
    """The recordings of a step's parts, which have been checked against running them.

    The parts are given in an order in which they can run. One may leave tensors for a later one, provided that every
    step replays just the same parts between the two.
    """

    def __init__(
        self, parts: Mapping[str, Part], reals: Reals, state: TrainingState, recorder: Recorder, table: StepTable
    ) -> None:
        self._reals = Reals(reals.pixels.clone(), reals.indices.copy())
        self._table = table
        self._recordings: dict[str, Recording] = {}
        self._gradients: dict[str, Tensor | None] = {}

        # The graphs are captured at this step and checked at the next, which exposes anything frozen into them.
        with _on_a_stream_of_its_own():
            with recorder.muted(), _one_step_later(state):
                expected = {name: _sample(run(self._reals)) for name, run in parts.items()}
            gc.collect()  # Nothing may be freed to the driver during a capture.
            torch.cuda.empty_cache()
            table.allocate()
            pool = torch.cuda.graph_pool_handle()
            for name, run in parts.items():
                table.section = name
                self._recordings[name] = recorder.record(lambda: self._gradients.update({name: run(self._reals)}), pool)  # noqa: B023 (it is called at once)

        table.fill(state.step + 1, parts)
        for name, recording in self._recordings.items():
            recording.replay(acting=False)
            found, right = _sample(self._gradients[name]), expected[name]
            if float((found - right).norm()) > _TOLERANCE * float(right.norm()):
                raise GraphError(f"the graph of {name} gives another gradient than its launches do")

    def begin_step(self, step: int, reals: Reals, parts: Iterable[str]) -> None:
        self._reals.pixels.copy_(reals.pixels)
        self._reals.indices[...] = reals.indices
        self._table.fill(step, parts)

    def run(self, name: str) -> Tensor | None:
        self._recordings[name].replay()
        return self._gradients[name]


def _sample(gradient: Tensor | None) -> Tensor:
    """Returns evenly spread values of a gradient on the host, with 0 for any that is not finite."""
    if gradient is None:
        return torch.zeros(1)
    return gradient[:: 1 + len(gradient) // _MAX_COMPARED_VALUES].cpu().double().nan_to_num(0, 0, 0)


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
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        torch.cuda.synchronize()
