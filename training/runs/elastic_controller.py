"""Changes a run's shares or cards while it trains: rebalances them, gives a card back, or takes a free one.

Three sides take part:

- gpu_planner knows the cards. claims/elastic.py there says which of them the run is asked to give back and which have
  come free, and plans/rebalancer.py says when other shares would be faster.
- The launcher decides, in the `ElasticController` here. It holds the run's claim on its cards.
- The ranks ask and obey, through `ElasticClient` in training/worker/elastic_client.py.

Shares change in place. After each cycle rank 0 sends the ranks' times, and the answer may hold new shares.

Cards change by a move. Between steps rank 0 asks `ShouldMove`. On a yes the ranks save a checkpoint and exit, which
frees their memory. The supervisor then calls `change_cards`, which gives back the cards that were asked for by
rewriting the claim without them, and starts new ranks from that checkpoint.
"""

import dataclasses
import logging
import time

from dnnlib.errors import ReportedError
from dnnlib.files import write_text
from dnnlib.terminal import RUN_LOG
from dnnlib.text import first_few, printable
from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link
from gpu_planner.claims.claims import Claim
from gpu_planner.claims.elastic import FreeCardMonitor, cards_asked_for
from gpu_planner.cli.tables import times_table
from gpu_planner.plans.json_output import plan_json
from gpu_planner.plans.plan import Plan
from gpu_planner.plans.rebalancer import Proposal, Rebalancer
from gpu_planner.plans.request import Span
from training.launch.task import Attempt, LinkTiming, Placement, RankTiming, Rebalancing, ShouldMove
from training.planning.planner import Planner
from training.rundir.folder import RunFolder, writing

# No move starts this close to the end of --max-time, since the run would end before the new ranks had started.
_MIN_SECONDS_LEFT_TO_MOVE = 120
# The table of times is printed again if the measured link changes the estimate by this fraction or more.
_NOTABLE_ESTIMATE_CHANGE = 0.03

_log = logging.getLogger(__name__)


class ElasticController:
    """Decides on the shares and cards of one run, through all its attempts.

    `claim` is None where the run's cards cannot change, and `end` is when --max-time runs out, by time.monotonic.
    """

    def __init__(
        self, planner: Planner, placement: Placement, claim: Claim | None, folder: RunFolder, end: float
    ) -> None:
        self._planner = planner
        self._claim = claim
        self._folder = folder
        self._end = end
        request = planner.request
        grows = isinstance(request.gpus, Span)
        self._free_cards = FreeCardMonitor(planner.refresh_inventory, request, claim) if claim and grows else None
        self._rebalancer: Rebalancer | None = None
        # These cards leave and join at the next move. Those that join have been claimed already.
        self._leaving: list[Card] = []
        self._joining: list[Card] = []
        # This always has the shares that are in force.
        self.placement = placement

    def begin(self, placement: Placement, attempt: Attempt) -> Attempt:
        """Prepares for a new start of the ranks. Returns the attempt, which now says what they are to ask."""
        request = self._planner.request
        several = len(placement.plan.cards) > 1
        # A deterministic run keeps its shares. They bear on the rounding, so its result would depend on timings.
        rebalances = several and (request.frees_reals or request.frees_fakes) and not placement.compute.deterministic
        # Cards that were dropped because they failed or were too slow now look free, and must not be taken again.
        if self._free_cards:
            staying = {card.uuid for card in (*placement.full_plan.cards, *self._leaving)}
            self._free_cards.decline([card for card in self.placement.full_plan.cards if card.uuid not in staying])
        self.placement = placement
        self._rebalancer = self._new_rebalancer() if rebalances else None
        self._leaving = []
        self._cancel_joining()
        may_move = bool(self._claim and (len(placement.full_plan.cards) > 1 or self._free_cards))
        return dataclasses.replace(attempt, rebalances=rebalances, may_move=may_move)

    def answer(self, question: ShouldMove | LinkTiming | RankTiming) -> bool | Rebalancing | None:
        """Answers a question from rank 0, which waits meanwhile."""
        if isinstance(question, LinkTiming):
            self._use_measured_link(question.link)
            return None
        return self._rebalance(question) if isinstance(question, RankTiming) else self._should_move()

    def change_cards(self, steps_done: int) -> tuple[Placement, str]:
        """Gives back the cards that are leaving, and plans for those that stay or join. The ranks must have exited.

        Returns the new placement, and the change in words.
        """
        assert self._claim is not None
        plan = self.placement.full_plan
        staying = [card for card in plan.cards if card not in self._leaving]
        joining, self._joining = self._joining, []
        # This gives the other cards back. `python -m gpu_planner release` is waiting to see them gone from the claim.
        self._claim.keep_only({card: rank for rank, card in enumerate([*staying, *joining])})
        try:
            placement = self._planner.move_to_cards(plan, [*staying, *joining], steps_done)
        except ReportedError as error:
            if not joining:
                raise
            _log.warning(f"going on without {_named(joining)}. {error}")
            placement = self._planner.move_to_cards(plan, staying, steps_done)
        in_use = {card.uuid for card in placement.plan.cards}
        if self._free_cards:
            self._free_cards.decline([card for card in joining if card.uuid not in in_use])
        taken = [card for card in joining if card.uuid in in_use]
        changes = {"Released": self._leaving, "Took": taken}
        sentences = [f"{verb} {_named(cards)}." for verb, cards in changes.items() if cards]
        return placement, " ".join(sentences) or "Tried other cards."

    def close(self) -> None:
        if self._free_cards:
            self._free_cards.close()

    def _should_move(self) -> bool:
        """Says whether any card is to leave or join, and notes which. A run never gives back its last card."""
        if time.monotonic() > self._end - _MIN_SECONDS_LEFT_TO_MOVE:
            return False
        cards = self.placement.full_plan.cards
        asked = cards_asked_for(self._planner.inventory)
        self._leaving = [card for card in cards if card.uuid in asked][: len(cards) - 1]
        if not self._leaving and not self._joining:
            self._joining = self._claim_more(cards)
        elif asked.intersection(str(card.uuid) for card in self._joining):
            self._cancel_joining()
        return bool(self._leaving or self._joining)

    def _claim_more(self, cards: list[Card]) -> list[Card]:
        """Claims the free cards that are worth adding to `cards`, and returns them."""
        if not self._free_cards or not self._claim or len(cards) == self._planner.request.most_cards:
            return []
        free = self._free_cards.free(cards)
        wanted = self._planner.worth_adding(self.placement.full_plan, free) if free else []
        if not wanted:
            self._free_cards.decline(free)
            return []
        try:
            return wanted if self._claim.take(self._planner.inventory, [*cards, *wanted], share=False) else []
        except ReportedError as error:
            _log.warning(f"going on without {_named(wanted)}. {error}")
            self._free_cards.decline(wanted)
            return []

    def _cancel_joining(self) -> None:
        """Gives up any cards that were claimed for a move that has not come about."""
        if self._claim and self._joining:
            self._claim.keep_only({card: rank for rank, card in enumerate(self.placement.full_plan.cards)})
        self._joining = []

    def _new_rebalancer(self) -> Rebalancer:
        request = self._planner.request
        plan = self.placement.plan
        return Rebalancer(self._planner.timeline(plan), plan.split, request.frees_reals, request.frees_fakes)

    def _use_measured_link(self, link: Link) -> None:
        """Prices the plan again, with the link that the ranks have timed in place of the one that was assumed."""
        before = self.placement.plan.estimate
        plan = self._planner.reprice_with_link(self.placement, link)
        self.placement = dataclasses.replace(self.placement, plan=plan)
        self._rebalancer = self._rebalancer and self._new_rebalancer()
        self._write_plan(plan)
        if before and plan.estimate:
            change = abs(plan.estimate.price.sec_per_kimg / before.price.sec_per_kimg - 1)
            has_same_advice = bool(plan.estimate.fewer_machines) == bool(before.fewer_machines)
            if change < _NOTABLE_ESTIMATE_CHANGE and has_same_advice:
                RUN_LOG.info(f"Gradients travel at {link} (measured).\n")
            else:
                RUN_LOG.info(f"{times_table(plan, plan.estimate)}\n")

    def _rebalance(self, report: RankTiming) -> Rebalancing | None:
        """Returns new shares if the rebalancer proposes some and they fit in the cards' memory."""
        if not self._rebalancer or not (proposal := self._rebalancer.observe(report.seconds)):
            return None
        if not (sharing := self._planner.with_new_shares(self.placement, proposal.split)):
            return None
        reason = self._explain(proposal)
        RUN_LOG.info(printable(f"Rebalanced at {report.kimg:g} kimg. {reason}"))
        self._rebalancer.applied(proposal.split)
        self.placement = self.placement.with_sharing(sharing)
        self._write_plan(sharing.plan)
        return Rebalancing(sharing, reason)

    def _write_plan(self, plan: Plan) -> None:
        if self._folder.opened:
            with writing("the plan"):
                write_text(self._folder.opened.handle / "plan.json", plan_json(plan))

    def _explain(self, proposal: Proposal) -> str:
        slowest = self.placement.name_rank(proposal.slowest)
        return (
            f"{slowest} took {proposal.lag:.1f} times as long as the quickest, so the shares are now: "
            f"{proposal.split}. That should be {proposal.gain - 1:.0%} faster."
        )


def _named(cards: list[Card]) -> str:
    return first_few(list(map(str, cards)), 16)
