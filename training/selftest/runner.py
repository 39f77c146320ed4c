"""Sees the checks through. When ranks crash or hang, that check has failed, and new ranks do the rest."""

import dataclasses
import logging
import sys
from pathlib import Path
from typing import Any

from gpu_planner.cards import nvml
from training.inputs import Inputs
from training.launch.health import Cause, Failure
from training.launch.launcher import Launcher
from training.launch.nodes import Nodes
from training.launch.task import Placement
from training.selftest.findings import Check, Finding, Findings, Verdict, failed, unchecked
from training.selftest.stacks import take_stack
from training.selftest.task import SelfTestTask

# Memory comes before the checks that load code which training does not.
_ORDER = Check.COLLECTIVES, Check.MEMORY, Check.UPDATES, Check.CONTEXTS, Check.KERNELS, Check.GRADIENTS

_log = logging.getLogger(__name__)


class CheckRunner:
    """Launches the checks. It adds to `findings` and `versions` as it goes, so that they are there however it ends."""

    def __init__(self, inputs: Inputs, nodes: Nodes, findings: Findings, stacks: Path) -> None:
        self._inputs = inputs
        self._findings = findings
        self._stacks = stacks
        self._launcher = Launcher(
            nodes, inputs.config, lambda text: self._add(Check.COLLECTIVES, failed("a transport", text))
        )
        self._linked = True
        self.versions: dict[str, object] = {}

    def run(self, placement: Placement) -> None:
        self._see_through(_ORDER, placement)

        placement = dataclasses.replace(placement, compute=dataclasses.replace(placement.compute, deterministic=True))
        self._see_through((Check.DETERMINISM,), placement)
        first, *trouble = self._findings[Check.DETERMINISM]
        if first.verdict is Verdict.UNCHECKED and first.measured and not trouble:
            del self._findings[Check.DETERMINISM]
            self._see_through((Check.DETERMINISM,), placement, earlier_digest=first.measured)

    def _see_through(self, checks: tuple[Check, ...], placement: Placement, earlier_digest: str = "") -> None:
        while checks := self._possible(checks):
            _log.info(
                f"Checking {', '.join(check.value.lower() for check in checks)}{' again' * bool(earlier_digest)}."
            )
            pids = frozenset(pid for _, pid, _ in nvml.read_processes()) if placement.cards else frozenset()
            task = SelfTestTask(self._inputs, checks, self._stacks, pids, earlier_digest)
            outcome, unfinished = self._launch(task, placement)
            if not isinstance(outcome, Failure):
                if outcome:  # The ranks were told to stop.
                    sys.exit(outcome)
                return
            blamed = self._blame(outcome, unfinished, placement)
            checks = tuple(check for check in unfinished if check is not blamed)

    def _launch(self, task: SelfTestTask, placement: Placement) -> tuple[int | Failure, dict[Check, set[int]]]:
        """Returns the launch's outcome, and each unfinished check with the ranks that did not finish it."""
        unfinished = {check: set(placement.local_ranks) for check in task.checks}
        found: list[tuple[Check, int, Finding]] = []

        def listen(kind: str, value: Any) -> None:
            if kind == "versions":
                self.versions = value
            elif kind == "finding":
                found.append(value)
            else:
                check, rank = value
                unfinished[check].discard(rank)

        try:
            outcome = self._launcher.launch(task, placement, listener=listen)
        finally:
            for check, _, finding in sorted(found, key=lambda entry: entry[1]):
                self._add(check, finding)
        return outcome, {check: ranks for check, ranks in unfinished.items() if ranks}

    def _possible(self, checks: tuple[Check, ...]) -> tuple[Check, ...]:
        possible = tuple(check for check in checks if self._linked or check is Check.KERNELS)
        for check in set(checks) - set(possible):
            self._add(check, unchecked("the ranks cannot reach each other"))
        return possible

    def _blame(self, failure: Failure, unfinished: dict[Check, set[int]], placement: Placement) -> Check:
        """Fails the check that the failing rank was at. After a hang, that is the rank which is furthest behind."""
        reached = [check for check, ranks in unfinished.items() if failure.rank in ranks]
        blamed = [*reached, *unfinished, Check.ENDING][0]
        text = failure.text
        if failure.linking:
            blamed = Check.COLLECTIVES
            self._linked = False
        if failure.cause is Cause.BAD_INPUT:  # The text would name the user's images.
            _log.error(text)
            text = "The input was refused. The reason is on the terminal, and is left out here."
        for rank in placement.local_ranks:
            if stack := take_stack(self._stacks / str(rank)):
                text += f"\nRank {rank} was at (innermost first):\n{stack}"
        self._add(blamed, failed("it did not finish", text))
        return blamed

    def _add(self, check: Check, *found: Finding) -> None:
        """Ranks that have checked together all give the same finding, which is kept once."""
        self._findings[check] = list(dict.fromkeys([*self._findings.get(check, []), *found]))
