"""What a few real steps show: their updates, their memory, and whether they repeat."""

import os
from collections.abc import Iterator

import torch

from dnnlib.text import counted
from training.launch.rank import WORKSPACE_VARIABLE
from training.launch.task import CONTEXT_MIB
from training.selftest.findings import Finding, Verdict, unchecked, verdict_on
from training.selftest.subject import RankUnderTest

_MIB = 2**20


def check_updates(subject: RankUnderTest) -> Iterator[Finding]:
    everyones = subject.process_group.gather(subject.trained)
    finite = everyones[0].finite
    states = [(trained.digest, trained.checksum) for trained in everyones]
    # Updates from gradients that are all NaN would be equal too. A single overflow is usual in 16 bits.
    sound = {phase for phase, good in finite if good} == {phase for phase, _ in finite}
    yield verdict_on(
        sound, "finite gradients", f"{sum(good for _, good in finite)} of {len(finite)}", "1 in each phase"
    )
    if len(states) == 1:
        yield unchecked("equal updates need two ranks")
        return
    others = [rank for rank, state in enumerate(states) if state != states[0]]
    measured = f"ranks {others} differ" if others else f"{counted(len(states), 'rank')} equal"
    yield verdict_on(not others, "weights and optimisers", measured, "every bit")


def check_memory(subject: RankUnderTest) -> Iterator[Finding]:
    """Checks the step's memory against the prediction, without torch's cached blocks or cuDNN's tuning.

    Torch could give those blocks back, and the tuning takes whatever there is.
    """
    placement = subject.rank.placement
    planned = placement.plan.ranks[subject.rank.number]
    if not (placement.cards and planned.card and planned.predicted_mib):
        yield unchecked("the prediction is for a card")
        return
    tensors = subject.trained.peak_bytes // _MIB
    tuning = subject.trained.first_peak_bytes // _MIB
    # CUDA's free figure cannot show this rank's context where other simulated GPUs use the same card, or where the
    # host's page cache uses the same memory.
    if placement.plan.simulated or planned.card.shares_host_memory:
        outside = CONTEXT_MIB
        how = "assumed"
    else:
        free = torch.cuda.mem_get_info(subject.device)[0]
        kept = torch.cuda.memory_reserved(subject.device)
        outside = max(planned.card.free_mib - (free + kept) // _MIB, 0)
        how = "outside torch"
    measured = f"{tensors + outside:,} MiB: {tensors:,} tensors ({tuning:,} in the first step), {outside:,} {how}"
    what = f"rank {subject.rank.number}"
    limit = f"{planned.predicted_mib:,} MiB predicted"
    excess = tensors + outside - planned.predicted_mib
    if 0 < excess <= int(os.environ.get(WORKSPACE_VARIABLE, 0)):  # cuDNN takes a smaller one where memory is short
        yield Finding(Verdict.UNCHECKED, f"{what}: over, perhaps by a cuDNN workspace", measured, limit)
    else:
        yield verdict_on(excess <= 0, what, measured, limit)


def check_determinism(subject: RankUnderTest) -> Iterator[Finding]:
    """Compares the weights of two runs. The first only measures, and the launcher hands its digest to the second."""
    digest = subject.process_group.gather(subject.trained.digest)[0][:16]
    earlier = subject.earlier_digest
    if earlier:
        yield verdict_on(digest == earlier, "digests of two runs", digest, earlier)
    else:
        yield Finding(Verdict.UNCHECKED, "only one run has ended", digest)
