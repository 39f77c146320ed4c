"""Launches trials on a run's cards, and caches their results.

A trial runs a few real steps on one card, in a process of its own (see trial_steps.py). Running out of memory or
crashing there costs only that process, and the launcher itself never touches CUDA. The cards of a machine are tried at
the same time.

Results are cached by recipe, card and whole GiB of free memory, so a second run starts without trials. The network
between machines is timed here too.
"""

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
    # This is what earlier trials have shown of the card.
    earlier: Trial

    title = "The trial"

    def run(self, rank: RankContext) -> Trial:
        with starting_up(rank):
            from training.planning.trial_steps import try_card

            return try_card(self.inputs, rank, self.earlier)


class TrialRunner:
    """Tries ranks on their cards, and tells the workload what it has found."""

    def __init__(
        self, inputs: Inputs, nodes: Nodes, workload: TrainingWorkload, placement_builder: PlacementBuilder
    ) -> None:
        self._inputs = inputs
        self._nodes = nodes
        self._workload = workload
        self._placement_builder = placement_builder
        self._rig = inputs.config.rig
        self._graphs_failed = False

    def cached(self, cards: Sequence[Card]) -> dict[Card, Trial]:
        return {card: Trial(*known) for card in cards if not self._rig and (known := self._memo(card).get("trial"))}

    def try_ranks(self, ranks: list[Rank], chosen: Shortlist) -> bool:
        """Runs those ranks' trials, and returns whether some card cannot hold even the least micro-batch."""
        own = {rank.card: rank for rank in ranks if rank.card and rank.card.node == self._nodes.number}
        try_all = self._time_simulated_gpus if self._rig else self._try_cards
        found = try_all(own, chosen) if own else {}
        results = {card: trial for part in self._nodes.gather(found) for card, trial in part.items()}
        self._workload.learn(results, chosen.cards)
        return any(trial.refused and trial.refused <= self._workload.unit_size for trial in results.values())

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
            # A result without the kernels is not cached, so that the next run gives them another chance.
            if trial.passed and not self._placement_builder.kernel_fault:
                self._memo(card).put("trial", trial)
        return found

    def _run_trials(self, ranks: dict[Card, Rank], chosen: Shortlist) -> dict[Card, Trial]:
        """Runs the trials side by side.

        A faulty graph or kernel corrupts its process. So a crash or a hang with CUDA graphs is followed by new trials
        without them. Under `--kernels auto`, any other crash is followed by new trials without kernels.
        """
        compute = self._inputs.compute
        work = []
        for card, rank in ranks.items():
            earlier = self._workload.trial(card) or Trial(card.free_mib, precision=compute.precision)
            placement = self._placement_builder.placement(Plan((rank,), chosen.simulated), chosen)
            if self._graphs_failed:
                earlier = earlier._replace(graphs_up_to=0)
                placement = dataclasses.replace(placement, compute=dataclasses.replace(placement.compute, graphs=False))
            work.append((TrialTask(self._inputs, earlier), placement))
        outcomes = run_side_by_side(work, self._inputs.config.hang_seconds)
        failure = next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
        if failure is None:
            return dict(zip(ranks, outcomes, strict=True))
        headline = failure.text.partition("\n")[0]
        summary = failure.text if headline == failure.text else f"{headline}{failure.gist}."
        if failure.with_graphs and failure.cause is not Cause.BAD_INPUT:
            self._graphs_failed = True
            _log.warning(f"trying again without CUDA graphs. {summary}")
            return self._run_trials(ranks, chosen)
        crashed = failure.cause is Cause.KERNEL_FAULT or failure.gist
        if not crashed or compute.kernels != "auto" or self._placement_builder.kernel_fault:
            raise failure.error()
        self._placement_builder.kernel_fault = summary
        _log.warning(f"trying again without the kernels. {summary}")
        return self._run_trials(ranks, chosen)

    def _memo(self, card: Card) -> Memo:
        inputs = self._inputs
        return Memo(
            "trials", (cost_key(inputs.recipe, inputs.dataset), inputs.compute, card.uuid, card.free_mib // 1024)
        )
