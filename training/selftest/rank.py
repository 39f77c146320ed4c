"""One rank of a self-test."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from training.launch.health import HANG_SECONDS
from training.selftest.collectives import check_collectives
from training.selftest.contexts import check_contexts
from training.selftest.findings import Check, Finding
from training.selftest.gradients import check_gradients
from training.selftest.kernels import check_kernels
from training.selftest.stacks import recording_stack
from training.selftest.steps import check_determinism, check_memory, check_updates
from training.selftest.subject import RankUnderTest
from training.worker import device

_SOON = 0.8  # A stack is recorded before the launcher would end a rank that hangs.
_CHECKS: dict[Check, Callable[[RankUnderTest], Iterator[Finding]]] = {
    Check.KERNELS: check_kernels,
    Check.CONTEXTS: check_contexts,
    Check.COLLECTIVES: check_collectives,
    Check.GRADIENTS: check_gradients,
    Check.UPDATES: check_updates,
    Check.MEMORY: check_memory,
    Check.DETERMINISM: check_determinism,
}


def run_checks(subject: RankUnderTest, checks: Sequence[Check], stacks: Path) -> None:
    """Runs the checks, and sends each finding at once, so that a later crash loses nothing.

    An error ends the rank, since it may have spoilt the card's context, or left the others in a collective.
    """
    rank = subject.rank
    rank.heartbeat.beat()  # The allowance for the start is over.
    on_card = subject.device.type == "cuda"
    if rank.number == 0:
        rank.send("versions", device.versions(on_card))
    for check in checks:
        rank.heartbeat.beat()
        with recording_stack(stacks / str(rank.number), _SOON * (subject.inputs.config.hang_seconds or HANG_SECONDS)):
            for finding in _CHECKS[check](subject):
                rank.send("finding", (check, rank.number, finding))
        rank.send("checked", (check, rank.number))
        rank.heartbeat.arrive()  # A rank that hangs in a check is then behind the others.
    if tuple(checks) != (Check.KERNELS,):  # That is all that is asked of ranks that cannot meet.
        subject.process_group.leave()
