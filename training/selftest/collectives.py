"""Sums and copies between the ranks, at the size of the recipe's gradient."""

import statistics
from collections.abc import Iterator

import torch

from training.learning.timing import Stopwatch
from training.selftest.findings import Finding, judged, unchecked
from training.selftest.seat import Seat

_ROUNDS = 9
_PERIOD = 251  # a prime, so that no misplaced block matches; and small, so that every sum is exact


def check_collectives(seat: Seat) -> Iterator[Finding]:
    job, team = seat.job, seat.team
    if team.size == 1:
        yield unchecked("they need two ranks")
        return
    networks = seat.networks()
    count = max(sum(parameter.numel() for parameter in net.parameters()) for net in (networks.G, networks.D))
    places, stopwatch = torch.arange(count, dtype=torch.int32, device=seat.device), Stopwatch(seat.device)
    wrong, milliseconds = 0, []
    for shift in range(_ROUNDS):  # values that are left over from an earlier round must not pass
        pattern = ((places + shift) % _PERIOD).float()
        summed, copied = pattern * (team.rank + 1), pattern + team.rank
        team.copy_from_master_(copied)
        wrong += int((copied != pattern).sum())
        team.gather(None)  # so that no rank is timed while it waits for another
        with stopwatch.timing("sum"):
            team.sum_(summed)
        milliseconds.append(stopwatch.take_milliseconds()["sum"])
        wrong += int((summed != pattern * sum(range(team.size + 1))).sum())

    wrong, slowest = sum(team.gather(wrong)), max(team.gather(statistics.median(milliseconds)))
    speed = f"{slowest:.1f} ms a sum, {4 * count / slowest / 1e6:.2f} GB/s"
    yield judged(not wrong, f"{job.transport.value}, {4 * count / 1e6:.1f} MB", f"{wrong:,} wrong; {speed}", "0 wrong")
    if job.plan.simulated:
        yield unchecked("NCCL needs two real cards")
