"""Gives a job its cards: chooses and claims them, tries them, and agrees on one plan with the other machines."""

import dataclasses
import os
import sys

from dnnlib.errors import InputError, NoCardError
from dnnlib.memo import Memo
from dnnlib.text import counted
from gpu_planner.booking import book
from gpu_planner.cards import Card, Inventory
from gpu_planner.claims import Claim
from gpu_planner.discovery import discover
from gpu_planner.plan import Plan, Rank, plan_for_cpus, share_out
from gpu_planner.request import Request
from gpu_planner.selection import Shortlist, in_rank_order, shortlist
from gpu_planner.torch_check import check_torch
from gpu_planner.workload import Workload
from training.fingerprint import cost_key, shared_settings
from training.job import Job
from training.launcher import run_trials
from training.nodes import Nodes
from training.resources import fit_to_host
from training.workload import TrainingWorkload, Trial


class Planner:
    """Without a claim it is a dry run, which makes no trials but uses those that are cached."""

    def __init__(
        self, draft: Job, request: Request, rig: str | None, rig_on_card: bool, nodes: Nodes, claim: Claim | None
    ) -> None:
        self._job = dataclasses.replace(draft, node=nodes.number, plan=Plan((), simulated=rig is not None))
        self._request, self._rig, self._nodes, self._claim = request, rig, nodes, claim
        self._shared_card = (_card_to_share(),) if rig_on_card else ()
        self._workload = TrainingWorkload(self._job)

    def planned_job(self) -> Job:
        if self._nodes.count > 1:
            shares = {"--balance": self._request.balance, "--batch-split": self._request.split}
            modes = {
                "--batch-gpu": self._request.max_micro_batch,
                "--rig": bool(self._rig),
                "--dry-run": not self._claim,
            }
            self._nodes.agree(shared_settings(self._job) | shares | modes)
        chosen = self._choose()
        while True:
            plan, untried = self._nodes.decide(lambda: self._plan(chosen))  # noqa: B023 (it is called at once)
            if not untried:
                break
            if self._try(untried, chosen):
                chosen = self._choose()

        job = self._on(plan, chosen)
        if self._claim:
            self._claim.keep({card: rank for rank, card in enumerate(plan.cards) if card.node == job.node})
        return job

    def _choose(self) -> Shortlist:
        own = book(self._look, self._request, self._workload, self._claim)
        self._check(self._real(own.cards))
        cached = {
            card: Trial(*known) for card in own.cards if not self._rig and (known := self._memo(card).get("trial"))
        }
        lists, trials = zip(*self._nodes.gather((own, cached)), strict=True)
        chosen = own if self._nodes.count == 1 else _merged(lists)
        self._workload.learn({card: trial for known in trials for card, trial in known.items()}, chosen.cards)
        return chosen

    def _look(self) -> Inventory:
        # Where stand-ins share a real card, CUDA_VISIBLE_DEVICES is about that card.
        inventory = discover(self._rig, {} if self._shared_card else os.environ, self._request.load_window)
        cards = tuple(dataclasses.replace(card, node=self._job.node) for card in inventory.cards)
        return dataclasses.replace(inventory, cards=cards)

    def _check(self, cards: tuple[Card, ...]) -> None:
        for card in cards:
            if self._job.computing.precision == "bf16" and card.capability and card.capability < (8, 0):
                raise InputError(
                    f"--precision bf16: {card} has no bfloat16, which takes capability 8.0. Use auto or fp16."
                )
        if self._claim:
            check_torch(cards)

    def _plan(self, chosen: Shortlist) -> tuple[Plan, list[Rank]]:
        """With the ranks that have yet to be tried."""
        request, batch, workload = self._request, self._job.recipe.batch, self._workload
        if not chosen.cards:
            nodes: list[int | None] = list(range(self._nodes.count)) if self._nodes.count > 1 else [None]
            return plan_for_cpus(chosen, request, batch, nodes), []
        trying = self._claim is not None and (not self._rig or (request.balance == "speed" and not request.split))
        if trying and len(chosen.cards) > 1 and batch > 1 and not workload.measured:
            # Every card is timed before any is left out for being slow.
            plan = share_out(chosen, dataclasses.replace(request, gpus="all", balance="vram"), batch, workload)
            sizes = {rank.card: rank for rank in plan.ranks}
            untimed = [card for card in chosen.cards if not (t := workload.trial(card)) or not t.sample_seconds]
            ranks = [
                sizes.get(card, Rank(card, 1, 1, node=card.node)) for card in untimed if workload.fits(card, 1, 1, True)
            ]
            if ranks and len(plan.ranks) > 1:
                return plan, ranks
        plan = share_out(chosen, request, batch, workload)
        untried = [r for r in plan.ranks if r.card and r.micro_batch > (workload.trial(r.card) or Trial(0)).passed]
        return plan, untried if trying and not self._rig else []

    def _try(self, ranks: list[Rank], chosen: Shortlist) -> bool:
        """Returns whether some card cannot hold even one sample."""
        own = {rank.card: rank for rank in ranks if rank.card and rank.card.node == self._job.node}
        tried = dict(list(own.items())[:1]) if self._rig else own  # stand-ins differ only by their stated speed
        if tried:
            why = "Timing the stand-ins" if self._rig else f"Trying the step on {counted(len(own), 'card')}"
            print(f"{why}{'' if self._rig else ', once for each card and recipe'}.", file=sys.stderr, flush=True)
        jobs = [self._trial_job(card, rank, chosen) for card, rank in tried.items()]
        found = dict(zip(tried, run_trials(jobs), strict=True))
        if self._rig and found:
            (timed,) = found.values()
            found = {card: _slowed(timed, _pace(card, chosen)) for card in own}
        for card, trial in found.items():
            if trial.passed and not self._rig:
                self._memo(card).put("trial", trial)
        everyones = {card: trial for part in self._nodes.gather(found) for card, trial in part.items()}
        self._workload.learn(everyones, chosen.cards)
        return any(trial.refused == 1 for trial in everyones.values())

    def _trial_job(self, card: Card, rank: Rank, chosen: Shortlist) -> Job:
        job, earlier = self._on(Plan((rank,), chosen.simulated), chosen), self._workload.trial(card)
        fresh = Trial(card.free_mib, precision=job.computing.precision)
        return dataclasses.replace(job, computing=self._workload.computing(card), trial=earlier or fresh)

    def _on(self, plan: Plan, chosen: Shortlist) -> Job:
        node = self._job.node
        job = dataclasses.replace(
            self._job,
            plan=plan,
            cards=self._real(tuple(card for card in plan.cards if card.node == node)),
            precisions=tuple(self._workload.computing(rank.card).precision for rank in plan.ranks),
            paces=tuple(_pace(rank.card, chosen) if self._rig and rank.card else 1.0 for rank in plan.ranks),
        )
        stand_ins = sum(card.node == node for card in _all_cards(chosen)) if self._rig else 0
        return fit_to_host(job, stand_ins)

    def _real(self, cards: tuple[Card, ...]) -> tuple[Card, ...]:
        return self._shared_card if self._rig else cards

    def _memo(self, card: Card) -> Memo:
        job, how = self._job, dataclasses.replace(self._job.computing, workers=None)
        return Memo("trials", (cost_key(job.recipe, job.dataset), how, card.uuid, card.free_mib // 1024))


def _card_to_share() -> Card:
    inventory = discover()
    if not inventory.visible:
        raise NoCardError("--rig-device cuda needs a real card, and none is visible.")
    any_free = any(not card.obstacle for card in inventory.visible)
    return shortlist(inventory, Request(gpus="auto" if any_free else "all"), Workload()).cards[0]


def _merged(lists: tuple[Shortlist, ...]) -> Shortlist:
    """The master is the largest card anywhere, or the first that a machine names."""
    notes = tuple(f"Node {node}: {note}" for node, one in enumerate(lists) for note in one.notes)
    if bare := [node for node, one in enumerate(lists) if not one.cards]:
        if len(bare) < len(lists):
            raise InputError(
                f"Node {bare[0]} has no card, while others have. Leave it out. {' '.join(lists[bare[0]].notes)}"
            )
        return Shortlist((), notes=notes, simulated=lists[0].simulated)
    named = next((one.cards[0] for one in lists if one.master_named), None)
    cards = in_rank_order([card for one in lists for card in one.cards], named)
    return Shortlist(
        cards, tuple(pair for one in lists for pair in one.skipped), notes, lists[0].simulated, bool(named)
    )


def _all_cards(chosen: Shortlist) -> list[Card]:
    return [*chosen.cards, *(card for card, _ in chosen.skipped)]


def _pace(card: Card, chosen: Shortlist) -> float:
    """A stand-in's speed, with the rig's fastest as 1. One of unknown speed counts as a P100."""
    return (card.speed or 1) / max(other.speed or 1 for other in _all_cards(chosen))


def _slowed(trial: Trial, pace: float) -> Trial:
    return trial._replace(turn_seconds=trial.turn_seconds / pace, sample_seconds=trial.sample_seconds / pace)
