"""Records work on a card as CUDA graphs, cut wherever the host has to act, as for a collective."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

Action = Callable[[], object]


class Recording(NamedTuple):
    """Graphs and the host's actions between them, in order."""

    steps: list["torch.cuda.CUDAGraph | Action"]

    def replay(self, *, acting: bool = True) -> None:
        for step in self.steps:
            if isinstance(step, torch.cuda.CUDAGraph):
                step.replay()
            elif acting:
                step()


class Recorder:
    """Records work as CUDA graphs, with the host's actions between them.

    A graph cannot hold what the host does, such as starting a collective. So work that may be recorded passes each such
    action to `between` or `afterwards`. While recording, the action is kept for the replay; otherwise it runs at once.
    An action must leave its results in place: recorded work cannot depend on what it returns.
    """

    def __init__(self) -> None:
        self._muted = False
        # This is the graph that is being captured, if any.
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pool: Any = None
        self._steps: list[torch.cuda.CUDAGraph | Action] = []
        self._last_actions: list[Action] = []
        self._done: set[object] = set()

    @property
    def recording(self) -> bool:
        return self._graph is not None

    def between(self, action: Action, once: object = None) -> None:
        """Acts between the work so far and what follows. Of actions with one `once`, only the first is recorded."""
        if not self.recording:
            self._act(action)
        elif once is None or once not in self._done:
            self._done.add(once)
            self._end_graph()
            self._steps.append(action)
            self._begin_graph()

    def afterwards(self, action: Action) -> None:
        """Acts at some time before the work ends. A replay does it last, so the graph need not be split for it."""
        if self.recording:
            self._last_actions.append(action)
        else:
            self._act(action)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drops the actions, so that a rank can try its work alone."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def record(self, work: Action, pool: Any) -> Recording:
        """Captures the work, without running any of it. The current stream must not be the default one.

        Recordings that share a memory `pool` overwrite each other's tensors, except those that outlived this call.
        """
        self._pool = pool
        self._begin_graph()
        try:
            work()
            self._end_graph()
            return Recording([*self._steps, *self._last_actions])
        finally:
            with suppress(RuntimeError):
                self._end_graph()
            self._steps, self._last_actions, self._done = [], [], set()

    def _act(self, action: Action) -> None:
        if not self._muted:
            action()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on querying events, which the default mode would take for an error.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._graph = graph

    def _end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph is None:
            return
        try:
            with warnings.catch_warnings():
                # There is no work between two actions where a rank has no samples.
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
        except RuntimeError:
            _leave_pool(self._pool)
            raise
        self._steps.append(graph)


def _leave_pool(pool: Any) -> None:
    """Tells the allocator that a failed capture is over. Torch does not, and could then never free its cache again."""
    name = "_cuda_endAllocateToPool"
    # The function had another name before torch 2.8.
    name = name if hasattr(torch._C, name) else "_cuda_endAllocateCurrentStreamToPool"
    with suppress(RuntimeError):
        getattr(torch._C, name)(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
