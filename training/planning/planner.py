"""Plans a run from start to finish: chooses and claims its cards, tries them, and agrees with the other machines.

The first plan rests on estimates. Trials then test it on the cards, and what they find may change it, so `Planner`
alternates between the two until every rank has passed at its planned micro-batch. With several machines, each claims
and tries its own cards, and all adopt one plan.

The same object plans again later: after a rank has run out of memory or lost its card, when the rebalancer proposes
other shares, and when the run gains or releases cards. All that is for --batch. Under --batch-start, `for_step` then
shares each smaller batch among the same cards, which needs no further claim and no trial.
"""

import copy
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence

from dnnlib.errors import InputError, NoCardError, ReportedError
from dnnlib.text import first_few
from gpu_planner.cards.card import Card, Inventory, best_first, in_rank_order
from gpu_planner.cards.cuda import ask_cuda
from gpu_planner.cards.discovery import discover, refresh
from gpu_planner.cards.links import Link
from gpu_planner.claims.claims import Claim
from gpu_planner.claims.waiting import book
from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.plan import Plan, Rank
from gpu_planner.plans.request import Request, Span, request_of
from gpu_planner.plans.selection import Shortlist, least_work, shortlist
from gpu_planner.plans.shares import FakesBalancer, plan_for_cpus, share_out, timing_of
from gpu_planner.plans.simulator import Timeline
from gpu_planner.torch_check import check_torch
from training.inputs import Inputs
from training.launch.nodes import Nodes, torchrun_setting
from training.launch.task import Placement, Sharing
from training.planning.fingerprint import shared_settings
from training.planning.forecast import forecast_of
from training.planning.placement import PlacementBuilder, pace_of, plan_like
from training.planning.trials import TrialRunner
from training.planning.workload import TrainingWorkload, Trial
from training.worker.deadline import TimeLimit

# A run takes more cards only if its busiest card's work would grow by at most 2%, and its whole step by at most 10%.
# The step gets more leeway, because its waits depend on a link to the new cards that has not been timed.
_MAX_SLOWDOWN = 1.02
_MAX_SLOWDOWN_WITH_WAITS = 1.1


class Planner:
    """Makes a run's Placement.

    Without a `claim` it plans a dry run, which starts no trials but uses cached ones. `home_node` is the machine that
    has the run's folder, and so must have rank 0. `split` has the shares of an earlier run, if they are to be kept.
    A dry run may plan `as_if_free`, for the cards as they will be once all other jobs have left them.
    """

    def __init__(
        self,
        inputs: Inputs,
        nodes: Nodes,
        claim: Claim | None,
        home_node: int | None = None,
        environment: Mapping[str, str] = os.environ,
        split: Split | None = None,
        as_if_free: bool = False,
    ) -> None:
        config = inputs.config
        self._inputs = inputs
        self._nodes = nodes
        self._claim = claim
        self._home_node = home_node
        self._as_if_free = as_if_free
        self._rig = config.rig
        derived_batch = None if config.batch and not config.batch_split else inputs.recipe.batch
        self._request = dataclasses.replace(request_of(config), derived_batch=derived_batch)
        if split:
            self._request = _with_fixed_split(self._request, split)
        if self._request.gpus == "auto" and (processes := torchrun_setting("LOCAL_WORLD_SIZE", 1)) > 1:
            self._request = dataclasses.replace(self._request, at_most=processes)
        # `_request` is narrowed as the run's cards change, while this stays what the user asked for.
        self._original_request = self._request
        if isinstance(self._original_request.gpus, Span) and (nodes.count > 1 or config.in_process):
            how = "--in-process" if config.in_process else "several machines"
            raise InputError(
                f"--gpus {self._original_request.gpus} cannot grow with {how}. Give a count, or the cards."
            )
        # Where simulated GPUs share a real card, CUDA_VISIBLE_DEVICES is about that card.
        self._environment = {} if config.rig_device == "cuda" else environment
        self._workload = TrainingWorkload(inputs)
        self._placement_builder = PlacementBuilder(inputs, nodes, self._workload)
        self._trial_runner = TrialRunner(inputs, nodes, self._workload, self._placement_builder)
        self._torch_checked_on: set[str | None] = set()
        self._recovering = False
        self._trials_allowed = True
        # These are the cards as they were last seen, and those from which the last plan was made.
        self._inventory = Inventory(())
        self._chosen = Shortlist(())
        # These are the estimated seconds per kimg on those cards, for --batch and for each smaller batch to come.
        self._paces: dict[int, float] = {}
        self._network: Link | None = None
        self._timed_link: tuple[frozenset[Card], Link] | None = None

    @property
    def request(self) -> Request:
        return self._original_request

    @property
    def inventory(self) -> Inventory:
        return self._inventory

    def place(self) -> Placement:
        """Makes the run's first placement."""
        if self._nodes.count > 1:
            request = self._request
            planning = {
                "--balance": request.balance,
                "--balance-fakes": request.frees_fakes,
                "--batch-split": request.split,
                "--batch-gpu": request.max_micro_batch,
            }
            modes = {"--rig": bool(self._rig), "--dry-run": not self._claim}
            self._nodes.agree(shared_settings(self._inputs) | planning | modes)
            self._network = self._trial_runner.time_network()
        return self._plan_and_try()

    def with_forecast(self, placement: Placement, limit: TimeLimit) -> Placement:
        """Adds to the first placement how far the run gets within --max-time, if it has one."""
        if not self._inputs.config.max_time:
            return placement
        # A run has used some of its time already, perhaps by waiting for cards.
        spent = limit.seconds - (limit.end - time.monotonic()) if self._claim else 0
        forecast = forecast_of(self._inputs, placement, self._workload, self._paces, limit, spent)
        return dataclasses.replace(placement, plan=dataclasses.replace(placement.plan, forecast=forecast))

    def for_step(self, placement: Placement, step: int) -> Placement:
        """Returns the placement for the batch of that step. It is the given one, if that has the right batch."""
        batch = self._inputs.recipe.stage_at(step).batch
        if batch == placement.plan.batch:
            return placement
        self._workload.set_steps_done(step)
        full = placement.full_plan
        full = dataclasses.replace(full, ranks=tuple(map(self._workload.within_limit, full.ranks)))
        if batch == full.batch:
            return self._priced(self._placement_builder.placement(full, self._chosen))
        plan = self._nodes.decide(lambda: self._smaller_plan(full, batch))
        return dataclasses.replace(self._placement_builder.placement(plan, self._chosen), later_plan=full)

    def place_without_trials(self) -> Placement:
        """Places the run by estimates alone, after a trial has crashed. The cards are claimed all the same."""
        self._trials_allowed = False
        return self._plan_and_try()

    def plan_after_failure(self, placement: Placement, out_of_memory: int | None) -> tuple[Placement, list[str]]:
        """Plans again after a failure. `out_of_memory` is the rank that ran out of memory, if one did.

        The plan changes only if it must. The changes are also returned in words.
        """
        plan = placement.plan
        node = self._nodes.number
        ranks = list(plan.ranks)
        gone = {card: "gone" for part in self._nodes.gather(self._lost_cards(placement.full_plan)) for card in part}
        if out_of_memory is not None and not gone:
            rank = ranks[out_of_memory]
            if placement.compute.invariant and rank.card and self._workload.give_second_chance(rank.card):
                change = f"The rank on {rank.place} tries again, and spends no memory on speed."
                return placement.with_sharing(self._placement_builder.sharing(plan)), [change]
            if rank.micro_batch > self._workload.unit_size:
                ranks[out_of_memory] = self._workload.halved(rank, master=out_of_memory == 0)
                change = f"The micro-batch on {rank.place} goes from {rank.micro_batch} to {rank.micro_batch // 2}."
                return dataclasses.replace(
                    placement,
                    plan=dataclasses.replace(plan, ranks=tuple(ranks)),
                    ranks_with_spare_memory=placement.ranks_with_spare_memory - {out_of_memory},
                    graphed=placement.graphed - {out_of_memory},
                ), [change]
            least = least_work(self._workload)
            if rank.card is None:
                too_much = f"{least.capitalize()} at a time is too much for {rank.place}."
                raise ReportedError(f"{too_much} {self._workload.advice}")
            gone[rank.card] = f"unable to hold {least}"
        if not gone:
            return placement, []

        changes = [f"Going on without {card}, which is {why}." for card, why in gone.items()]
        left = [card for card in placement.full_plan.cards if card not in gone]
        home_node = self._home_node = ranks[0].node
        if not any(card.node == home_node for card in left):
            causes = first_few([f"{card} is {why}" for card, why in gone.items()])
            raise NoCardError(f"No card is left{'' if home_node is None else f' on node {home_node}'}: {causes}.")
        own = tuple(str(card.uuid) for card in left if card.node == node)
        master_stays = self._request.master is not None and ranks[0].card == left[0] and node == home_node
        self._restrict_to(own, left[0].uuid if master_stays else None)
        return self._plan_and_try(), changes

    def give_up_graphs(self, placement: Placement) -> Placement:
        """Returns the placement without CUDA graphs. Those for other batches or cards will have none either."""
        self._workload.graphs_failed = True
        return dataclasses.replace(placement, graphed=frozenset())

    def reprice_with_link(self, placement: Placement, link: Link) -> Plan:
        """Learns the link that the placement's ranks have timed, and returns their plan as priced with it."""
        self._timed_link = frozenset(placement.plan.cards), link
        if placement.later_plan:
            return placement.plan
        return self._placement_builder.priced(placement, self._chosen, self._sharing_request, self._linked_workload)

    def timeline(self, plan: Plan) -> Timeline:
        """Returns the steps of the plan's ranks while they run, for any shares."""
        workload = self._linked_workload.while_running()
        capacities = FakesBalancer(plan.batch, self._request.max_micro_batch, workload).capacities(plan.division)
        return workload.timeline(plan.division, capacities)

    def with_new_shares(self, placement: Placement, split: Split) -> Sharing | None:
        """Returns how the placement's ranks would take those shares, or None if one would not fit."""
        plan = placement.plan
        chosen = Shortlist(tuple(plan.cards), why_master="it stays")
        request = _with_fixed_split(Request(max_micro_batch=self._request.max_micro_batch), split)
        try:
            ranks = share_out(chosen, request, plan.batch, self._workload.while_running()).ranks
        except ReportedError:
            return None
        # The estimated waiting was based on speeds that no longer hold.
        plan = dataclasses.replace(plan, ranks=tuple(dataclasses.replace(rank, waiting=None) for rank in ranks))
        # The same ranks keep using CUDA graphs, since the speeds were measured that way and no trial can run now.
        return self._placement_builder.sharing(plan)._replace(graphed=placement.graphed)

    def worth_adding(self, plan: Plan, free: Sequence[Card]) -> list[Card]:
        """Returns those of the free cards that the run would use, unless it would be slower with them."""
        if self._inputs.config.invariant:
            # A card of another model may give other bits, and nobody has chosen it.
            free = [card for card in free if any(card.name == own.name for own in plan.cards)]
        fitting = [card for card in best_first(free) if self._workload.fits(card, 2, 1, master=True)]
        most = self._original_request.most_cards
        offered = fitting[: None if most is None else max(most - len(plan.cards), 0)]
        if not offered:
            return []
        cards = [*plan.cards, *offered]
        workload = copy.copy(self._planning_workload)
        workload.learn(self._trial_runner.cached(offered), cards)
        named = plan.cards[0] if self._request.master is not None else None
        try:
            grown = share_out(Shortlist(in_rank_order(cards, named)), self._original_request, plan.batch, workload)
        except ReportedError:
            return []
        after, before = (timing_of(each.division, workload) for each in (grown, plan))
        if max(after.work) > _MAX_SLOWDOWN * max(before.work) or after.step > _MAX_SLOWDOWN_WITH_WAITS * before.step:
            return []
        return [card for card in offered if card in grown.cards]

    def move_to_cards(self, plan: Plan, cards: Sequence[Card], steps_done: int) -> Placement:
        """Plans for those cards, which the run has claimed, in place of the plan's."""
        uuids = tuple(str(card.uuid) for card in cards)
        master = plan.cards[0].uuid if self._request.master is not None and plan.cards[0].uuid in uuids else None
        self._restrict_to(uuids, master)
        self._workload.set_steps_done(steps_done)
        return self._plan_and_try()

    def refresh_inventory(self) -> Inventory:
        """Returns new readings of the cards, without asking CUDA."""
        return self._discover() if self._rig else refresh(self._inventory)

    def _restrict_to(self, uuids: tuple[str, ...], master: str | None) -> None:
        self._request = dataclasses.replace(
            self._request, gpus=uuids, master=master, split=None, fakes_split=None, min_free_mib=None, wait=0
        )
        self._recovering = True

    def _lost_cards(self, plan: Plan) -> list[Card]:
        own = [card for card in plan.cards if card.node == self._nodes.number]
        present = {card.uuid: card for card in self._discover().visible if not card.problem} if own else {}

        def works(card: Card) -> bool:
            return card.uuid in present and bool(self._rig or not ask_cuda(os.environ, card.uuid).error)

        return [card for card in own if not works(card)]

    def _plan_and_try(self) -> Placement:
        """Alternates between planning and trials, until every rank of the plan has passed its trial."""
        chosen = self._choose_cards()
        while True:
            plan, untried = self._nodes.decide(lambda: self._plan(chosen))  # noqa: B023 (it is called at once)
            if not untried:
                break
            if self._trial_runner.try_ranks(untried, chosen):
                chosen = self._choose_cards()
        if self._claim:
            self._claim.keep_only(
                {card: rank for rank, card in enumerate(plan.cards) if card.node == self._nodes.number}
            )
        self._chosen = chosen
        return self._priced(self._placement_builder.placement(plan, chosen))

    def _priced(self, placement: Placement) -> Placement:
        """Gives a placement for --batch its estimate, which allows for any smaller batches that come first."""
        full = placement.plan
        request = self._sharing_request
        stages = self._workload.stages
        plans = [full, *(self._smaller_plan(full, batch) for batch, _ in stages if batch != full.batch)]
        paces = {plan.batch: pace_of(plan, request, self._linked_workload, placement.threads) for plan in plans}
        self._paces = paces
        extra = sum(len(images) / 1000 * (paces[batch] - paces[full.batch]) for batch, images in stages)
        self._workload.extra_seconds = extra
        plan = self._placement_builder.priced(placement, self._chosen, request, self._linked_workload)
        return dataclasses.replace(placement, plan=plan)

    def _smaller_plan(self, full: Plan, batch: int) -> Plan:
        """Shares a smaller batch among the plan's cards. None takes more at once than it has been tried with."""
        chosen = Shortlist(tuple(full.cards), full.skipped, simulated=full.simulated, why_master="it stays")
        plan = plan_like(full, batch, chosen, self._sharing_request, self._planning_workload)
        ranks = plan.ranks
        if not self._inputs.config.invariant:
            most = {(rank.node, rank.card): rank.micro_batch for rank in full.ranks}
            ranks = tuple(
                dataclasses.replace(rank, micro_batch=min(rank.micro_batch, most[rank.node, rank.card]))
                for rank in ranks
            )
            if len(ranks) == 1:
                ranks = (self._workload.with_room_to_join(ranks[0]),)
        return dataclasses.replace(plan, ranks=ranks, notes=(), forecast=full.forecast)

    @property
    def _linked_workload(self) -> TrainingWorkload:
        return self._workload.with_links(self._network, self._timed_link)

    @property
    def _planning_workload(self) -> TrainingWorkload:
        """The workload by which the shares are chosen. In a deterministic run, no timing may bear on them."""
        return self._workload if self._inputs.config.deterministic else self._linked_workload

    @property
    def _sharing_request(self) -> Request:
        """The request by which to share the batch. Under a range such as 2:6, its rules outlast a change of cards."""
        grows = isinstance(self._original_request.gpus, Span)
        return dataclasses.replace(self._request, gpus=self._original_request.gpus) if grows else self._request

    def _choose_cards(self) -> Shortlist:
        """Claims this machine's cards, and merges them and their cached trials with those of the other machines."""
        if self._as_if_free:
            inventory = self._discover()
            idle = (dataclasses.replace(card, free_mib=card.best_free_mib, utilization=0) for card in inventory.cards)
            own = shortlist(dataclasses.replace(inventory, cards=tuple(idle)), self._request, self._workload)
        elif self._request.gpus:
            own = book(self._discover, self._request, self._workload, self._claim)
        else:
            # The request names no cards only after a failure, on a machine that has none left.
            own = Shortlist(())
        self._check_cards(self._placement_builder.real_cards(own.cards))
        lists, trials = zip(*self._nodes.gather((own, self._trial_runner.cached(own.cards))), strict=True)
        chosen = own if self._nodes.count == 1 else _merged(lists, self._home_node, self._recovering)
        self._workload.learn({card: trial for known in trials for card, trial in known.items()}, chosen.cards)
        return chosen

    def _discover(self) -> Inventory:
        inventory = discover(self._rig, self._environment, self._request.load_window)
        cards = tuple(dataclasses.replace(card, node=self._nodes.number) for card in inventory.cards)
        self._inventory = dataclasses.replace(inventory, cards=cards)
        return self._inventory

    def _check_cards(self, cards: tuple[Card, ...]) -> None:
        for card in cards:
            if self._inputs.config.precision == "bf16" and card.capability and card.capability < (8, 0):
                raise InputError(
                    f"--precision bf16: {card} has no bfloat16, which takes capability 8.0. Use auto or fp16."
                )
        if self._claim and not self._torch_checked_on.issuperset(card.uuid for card in cards):
            check_torch(cards)
            self._torch_checked_on.update(card.uuid for card in cards)

    def _plan(self, chosen: Shortlist) -> tuple[Plan, list[Rank]]:
        """Returns a plan, and the ranks that have yet to be tried. The plan holds only once there are none."""
        request = self._sharing_request
        batch = self._inputs.recipe.batch
        workload = self._planning_workload
        if not chosen.cards:
            nodes: list[int | None] = [None]
            if self._nodes.count > 1:
                nodes = [*sorted(range(self._nodes.count), key=lambda node: node != self._home_node)]
            return plan_for_cpus(chosen, request, batch, nodes, workload), []
        # Simulated GPUs have no memory to test, so they get trials only if their speed decides the shares.
        trials_help = not self._rig or request.frees_reals
        runs_trials = self._claim is not None and self._trials_allowed and trials_help
        # Timings vary, so they must not decide a deterministic run's shares.
        times_cards = runs_trials and not self._inputs.config.deterministic
        if times_cards and not workload.measured and (untimed := self._untimed(chosen)):
            return Plan(()), untimed
        plan = share_out(chosen, request, batch, workload)
        if self._rig or not runs_trials:
            return plan, []
        return plan, [r for r in plan.ranks if r.card and r.micro_batch > (workload.trial(r.card) or Trial(0)).passed]

    def _untimed(self, chosen: Shortlist) -> list[Rank]:
        """Returns a rank to try for each card without timings. All are timed before any is left out for being slow."""
        batch = self._inputs.recipe.batch
        workload = self._workload
        if len(chosen.cards) == 1 or batch == 1:
            return []
        plan = share_out(chosen, dataclasses.replace(self._request, gpus="all", balance="vram"), batch, workload)
        if len(plan.ranks) == 1:
            return []
        planned = {rank.card: rank for rank in plan.ranks}
        return [
            planned.get(card, Rank(card, 1, 1, node=card.node))
            for card in chosen.cards
            if not (workload.trial(card) or Trial(0)).sample_seconds and workload.fits(card, 1, 1, master=True)
        ]


def _with_fixed_split(request: Request, split: Split) -> Request:
    return dataclasses.replace(request, split=split.reals, fakes_split=split.fakes, balance_fakes=False)


def _merged(lists: tuple[Shortlist, ...], home_node: int | None, recovering: bool) -> Shortlist:
    """Merges the machines' shortlists into one.

    The master is the largest card anywhere, or the first that a machine names, provided that it is on the home node.
    """
    notes = tuple(f"Node {node}: {note}" for node, one in enumerate(lists) for note in one.notes)
    simulated = any(one.simulated for one in lists)
    without_cards = [node for node, one in enumerate(lists) if not one.cards]
    if len(without_cards) == len(lists):
        return Shortlist((), notes=notes, simulated=simulated)
    if without_cards and not recovering:
        node = without_cards[0]
        raise InputError(f"Node {node} has no card, while others have. Leave it out. {' '.join(lists[node].notes)}")
    named, why = next(((one.cards[0], one.why_master) for one in lists if one.why_master), (None, ""))
    cards = in_rank_order([card for one in lists for card in one.cards], named)
    if home_node is not None and cards[0].node != home_node:
        cards = in_rank_order(cards, lists[home_node].cards[0])
        why = "its machine has the run folder"
    return Shortlist(cards, tuple(pair for one in lists for pair in one.skipped), notes, simulated, why)
