"""The launcher's part in following the cards: it answers rank 0's questions, and changes the shares or the cards."""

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
from gpu_planner.plans.rebalancer import Move, Rebalancer
from gpu_planner.plans.request import Span
from training.launch.task import Attempt, Linked, Placement, RankTiming, Rebalancing, ShouldMove
from training.planning.planner import Planner
from training.rundir.folder import RunFolder, writing

_LAST_SECONDS = 120  # So close to --max-time, the run would end before other cards had started.
_SAME_PRICE = 0.03  # The time is printed again if the timed link changes it by more than this.

_log = logging.getLogger(__name__)


class ElasticController:
    """Steers one run, through all its attempts. `claim` is None where the run's cards cannot change."""

    def __init__(
        self, planner: Planner, placement: Placement, claim: Claim | None, folder: RunFolder, end: float
    ) -> None:
        self._planner = planner
        self._claim = claim
        self._folder = folder
        self._end = end
        request = planner.request
        grows = isinstance(request.gpus, Span)
        self._free_cards = FreeCardMonitor(planner.look_again, request, claim) if claim and grows else None
        self._rebalancer: Rebalancer | None = None
        self._leaving: list[Card] = []
        self._joining: list[Card] = []  # They have been claimed already.
        self.placement = placement  # with the shares in force

    def begin(self, placement: Placement, attempt: Attempt) -> Attempt:
        """Starts to follow ranks that are placed so. Returns their attempt, which tells them what to ask."""
        request = self._planner.request
        several = len(placement.plan.cards) > 1
        # The timings would decide the rounding, and no two runs would be the same.
        rebalances = several and (request.frees_reals or request.frees_fakes) and not placement.compute.deterministic
        if self._free_cards:  # Those that have failed, or were too slow, are not to come straight back.
            staying = {card.uuid for card in (*placement.plan.cards, *self._leaving)}
            self._free_cards.decline([card for card in self.placement.plan.cards if card.uuid not in staying])
        self.placement = placement
        self._rebalancer = self._new_rebalancer() if rebalances else None
        self._leaving = []
        self._give_back()
        may_move = bool(self._claim and (several or self._free_cards))
        return dataclasses.replace(attempt, rebalances=rebalances, may_move=may_move)

    def answer(self, question: ShouldMove | Linked | RankTiming) -> bool | Rebalancing | None:
        if isinstance(question, Linked):
            self._price_with(question.link)
            return None
        return self._rebalancing(question) if isinstance(question, RankTiming) else self._should_move()

    def move(self, steps_done: int) -> tuple[Placement, str]:
        """Places the run on its new cards, once the ranks have left. Returns that, and the change in words."""
        assert self._claim is not None
        plan = self.placement.plan
        staying = [card for card in plan.cards if card not in self._leaving]
        joining, self._joining = self._joining, []
        self._claim.keep({card: rank for rank, card in enumerate([*staying, *joining])})
        try:
            placement = self._planner.moved(plan, [*staying, *joining], steps_done)
        except ReportedError as error:
            if not joining:
                raise
            _log.warning(f"going on without {_named(joining)}. {error}")
            placement = self._planner.moved(plan, staying, steps_done)
        in_use = {card.uuid for card in placement.plan.cards}
        if self._free_cards:
            self._free_cards.decline([card for card in joining if card.uuid not in in_use])
        taken = [card for card in joining if card.uuid in in_use]
        words = [f"Released {_named(self._leaving)}."] * bool(self._leaving) + [f"Took {_named(taken)}."] * bool(taken)
        return placement, " ".join(words) or "Tried other cards."

    def close(self) -> None:
        if self._free_cards:
            self._free_cards.close()

    def _should_move(self) -> bool:
        if time.monotonic() > self._end - _LAST_SECONDS:
            return False
        cards = self.placement.plan.cards
        asked = cards_asked_for(self._planner.inventory)
        self._leaving = [card for card in cards if card.uuid in asked][: len(cards) - 1]
        if not self._leaving and not self._joining:
            self._joining = self._claim_more(cards)
        elif asked.intersection(str(card.uuid) for card in self._joining):
            self._give_back()
        return bool(self._leaving or self._joining)

    def _claim_more(self, cards: list[Card]) -> list[Card]:
        if not self._free_cards or not self._claim or len(cards) == self._planner.request.most_cards:
            return []
        free = self._free_cards.free(cards)
        wanted = self._planner.worth_adding(self.placement.plan, free) if free else []
        if not wanted:
            self._free_cards.decline(free)
            return []
        try:
            return wanted if self._claim.add(self._planner.inventory, cards, wanted) else []
        except ReportedError as error:
            _log.warning(f"going on without {_named(wanted)}. {error}")
            self._free_cards.decline(wanted)
            return []

    def _give_back(self) -> None:
        """Gives up any cards that were claimed for a move that has not come about."""
        if self._claim and self._joining:
            self._claim.keep({card: rank for rank, card in enumerate(self.placement.plan.cards)})
        self._joining = []

    def _new_rebalancer(self) -> Rebalancer:
        request = self._planner.request
        plan = self.placement.plan
        return Rebalancer(self._planner.timeline(plan), plan.split, request.frees_reals, request.frees_fakes)

    def _price_with(self, link: Link) -> None:
        """Takes the link that the ranks have timed in place of the one that the plan was made for."""
        before = self.placement.plan.estimate
        plan = self._planner.linked(self.placement, link)
        self.placement = dataclasses.replace(self.placement, plan=plan)
        self._rebalancer = self._rebalancer and self._new_rebalancer()
        self._write(plan)
        if before and plan.estimate:
            is_same = abs(plan.estimate.price.sec_per_kimg / before.price.sec_per_kimg - 1) < _SAME_PRICE
            is_same = is_same and bool(plan.estimate.fewer_machines) == bool(before.fewer_machines)
            RUN_LOG.info(
                f"Gradients travel at {link} (measured).\n" if is_same else f"{times_table(plan, plan.estimate)}\n"
            )

    def _rebalancing(self, report: RankTiming) -> Rebalancing | None:
        move = self._rebalancer and self._rebalancer.observe(report.seconds)
        sharing = move and self._planner.reshared(self.placement, move.split)
        if not (self._rebalancer and move and sharing):
            return None
        reason = self._why(move)
        RUN_LOG.info(printable(f"Rebalanced at {report.kimg:g} kimg. {reason}"))
        self._rebalancer.moved(move.split)
        self.placement = self.placement.with_sharing(sharing)
        self._write(sharing.plan)
        return Rebalancing(sharing, reason)

    def _write(self, plan: Plan) -> None:
        if self._folder.opened:
            with writing("the plan"):
                write_text(self._folder.opened.handle / "plan.json", plan_json(plan))

    def _why(self, move: Move) -> str:
        return (
            f"{self.placement.name_rank(move.slowest)} took {move.lag:.1f} times as long as the quickest, so the "
            f"shares are now: {move.split}. That should be {move.gain - 1:.0%} faster."
        )


def _named(cards: list[Card]) -> str:
    return first_few(list(map(str, cards)), 16)
