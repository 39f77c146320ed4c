"""A training loop of your own on unequal cards: python examples/uneven_split.py [RIG]

Each rank takes its share of the batch and sums its loss. Dividing by the whole batch then gives the same gradient for
any split, which averaging the ranks' means does not. With a RIG such as p40,2xp100 it runs on the CPU.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import gpu_planner

BATCH = 32


def train(rank: int, shares: list[int], on_cards: bool, meeting: str) -> None:
    device = torch.device("cuda", rank) if on_cards else torch.device("cpu")
    if on_cards:
        torch.cuda.set_device(device)  # first, or this process opens a context on card 0 too
    dist.init_process_group("nccl" if on_cards else "gloo", f"file://{meeting}", rank=rank, world_size=len(shares))
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1).to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        x = torch.randn(BATCH, 8).split(shares)[rank].to(device)
        optimiser.zero_grad()
        ((model(x) - x.sum(1, keepdim=True)).square().sum() / BATCH).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimiser.step()
    if rank == 0:
        print(f"shares {shares}, mean weight {model.weight.mean():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    rig = sys.argv[1] if sys.argv[1:] else None
    with gpu_planner.claim_cards(wait=True, rig=rig) as booking, tempfile.TemporaryDirectory() as folder:
        os.environ.update(booking.environment)
        shares = booking.shares(BATCH)
        spawn(train, (shares, bool(booking.cards) and not rig, f"{folder}/meeting"), nprocs=len(shares))
