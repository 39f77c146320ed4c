"""Checks that each rank has a CUDA context on its own card, and on no other."""

import os
from collections.abc import Collection, Iterator, Sequence

import torch

from dnnlib.text import counted
from gpu_planner.cards import nvml
from training.selftest.findings import Finding, unchecked, verdict_on
from training.selftest.subject import RankUnderTest


def check_contexts(subject: RankUnderTest) -> Iterator[Finding]:
    placement = subject.rank.placement
    process_group = subject.process_group
    if not placement.cards:
        yield unchecked("only a card has them")
        return
    # The two usual sources of a stray context. Training has used both, unless it failed.
    values = torch.empty(1, pin_memory=subject.device.type == "cuda").zero_().to(subject.device)
    process_group.sum_(values)
    values.item()
    pids = process_group.gather(os.getpid())
    # The gather keeps every rank alive until rank 0 has read the list.
    listed = process_group.gather(nvml.read_processes() if subject.rank.number == 0 else [])[0]
    cards = [card.index for card in map(placement.card_of, placement.local_ranks) if card]
    yield from verdicts_on_contexts(listed, pids, cards, subject.earlier_pids)


def verdicts_on_contexts(
    listed: Sequence[tuple[int, int, int]], pids: Sequence[int], cards: Sequence[int], earlier: Collection[int]
) -> Iterator[Finding]:
    """Yields findings from `listed`, which has NVML's (card, pid, MiB). `pids` and `cards` have each rank's own."""
    held: dict[int, dict[int, int]] = {}
    for card, pid, mib in listed:
        if pid not in earlier:
            held.setdefault(pid, {})[card] = mib
    if held.keys() >= set(pids):
        for rank, (pid, card) in enumerate(zip(pids, cards, strict=True)):
            places = ", ".join(f"card {index} ({mib:,} MiB)" for index, mib in held[pid].items())
            yield verdict_on(held[pid].keys() == {card}, f"rank {rank}", places, f"card {card} only")
        return

    # A container is shown the host's pids. The ranks are then the processes that are new on their cards.
    new = [places for places in held.values() if places.keys() & set(cards)]
    if not new:
        yield unchecked("NVML lists none of the ranks, as under WSL")
    elif len(new) != len(pids):
        yield unchecked(f"NVML lists other pids: {len(new)} new for {counted(len(pids), 'rank')}")
    else:
        found = sorted(card for places in new for card in places)
        expected = sorted(cards)
        yield verdict_on(found == expected, "new processes, by the host's pids", f"cards {found}", f"cards {expected}")
