"""Sees the checks through. When ranks crash or hang, that check has failed, and new ranks do the rest."""

import dataclasses
import sys

from dnnlib.text import tell
from gpu_planner import nvml
from training.launch.failure import Cause, Failure
from training.launch.launcher import Launcher
from training.launch.nodes import Nodes
from training.selftest.findings import Check, Finding, Findings, Verdict, failed, unchecked
from training.selftest.stacks import take_stack
from training.selftest.task import SelfTest

# Memory comes before the checks that load code which training does not.
_ORDER = Check.COLLECTIVES, Check.MEMORY, Check.UPDATES, Check.CONTEXTS, Check.KERNELS, Check.GRADIENTS


class Examiner:
    """Adds to `findings` as it goes, so that they are there however it ends."""

    def __init__(self, job: SelfTest, nodes: Nodes, findings: Findings) -> None:
        self._job, self._findings = job, findings
        self._launcher = Launcher(nodes, lambda text: self._add(Check.COLLECTIVES, failed("a transport", text)))
        self._linked = True

    def examine(self) -> None:
        self._see_through(dataclasses.replace(self._job, checks=_ORDER))

        computing = dataclasses.replace(self._job.computing, deterministic=True)
        job = dataclasses.replace(self._job, computing=computing, checks=(Check.DETERMINISM,))
        self._see_through(job)
        first, *trouble = self._findings[Check.DETERMINISM]
        if first.verdict is Verdict.UNCHECKED and first.measured and not trouble:
            del self._findings[Check.DETERMINISM]
            self._see_through(dataclasses.replace(job, earlier_digest=first.measured))

    def _see_through(self, job: SelfTest) -> None:
        left = job.checks
        while left := self._possible(left):
            again = " again" if job.earlier_digest else ""
            tell(sys.stderr, f"Checking {', '.join(check.value.lower() for check in left)}{again}.")
            pids = frozenset(pid for _, pid, _ in nvml.read_processes()) if job.cards else frozenset()
            try:
                outcome = self._launcher.launch(dataclasses.replace(job, checks=left, earlier_pids=pids))
            finally:
                unfinished = {check: ranks for check in left if (ranks := self._collect(check))}
            if not isinstance(outcome, Failure):
                if outcome:  # the ranks were told to stop
                    sys.exit(outcome)
                return
            blamed = self._blame(outcome, unfinished)
            left = tuple(check for check in unfinished if check is not blamed)

    def _possible(self, checks: tuple[Check, ...]) -> tuple[Check, ...]:
        possible = tuple(check for check in checks if self._linked or check is Check.KERNELS)
        for check in set(checks) - set(possible):
            self._add(check, unchecked("the ranks cannot reach each other"))
        return possible

    def _collect(self, check: Check) -> list[int]:
        """Returns the ranks that have not finished it."""
        unfinished = []
        for rank in self._job.local_ranks:
            found, finished = self._job.take_answer(check, rank) or ([], False)
            self._add(check, *found)
            unfinished += [] if finished else [rank]
        return unfinished

    def _blame(self, failure: Failure, unfinished: dict[Check, list[int]]) -> Check:
        """The check that the failing rank was at. After a hang, that of the rank which is furthest behind."""
        reached = [check for check, ranks in unfinished.items() if failure.rank in ranks]
        blamed, text = [*reached, *unfinished, Check.ENDING][0], failure.text
        if failure.linking:
            blamed, self._linked = Check.COLLECTIVES, False
        if failure.cause is Cause.BAD_INPUT:  # it would name the user's images
            tell(sys.stderr, f"Error: {text}")
            text = "The input was refused. The reason is on the terminal, and is left out here."
        for rank in self._job.local_ranks:
            if stack := take_stack(self._job.stack_file(rank)):
                text += f"\nRank {rank} was at (innermost first):\n{stack}"
        self._add(blamed, failed("it did not finish", text))
        return blamed

    def _add(self, check: Check, *found: Finding) -> None:
        """Ranks that have judged together all give the same finding."""
        self._findings[check] = list(dict.fromkeys([*self._findings.get(check, []), *found]))
