"""Runs the trials of a run's cards, and keeps their results. It also times the network between machines."""

import dataclasses
import logging
from collections.abc import Sequence

from dnnlib.files import Memo
from dnnlib.text import counted
from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link
from gpu_planner.plans.plan import Plan, Rank
from gpu_planner.plans.selection import Shortlist
from gpu_planner.plans.workload import largest_micro_batch
from training.inputs import Inputs
from training.launch.health import Cause, Failure
from training.launch.launcher import Launcher, run_side_by_side
from training.launch.nodes import Nodes
from training.launch.task import RankContext, Task
from training.planning.fingerprint import cost_key
from training.planning.placement import PlacementBuilder, paces_of
from training.planning.workload import TrainingWorkload, Trial
from training.worker.tasks import LinkTask, starting_up

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrialTask(Task):
    """The task of trying a micro-batch on one card."""

    inputs: Inputs
    earlier: Trial  # what is known of the card so far

    title = "The trial"

    def run(self, rank: RankContext) -> Trial:
        with starting_up(rank):
            from training.planning.trial_steps import try_card

            return try_card(self.inputs, rank, self.earlier)


class TrialRunner:
    """Tries ranks on their cards, and tells the workload what it has found."""

    def __init__(self, inputs: Inputs, nodes: Nodes, workload: TrainingWorkload, placer: PlacementBuilder) -> None:
        self._inputs = inputs
        self._nodes = nodes
        self._workload = workload
        self._placement_builder = placer
        self._rig = inputs.config.rig

    def cached(self, cards: Sequence[Card]) -> dict[Card, Trial]:
        return {card: Trial(*known) for card in cards if not self._rig and (known := self._memo(card).get("trial"))}

    def try_ranks(self, ranks: list[Rank], chosen: Shortlist) -> bool:
        """Runs those ranks' trials, and returns whether some card cannot hold even one sample."""
        own = {rank.card: rank for rank in ranks if rank.card and rank.card.node == self._nodes.number}
        try_all = self._time_simulated_gpus if self._rig else self._try_cards
        found = try_all(own, chosen) if own else {}
        everyones = {card: trial for part in self._nodes.gather(found) for card, trial in part.items()}
        self._workload.learn(everyones, chosen.cards)
        return any(trial.refused == 1 for trial in everyones.values())

    def time_network(self) -> Link:
        """Times an all-reduce between one process on each machine. It uses no card, so a dry run can do it too."""
        plan = Plan(tuple(Rank(None, 1, 1, node=node) for node in range(self._nodes.count)))
        placement = dataclasses.replace(self._placement_builder.placement(plan, Shortlist(())), cards=())
        launcher = Launcher(self._nodes, dataclasses.replace(self._inputs.config, in_process=None))
        outcome = launcher.launch(LinkTask(), placement)
        if isinstance(outcome, Failure):
            raise outcome.error()
        if outcome:
            raise SystemExit(outcome)
        return self._nodes.decide(lambda: launcher.result)

    def _time_simulated_gpus(self, own: dict[Card, Rank], chosen: Shortlist) -> dict[Card, Trial]:
        """Times one simulated GPU of each speed. They run together, as in training, since they share the CPU."""
        _log.info("Timing the simulated GPUs.")
        paces = {card: pace for card, pace in paces_of(chosen).items() if card and card in own}
        batch = self._inputs.recipe.batch
        ranks = {}
        for pace, card in {pace: card for card, pace in paces.items()}.items():
            share = max(1, min(round(batch * pace / sum(paces.values())), batch - 1))
            size = largest_micro_batch(self._workload, card, share, self._inputs.config.batch_gpu, master=True)
            ranks[card] = Rank(card, share, max(size, 1), node=card.node)
        timed = {paces[card]: trial for card, trial in self._run_trials(ranks, chosen).items()}
        return {card: timed[pace] for card, pace in paces.items()}

    def _try_cards(self, own: dict[Card, Rank], chosen: Shortlist) -> dict[Card, Trial]:
        _log.info(f"Trying the step on {counted(len(own), 'card')}, once for each card and recipe.")
        found = self._run_trials(own, chosen)
        for card, trial in found.items():
            if trial.refusal:
                reason = trial.refusal.partition(". ")[0]
                _log.info(f"A micro-batch of {own[card].micro_batch} did not run on {card}: {reason}.")
            if (
                trial.passed and not self._placement_builder.kernel_fault
            ):  # The next run gives the kernels another chance.
                self._memo(card).put("trial", trial)
        return found

    def _run_trials(self, ranks: dict[Card, Rank], chosen: Shortlist) -> dict[Card, Trial]:
        """Runs the trials at once. A faulty kernel spoils its process, so after a crash new ones try plain PyTorch."""
        compute = self._inputs.compute
        work = []
        for card, rank in ranks.items():
            earlier = self._workload.trial(card) or Trial(card.free_mib, precision=compute.precision)
            work.append(
                (
                    TrialTask(self._inputs, earlier),
                    self._placement_builder.placement(Plan((rank,), chosen.simulated), chosen),
                )
            )
        outcomes = run_side_by_side(work, self._inputs.config.hang_seconds)
        failure = next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
        if failure is None:
            return dict(zip(ranks, outcomes, strict=True))
        crashed = failure.cause is Cause.KERNEL_FAULT or failure.gist
        if not crashed or compute.kernels != "auto" or self._placement_builder.kernel_fault:
            raise failure.error()
        headline = failure.text.partition("\n")[0]
        self._placement_builder.kernel_fault = (
            failure.text if headline == failure.text else f"{headline}{failure.gist}."
        )
        _log.warning(f"trying again without the kernels. {self._placement_builder.kernel_fault}")
        return self._run_trials(ranks, chosen)

    def _memo(self, card: Card) -> Memo:
        inputs = self._inputs
        return Memo(
            "trials", (cost_key(inputs.recipe, inputs.dataset), inputs.compute, card.uuid, card.free_mib // 1024)
        )
