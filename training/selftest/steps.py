"""What a few real steps show: their updates, their memory, and whether they repeat."""

import os
from collections.abc import Iterator

import torch

from dnnlib.text import counted
from training.launch.environment import WORKSPACE_VARIABLE
from training.planning.workload import CONTEXT_MIB
from training.selftest.findings import Finding, Verdict, judged, unchecked
from training.selftest.seat import Seat

_MIB = 2**20


def check_updates(seat: Seat) -> Iterator[Finding]:
    everyones = seat.team.gather(seat.trained)
    finite, states = everyones[0].finite, [(trained.digest, trained.checksum) for trained in everyones]
    # Updates from gradients that are all NaN would be equal too. A single overflow is usual in 16 bits.
    sound = {phase for phase, good in finite if good} == {phase for phase, _ in finite}
    yield judged(sound, "finite gradients", f"{sum(good for _, good in finite)} of {len(finite)}", "1 in each phase")
    if len(states) == 1:
        yield unchecked("equal updates need two ranks")
        return
    others = [rank for rank, state in enumerate(states) if state != states[0]]
    measured = f"ranks {others} differ" if others else f"{counted(len(states), 'rank')} equal"
    yield judged(not others, "weights and optimisers", measured, "every bit")


def check_memory(seat: Seat) -> Iterator[Finding]:
    """What the step needs. Torch also keeps blocks that it could give back, and cuDNN's tuning takes what there is."""
    job, planned = seat.job, seat.job.plan.ranks[seat.rank]
    if not (job.cards and planned.card and planned.predicted_mib):
        yield unchecked("the prediction is for a card")
        return
    tensors, tuning = seat.trained.peak_bytes // _MIB, seat.trained.first_peak_bytes // _MIB
    if job.plan.simulated:  # the contexts on a shared card cannot be told apart
        outside, how = CONTEXT_MIB, "assumed"
    else:
        free, kept = torch.cuda.mem_get_info(seat.device)[0], torch.cuda.memory_reserved(seat.device)
        outside, how = max(planned.card.free_mib - (free + kept) // _MIB, 0), "outside torch"
    measured = f"{tensors + outside:,} MiB: {tensors:,} tensors ({tuning:,} in the first step), {outside:,} {how}"
    subject, limit = f"rank {seat.rank}", f"{planned.predicted_mib:,} MiB predicted"
    excess = tensors + outside - planned.predicted_mib
    if 0 < excess <= int(os.environ.get(WORKSPACE_VARIABLE, 0)):  # cuDNN takes a smaller one where memory is short
        yield Finding(Verdict.UNCHECKED, f"{subject}: over, perhaps by a cuDNN workspace", measured, limit)
    else:
        yield judged(excess <= 0, subject, measured, limit)


def check_determinism(seat: Seat) -> Iterator[Finding]:
    """The first run only measures. The launcher hands its digest to the second."""
    digest, earlier = seat.team.gather(seat.trained.digest)[0][:16], seat.job.earlier_digest
    if earlier:
        yield judged(digest == earlier, "digests of two runs", digest, earlier)
    else:
        yield Finding(Verdict.UNCHECKED, "only one run has ended", digest)
