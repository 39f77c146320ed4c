"""A rank meets the others, and checks the links between them."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from torch_utils.collectives import Team
from training.jobs.task import Task, Transport
from training.launch.mailbox import Mailbox

_ARRIVAL = timedelta(minutes=30)  # importing torch from a network drive can take minutes


def join_team(task: Task, rank: int, device: torch.device, mailbox: Mailbox) -> Team:
    """The launcher is told of each stage, so that it can tell a slow start from links that hang."""
    size, team = len(task.plan.ranks), Team()
    if size > 1:
        dist: Any = torch.distributed
        # On one machine through a file, so that runs cannot clash over a port.
        store = task.address.open() if task.address else dist.FileStore(str(mailbox.meeting_file), size)
        store.set(f"arrived/{rank}", "")
        store.wait([f"arrived/{other}" for other in range(size)], _ARRIVAL)
        mailbox.post_stage(rank, "met")
        team = Team.join(rank, size, store, None if task.transport is Transport.GLOO else device)
        team.check_links(device)
    mailbox.post_stage(rank, "linked")
    return team
