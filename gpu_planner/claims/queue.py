"""The queue of jobs that wait for cards. No process keeps it: every job works it out from the live claims.

A waiting job's claim holds no card. It says when the job came, and which cards it could use. The one rule is that no
job takes a card that an earlier job is waiting for. The first in the queue therefore waits only for running jobs, and a
later one passes it only onto cards that are of no use to it.

A job that dies leaves the queue, because its claim ends. One that is suspended would keep its claim, and leave the
cards idle for ever. So a waiting job also gives a heartbeat, and the others pass it while that is missing.

All times are read from time.monotonic, which is the same in every process of a machine, and which nobody can set.
"""

import math
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_planner.cards.card import Waiter
from gpu_planner.claims.notices import MAX_TEXT_LENGTH, Notice, Posted

HEARTBEAT_SECONDS = 1.0
_MAX_SILENCE_SECONDS = 10
_MAX_PID = 1 << 22


class Arrival(NamedTuple):
    """When a job came. The queue is sorted by this, so the lower pid wins a tie."""

    time: float
    pid: int


LAST = Arrival(math.inf, 0)


def entry(arrival: Arrival, request: str, uuids: Sequence[str]) -> dict[str, object]:
    """Returns the keys that make a claim an entry in the queue."""
    return {"arrived": arrival.time, "request": request, "awaits": list(uuids)}


def beat(posted: Posted) -> None:
    """Gives a heartbeat, by setting the claim's modification time to the monotonic clock. That needs no lock."""
    os.utime(posted.file.fileno(), (time.time(), time.monotonic()))


def waiters_among(claims: Iterable[Notice], before: Arrival = LAST) -> list[Waiter]:
    """Returns the queue that those live claims make, as far as the jobs that came `before` that."""
    waiters = sorted(filter(None, map(_waiter, claims)), key=_arrival)
    return [waiter._replace(place=place) for place, waiter in enumerate(waiters, 1) if _arrival(waiter) < before]


def _arrival(waiter: Waiter) -> Arrival:
    return Arrival(waiter.arrived, waiter.pid)


def _waiter(claim: Notice) -> Waiter | None:
    """Returns the waiter, as yet without its place, or None if the claim is not a sound entry."""
    now = time.monotonic()
    match claim.document:
        case {
            "user": str(user),
            "pid": int(pid),
            "command": str(command),
            "request": str(request),
            "awaits": list(uuids),
            "arrived": float(arrived),
            "inside": str(inside),
        } if 0 <= arrived <= now and 0 < pid <= _MAX_PID:
            return Waiter(
                place=0,
                user=user[:MAX_TEXT_LENGTH],
                pid=pid,
                command=command[:MAX_TEXT_LENGTH],
                request=request[:MAX_TEXT_LENGTH],
                uuids=frozenset(uuid for uuid in uuids if isinstance(uuid, str)),
                arrived=arrived,
                suspended=abs(now - claim.changed) > _MAX_SILENCE_SECONDS,
                inside=inside,
            )
    return None
