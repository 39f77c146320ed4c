"""Runs a task's ranks once, on every machine, over the best transport that works. The launcher stays out of CUDA.

`Launcher` chooses the transport, and agrees with the other machines on how a launch went. `RankProcesses` starts this
machine's processes, listens to them, watches them and ends them.
"""

import dataclasses
import functools
import logging
import math
import os
import pickle
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from dnnlib.child_process import serve_one, start_child
from dnnlib.errors import InputError
from dnnlib.processes import private_folder
from dnnlib.signals import DUPLICATE_SIGINT_SECONDS, handling, stop_signals
from dnnlib.terminal import RUN_LOG
from dnnlib.text import duration
from training.config.run_config import RunConfig
from training.events import Stop, Subscriber
from training.launch.health import Cause, Failure, HangWatch, Reading, heartbeat_file, read_heartbeat, root_of
from training.launch.nodes import Nodes
from training.launch.rank import TASK_FILE, rank_environment, run_in_process
from training.launch.task import Attempt, Placement, Task, Transport

# A listener gets the kind and the value of each message that the launcher itself has no use for, and returns the
# answer.
Listener = Callable[[str, Any], Any]

_MAX_RANKS = 64
_POLL_SECONDS = 0.1
# After a rank has failed, the launcher listens this much longer. The first to report may only have lost its peer.
_GRACE_SECONDS = 0.5
# Once all ranks have met, they have this long to start NCCL and to finish the all-reduces that check and time it.
_LINK_SECONDS = 90
# The wait for a killed process is limited, because one that is stuck in the driver of a lost card never dies.
_KILL_TIMEOUT_SECONDS = 30
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)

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
    """Launches tasks. Faulty kernels are not tried again, nor is a link while the cards that it failed on take part."""

    def __init__(self, nodes: Nodes, config: RunConfig, warn: Callable[[str], None] = _log.warning) -> None:
        self._nodes = nodes
        self._config = config
        self._warn = warn
        self._bad_links: set[tuple[Transport, frozenset[tuple[int | None, str | None]]]] = set()
        self._kernel_fault = ""
        # This is what the last launch's task returned on rank 0. Other machines get None.
        self.result: Any = None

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
        """Starts the ranks with one transport after another, until one passes its check, and waits for their end."""
        cards = frozenset((card.node, card.uuid) for card in placement.plan.cards)
        nodes = self._nodes
        while True:
            bad = {one for one, among in self._bad_links if among <= cards}
            transport, *fallbacks = (one for one in _transports(task, placement) if one not in bad)
            attempt = dataclasses.replace(attempt, transport=transport, address=nodes.fresh_address())
            processes = RankProcesses(task, placement, attempt, self._config.hang_seconds, listener)
            with running([processes], descriptors), nodes.together():
                failure = root_of(nodes.gather(processes.until_linked(nodes), processes.exit_if_stopped))
                outcome = None if failure else self._finish(placement, processes)
            # A stop signal may have come as late as while the ranks were being ended, so it is looked for only now.
            if isinstance(outcome, Failure):
                return root_of(nodes.gather(processes.final_if_stopping(outcome))) or outcome
            if failure is None:
                return outcome or 0
            processes.exit_if_stopped()
            if not failure.linking or failure.cause in (Cause.BAD_INPUT, Cause.OUT_OF_MEMORY):
                return failure
            if not fallbacks:
                lead = f"The ranks cannot reach each other with {transport.value}."
                return dataclasses.replace(failure, text=f"{lead} {failure.text}")
            # If NCCL cannot work at all, its other settings are skipped too.
            *skipped, fallback = fallbacks if failure.cause is Cause.NCCL_UNUSABLE else fallbacks[:1]
            self._bad_links |= {(one, cards) for one in (transport, *skipped)}
            self._warn(f"{transport.value} failed its check, so trying {fallback.value}. {failure.text}")

    def _finish(self, placement: Placement, processes: "RankProcesses") -> int | Failure:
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
            if kind not in ("stage", "stopping", "stopped", "result"):
                return listener(kind, value)
            messages[kind] = value
            return None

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
            failure = processes.until_finished()
            if failure:
                failure = dataclasses.replace(failure, with_graphs=processes.tries_graphs)
            outcomes.append(failure or processes.result)
            processes.exit_if_stopped()
    return outcomes


class RankProcesses:
    """The rank processes of one launch on this machine."""

    def __init__(
        self, task: Task, placement: Placement, attempt: Attempt, hang_seconds: float | None, listener: Listener
    ) -> None:
        self._task = task
        self._placement = placement
        self._attempt = attempt
        self._hangs = HangWatch(hang_seconds)
        self._listener = listener
        self._folder = Path()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._connections: dict[Connection, int] = {}
        # A rank's stage is "met" once it has found the others, and "linked" once an all-reduce has worked.
        self._stages: dict[int, str] = {}
        self._failures: list[Failure] = []
        # A rank may stop without the launcher having told it to, as at --max-time, and then reports this status.
        self._rank_stop_status = 0
        self._interrupted_at = math.inf
        self._interrupted_twice = False
        self._rank_is_stopping = False
        # A trial reports when it begins to use CUDA graphs, so that a crash or a hang can be put down to them.
        self.tries_graphs = False
        # This is the first signal that told the launcher to stop.
        self.signal: int | None = None
        # This is what the task returned on rank 0.
        self.result: Any = None

    @property
    def status(self) -> int:
        """The exit status, for ranks that have all ended in order."""
        return 128 + self.signal if self.signal else self._rank_stop_status

    def start(self, folder: Path, descriptors: Sequence[int]) -> None:
        self._folder = folder
        (folder / TASK_FILE).write_bytes(pickle.dumps((self._task, self._placement, self._attempt)))
        for rank in (rank for rank in self._placement.local_ranks if not self.signal):
            environment = rank_environment(self._placement, self._attempt, rank, os.environ)
            process, connection = start_child(
                "training.launch.rank", [str(folder), str(rank)], environment, descriptors
            )
            self._processes[rank] = process
            self._connections[connection] = rank

    def stop(self, number: int) -> None:
        """Asks the ranks to finish their step and save. A second Ctrl-C kills them, but no other signal does."""
        if number == signal.SIGINT:
            self._interrupted_twice |= time.monotonic() > self._interrupted_at + DUPLICATE_SIGINT_SECONDS
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
        if self._interrupted_twice or not self.signal:
            self.signal = self.signal or number
            for process in list(self._processes.values()):
                process.send_signal(signal.SIGKILL if self._interrupted_twice else signal.SIGTERM)

    def exit_if_stopped(self) -> None:
        """Exits after a stop signal. Call it where there is nothing to save."""
        if self.signal:
            raise SystemExit(128 + self.signal)

    def until_linked(self, nodes: Nodes) -> Failure | None:
        """Waits until the ranks have checked their links, or have ended. Returns the failure, if there is one."""
        deadline = float("inf")
        while True:
            ended = self._all_ended()
            failure = self._poll(nodes)
            stages = {self._stages.get(rank) for rank in self._processes}
            # The ranks may be training already, so from here on a stop must let them save.
            if stages == {"linked"}:
                return None
            self.exit_if_stopped()
            if not stages or (failure is None and ended):
                return None
            if None not in stages:
                deadline = min(deadline, time.monotonic() + _LINK_SECONDS)
            if time.monotonic() > deadline:
                failure = failure or Failure(Cause.FINAL, f"It had not started after {_LINK_SECONDS} s.")
            if failure:
                nodes.signal("failure")
                # The launcher has killed no rank yet, so a SIGKILL came from outside and says nothing about the links.
                killed = any(process.returncode == -signal.SIGKILL for process in self._processes.values())
                return dataclasses.replace(failure, linking=None not in stages and not killed)

    def until_finished(self, nodes: Nodes | None = None) -> Failure | None:
        """Waits for the ranks to end. It returns a failure at once, since the other ranks would wait for ever."""
        owes_notice = self._task.saves_when_stopped
        while True:
            if self.signal and owes_notice:
                RUN_LOG.info("\nStopping after this step, to save the run. A second Ctrl-C would end it unsaved.")
                owes_notice = False
                # The other machines are told too. Their ranks may be waiting for a stuck loader, and ours for them.
                if nodes:
                    nodes.signal("stop")
            ended = self._all_ended()
            if failure := self._poll(nodes):
                if failure.cause in (Cause.DIED, Cause.LOST_PEER) and not self._task.saves_when_stopped:
                    self.exit_if_stopped()
                if nodes:
                    nodes.signal("failure")
                return failure
            if ended:
                return None
            if nodes and not self.signal and nodes.signalled("stop"):
                self.stop(signal.SIGTERM)

    def final_if_stopping(self, failure: Failure) -> Failure:
        """Rules out a restart once a stop has begun. The status is then not the stop's, which promises a saved run."""
        if failure.cause <= Cause.FINAL or not (self.signal or self._rank_is_stopping):
            return failure
        text = (
            "A second Ctrl-C has ended the run unsaved."
            if self._interrupted_twice
            else f"During the stop: {failure.text}"
        )
        return dataclasses.replace(failure, cause=Cause.FINAL, text=text)

    def end(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_TIMEOUT_SECONDS)
        for connection in self._connections:
            connection.close()

    def _listen(self, seconds: float) -> None:
        """Handles the ranks' messages for `seconds`. Whatever a rank sent before it ended has then been read."""
        end = time.monotonic() + seconds
        while True:
            if not (connections := [connection for connection in self._connections if not connection.closed]):
                # Every rank has closed its connection, and is about to end.
                while time.monotonic() < end and not self._all_ended():
                    time.sleep(0.005)
                return
            ready: list[Any] = wait(connections, max(end - time.monotonic(), 0))
            for connection in ready:
                serve_one(connection, functools.partial(self._receive, self._connections[connection]))
            if not ready or (time.monotonic() > end + _GRACE_SECONDS and not self._all_ended()):
                return

    def _receive(self, rank: int, kind: str, value: Any) -> Any:
        match kind:
            case "stage":
                self._stages[rank] = value
            case "failure":
                self._failures.append(value)
            case "stopped":
                self._rank_stop_status = self._rank_stop_status or value
            case "stopping":
                self._rank_is_stopping = True
            case "graphs":
                self.tries_graphs = True
            case "result":
                self.result = value
            case _:
                return self._listener(kind, value)
        return None

    def _all_ended(self) -> bool:
        return all(process.poll() is not None for process in self._processes.values())

    def _poll(self, nodes: Nodes | None) -> Failure | None:
        """Listens for a moment, and then returns the failure of the launch, if it has failed."""
        self._listen(_POLL_SECONDS)
        if any(process.poll() for process in self._processes.values()):
            return self._root_cause()
        if nodes and nodes.signalled("failure"):
            return self._root_cause() or Failure(Cause.LOST_PEER, "A rank on another machine failed.")
        living = {rank: process.pid for rank, process in self._processes.items() if process.returncode is None}
        if not living:
            return None
        suspended = [rank for rank, pid in living.items() if psutil.Process(pid).status() == psutil.STATUS_STOPPED]
        if hung := self._hangs.hung({rank: self._heartbeat(rank) for rank in living}, suspended):
            who = self._name(hung[0]) if len(hung) == 1 else "The run"
            return Failure(Cause.HUNG, f"{who} hung: it made no progress for {duration(self._hangs.quiet_seconds)}.")
        return None

    def _root_cause(self) -> Failure | None:
        """Returns the likeliest cause, among the ranks' reports and the deaths of those that have made none."""
        self._listen(_GRACE_SECONDS)
        statuses = {rank: process.poll() for rank, process in self._processes.items()}
        self._listen(0)
        unreported = [
            _death(self._name(rank), rank, status)
            for rank, status in statuses.items()
            if status and all(failure.rank != rank for failure in self._failures)
        ]
        root = root_of([*unreported, *self._failures])
        if root is None or root.rank is None:
            return root
        return dataclasses.replace(root, step=self._heartbeat(root.rank).step)

    def _heartbeat(self, rank: int) -> Reading:
        return read_heartbeat(heartbeat_file(self._folder, rank))

    def _name(self, rank: int) -> str:
        return self._placement.name_rank(rank, self._task.title)


@contextmanager
def running(launches: Sequence[RankProcesses], descriptors: Sequence[int] = ()) -> Iterator[None]:
    """Starts the ranks, and kills any that outlive the block. They inherit `descriptors`, and so keep a lock held."""

    def stop(number: int) -> None:
        for processes in launches:
            processes.stop(number)

    with ExitStack() as stack:
        stack.enter_context(handling([signal.SIGINT, *stop_signals()], stop))
        for processes in launches:
            folder = stack.enter_context(private_folder("sg2-run-"))
            stack.callback(processes.end)
            processes.start(folder, descriptors)
        yield


def _death(name: str, rank: int, status: int) -> Failure:
    if status > 0:
        return Failure(Cause.DIED, f"{name} ended with status {status}.", rank)
    how = f"signal {-status} ({signal.strsignal(-status)})"
    hint = " The system does that when it runs out of memory." if -status == signal.SIGKILL else ""
    gist = how if -status in _CRASH_SIGNALS else ""
    return Failure(Cause.DIED, f"{name} was ended by {how}.{hint}", rank, gist=gist)


def _transports(task: Task, placement: Placement) -> list[Transport]:
    # NCCL refuses two ranks on one card, as simulated GPUs would be.
    if placement.plan.simulated or len(placement.plan.cards) < 2 or not task.sums_on_cards:
        return [Transport.GLOO]
    return list(Transport)
