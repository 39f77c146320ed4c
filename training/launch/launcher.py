"""Runs a task's ranks once, on every machine, over the best links that work. The launcher stays out of CUDA."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from dnnlib.errors import InputError
from dnnlib.terminal import RUN_LOG
from gpu_planner.cards.card import Card
from training.config.run_config import RunConfig
from training.events import Stop, Subscriber
from training.launch.failure import Cause, Failure, root_of
from training.launch.nodes import Nodes
from training.launch.rank import run_in_process
from training.launch.rank_processes import Listener, RankProcesses, running
from training.launch.task import Attempt, Placement, Task, Transport

_MAX_RANKS = 64

_log = logging.getLogger(__name__)


def publishing(*subscribers: Subscriber) -> Listener:
    """Returns a listener that hands each event to the subscribers in order, and tells the rank if any raised Stop."""

    def publish(kind: str, event: Any) -> bool:
        stop = False
        for subscriber in subscribers:
            try:
                subscriber(event)
            except Stop:
                stop = True
        return stop

    return publish


class Launcher:
    """Launches tasks. Links that have failed between some cards are not tried again there, nor are faulty kernels."""

    def __init__(self, nodes: Nodes, config: RunConfig, warn: Callable[[str], None] = _log.warning) -> None:
        self._nodes = nodes
        self._config = config
        self._warn = warn
        self._bad_links: set[tuple[Transport, frozenset[Card]]] = set()
        self._kernel_fault = ""
        self.result: Any = None  # of the last launch's task, on the machine that has rank 0

    def launch(
        self,
        task: Task,
        placement: Placement,
        attempt: Attempt = Attempt(),  # noqa: B008 (it is frozen)
        listener: Listener = publishing(),  # noqa: B008 (it has no state)
        descriptors: Sequence[int] = (),
    ) -> int | Failure:
        """Runs the task. Returns the same failure on every machine, or else the exit status.

        If the attempt's links or kernels fail, this makes further attempts that do without them.
        """
        if (ranks := len(placement.local_ranks)) > _MAX_RANKS:
            raise InputError(f"One machine can run {_MAX_RANKS} ranks at most, not {ranks}. Try --dry-run.")
        attempt = dataclasses.replace(attempt, kernel_fault=placement.kernel_fault or self._kernel_fault)
        if self._config.in_process:
            return self._run_here(task, placement, attempt, listener)
        outcome = self._launch(task, placement, attempt, listener, descriptors)
        if isinstance(outcome, Failure) and outcome.cause is Cause.KERNEL_FAULT and task.replaces_faulty_kernels:
            self._kernel_fault = outcome.text
            self._warn(f"Starting the ranks again without the kernels. {outcome.text}")
            attempt = dataclasses.replace(attempt, kernel_fault=outcome.text)
            return self._launch(task, placement, attempt, listener, descriptors)
        return outcome

    def _launch(
        self, task: Task, placement: Placement, attempt: Attempt, listener: Listener, descriptors: Sequence[int]
    ) -> int | Failure:
        cards = frozenset(placement.plan.cards)
        nodes = self._nodes
        while True:
            transport, *fallbacks = (one for one in _transports(task, placement) if (one, cards) not in self._bad_links)
            attempt = dataclasses.replace(attempt, transport=transport, address=nodes.fresh_address())
            processes = RankProcesses(task, placement, attempt, self._config.hang_seconds, listener)
            with running([processes], descriptors), nodes.together():
                failure = root_of(nodes.gather(processes.until_linked(nodes), processes.exit_if_stopped))
                outcome = None if failure else self._finish(placement, processes)
            if isinstance(outcome, Failure):  # A signal may have come as late as while the ranks were being ended.
                return root_of(nodes.gather(processes.final_if_stopping(outcome))) or outcome
            if failure is None:
                return outcome or 0
            processes.exit_if_stopped()
            if not failure.linking or failure.cause in (Cause.BAD_INPUT, Cause.OUT_OF_MEMORY):
                return failure
            if not fallbacks:
                lead = f"The ranks cannot reach each other with {transport.value}."
                return dataclasses.replace(failure, text=f"{lead} {failure.text}")
            *hopeless, following = fallbacks if failure.cause is Cause.NCCL_UNUSABLE else fallbacks[:1]
            self._bad_links |= {(one, cards) for one in (transport, *hopeless)}
            self._warn(f"{transport.value} failed its check, so trying {following.value}. {failure.text}")

    def _finish(self, placement: Placement, processes: RankProcesses) -> int | Failure:
        def pass_on_a_stop() -> None:
            if processes.signal:
                self._nodes.signal("stop")

        if not placement.local_ranks:
            RUN_LOG.info("This node has no rank in that plan. It waits for the others to finish.")
        outcome = processes.until_finished(self._nodes), processes.status
        failures, statuses = zip(*self._nodes.gather(outcome, pass_on_a_stop), strict=True)
        self.result = processes.result
        return root_of(failures) or processes.status or max(statuses)

    def _run_here(self, task: Task, placement: Placement, attempt: Attempt, listener: Listener) -> int:
        messages: dict[str, Any] = {}

        def receive(kind: str, value: Any) -> Any:
            return (
                messages.update({kind: value})
                if kind in ("stage", "stopping", "stopped", "result")
                else listener(kind, value)
            )

        run_in_process(task, placement, attempt, receive)
        self.result = messages["result"]
        return messages.get("stopped", 0)


def run_side_by_side(work: Sequence[tuple[Task, Placement]], hang_seconds: float | None) -> list[Any]:
    """Runs tasks of one rank each, all at once. Returns each one's result, or its Failure."""
    launches = [
        RankProcesses(task, placement, Attempt(kernel_fault=placement.kernel_fault), hang_seconds, publishing())
        for task, placement in work
    ]
    outcomes = []
    with running(launches):
        for processes in launches:
            outcomes.append(processes.until_finished() or processes.result)
            processes.exit_if_stopped()
    return outcomes


def _transports(task: Task, placement: Placement) -> list[Transport]:
    # NCCL refuses two ranks on one card, as simulated GPUs would be.
    if placement.plan.simulated or len(placement.plan.cards) < 2 or not task.sums_on_cards:
        return [Transport.GLOO]
    return list(Transport)
