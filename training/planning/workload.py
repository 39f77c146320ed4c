"""What training needs of a card, as the planner asks it: from the memory model, and from trials where there are any.

What trials have shown of a card.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gpu_planner.cards.card import Card
from gpu_planner.cards.catalogue import P100_CAPABILITY, P100_HARDWARE, rates_of
from gpu_planner.cards.links import BETWEEN_PROCESSES, Link, usual_link
from gpu_planner.plans.plan import Rank
from gpu_planner.plans.simulator import OVERLAP_LOSS, Timeline
from gpu_planner.plans.workload import Division, Fakes, Workload, room_mib
from metrics.catalogue import DEFAULT, METRICS, Metric
from torch_utils.kernels.limits import MAX_ELEMENTS
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings, RunConfig
from training.config.sizes import ImageShape
from training.engine.phases import fake_counts, has_whole_step
from training.engine.schedule import choose_micro_batch_sizes, grid_micro_batch
from training.inputs import Inputs, asked_metrics
from training.launch.task import CONTEXT_MIB
from training.planning.memory_model import MemoryModel
from training.planning.time_model import RECOMPUTING, RankCost, StepCost, card_cost, cpu_cost, step_timeline


class Trial(NamedTuple):
    """What a card has shown of this recipe, with about `free_mib` of its memory free."""

    free_mib: int
    passed: int = 0  # the largest micro-batch that ran
    refused: int | None = None  # the smallest that ran out of memory
    precision: str = "auto"
    kernels: bool = True
    overhead_seconds: float = 0  # of each micro-batch
    sample_seconds: float = 0  # 0 until it has been timed
    refusal: str = ""  # the error, if the latest trial did not run
    graphs_up_to: int = 0  # the largest micro-batch at which CUDA graphs were faster
    phase_parts: dict[str, float] | None = None  # each phase's part of the mean step, once it has been timed

    def after(self, micro_batch: int, refusal: str = "") -> "Trial":
        """Returns the trial with that micro-batch recorded as passed, or as refused with that error."""
        if not refusal:
            return self._replace(passed=max(self.passed, micro_batch), refusal="")
        passed = self.passed if self.passed < micro_batch else 0
        return self._replace(passed=passed, refused=micro_batch, refusal=refusal)

    def on(self, card: Card) -> "Trial":
        """Returns the trial as it applies to the card now. If its free memory has changed, what fitted is forgotten."""
        if card.free_mib // 1024 == self.free_mib // 1024:
            return self
        return self._replace(free_mib=card.free_mib, passed=0, refused=None)

    def allows(self, micro_batch: int) -> bool:
        """Says whether a micro-batch may fit: it has passed, or is a quarter under any refused one, to save trials."""
        return self.refused is None or micro_batch <= max(self.passed, self.refused * 3 // 4)


# Memory besides the tensors. These are allowances, not measurements: a trial has the last word.
NCCL_MIB = 300
_WORKSPACE_MIB = 256  # cuDNN's, or Winograd's
# Torch's allocator reserves so much more than the tensors take. On a card that is short, it gives blocks back.
_USUAL_GAPS = 0.5
_LEAST_GAPS = 0.2
_ROOMY_GAPS = 0.3  # of the larger peak of a rank that has memory to spare
# A rank that takes more fakes than reals at once needs this much more: the allocator's blocks from the reals' pass are
# too small to be reused for the fakes.
_FURTHER_GAPS = 0.4

_USUALLY_FREE = 0.9  # of a card's memory
_COLLECTIVES = 5  # in a step, with the exchanges of features


class TrainingWorkload(Workload):
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._compute = inputs.compute
        self._trials: dict[tuple[int | None, str | None], Trial] = {}
        self._models: dict[object, MemoryModel] = {}
        self._tensor_mib: dict[object, float] = {}
        self._limits: dict[tuple[int | None, str | None], int] = {}  # each card's cap, after it ran out of memory
        recipe = inputs.recipe
        compute = inputs.compute
        self._costs: dict[object, StepCost] = {}
        self._kernels_work = True  # in every trial
        self._running = False
        self._recipes = {recipe.batch: recipe}
        self.network: Link | None = None  # between the machines, as timed before planning
        self._timed_link: tuple[frozenset[Card], Link] | None = None  # as those cards' ranks have timed it
        self.leave_out(inputs.checkpoint.step if inputs.checkpoint else 0)
        self._metrics = _expected_metrics(inputs.config)
        self._sample_elements = _largest_activation(recipe, inputs.dataset.shape)
        heavy = [f"--precision {compute.precision}"] if compute.precision in ("fp32", "fp64") else []
        heavy += ["--fp32"] * (not recipe.num_fp16_res) + ["--kernels off"] * (compute.kernels == "off")
        self.advice = "It needs less with a smaller --resolution, --cbase or --cmax"
        self.advice += f", or without {' and '.join(heavy)}." if heavy else "."

    def leave_out(self, steps_done: int) -> None:
        """Counts only the steps after those in the time that is left."""
        self.samples = max(self._inputs.recipe.steps - steps_done, 0) * self._inputs.recipe.batch

    def while_running(self) -> "TrainingWorkload":
        """Returns the workload of ranks that are at work, and so can have no further trial."""
        running = copy.copy(self)
        running._running = True
        running._costs = {}
        return running

    def with_links(self, network: Link | None, timed: tuple[frozenset[Card], Link] | None) -> "TrainingWorkload":
        """Returns the workload with the link between the machines, and the one that some cards' ranks have timed."""
        linked = copy.copy(self)
        linked.network = network
        linked._timed_link = timed
        return linked

    def trial(self, card: Card) -> Trial | None:
        trial = self._trials.get((card.node, card.uuid))
        return trial and trial.on(card)

    def learn(self, trials: dict[Card, Trial], cards: Sequence[Card]) -> None:
        """Records the trials. Times are used once all of `cards` have them, as they do not compare with estimates."""
        self._trials |= {(card.node, card.uuid): trial for card, trial in trials.items()}
        self._kernels_work = all(trial.kernels for trial in self._trials.values())
        self.measured = bool(cards) and all((trial := self.trial(card)) and trial.sample_seconds for card in cards)

    def halved(self, rank: Rank, master: bool) -> Rank:
        """Halves the micro-batch of a rank that has run out of memory. Later plans keep to that size too."""
        card = rank.card
        size = rank.micro_batch // 2
        if card is None:
            return dataclasses.replace(rank, micro_batch=size)
        self._limits[card.node, card.uuid] = size
        need = self.need_mib(card, rank.share, size, master, rank.fakes)
        return dataclasses.replace(rank, micro_batch=size, predicted_mib=need)

    def compute(self, card: Card | None) -> ComputeSettings:
        compute = self._compute
        trial = card and self.trial(card)
        return dataclasses.replace(compute, precision=trial.precision) if trial else compute

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> int:
        """Returns what the rank will take. That is more on a card with memory to spare, and less on a full one."""
        if ample := self._mib_at_full_speed(card, share, micro_batch, master, fakes):
            return ample
        least, usual = (
            self._mib(card, share, micro_batch, master, fakes, False, gaps)
            for gaps in (_LEAST_GAPS, _USUAL_GAPS + _further_gaps(share, micro_batch, fakes))
        )
        return min(usual, max(least, room_mib(card)))

    def has_spare_memory(self, rank: Rank, master: bool) -> bool:
        return bool(rank.card and self._mib_at_full_speed(rank.card, rank.share, rank.micro_batch, master, rank.fakes))

    def wants_graphs(self, rank: Rank) -> bool:
        if self._compute.graphs is not None:
            return self._compute.graphs
        trial = rank.card and self.trial(rank.card)
        return bool(trial and rank.micro_batch <= trial.graphs_up_to)

    def fits(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> bool:
        trial = self.trial(card)
        if micro_batch > self._limits.get((card.node, card.uuid), micro_batch) or (
            trial and not trial.allows(micro_batch)
        ):
            return False
        is_untried = self._running and not self._inputs.config.rig and trial and micro_batch > trial.passed
        if is_untried and not self._mib_at_full_speed(card, share, micro_batch, master, fakes):
            return False  # No trial can confirm it now, so it must fit with memory to spare.
        return self._kernels_can_index(micro_batch, master) and super().fits(card, share, micro_batch, master, fakes)

    def seconds(self, card: Card, share: int, micro_batch: int) -> float:
        return self._seconds(self._cost(card), share, micro_batch)

    def cpu_seconds(self, rank: Rank, threads: int) -> float:
        cost = cpu_cost(self._inputs.recipe, self._inputs.dataset.shape, self._compute, threads)
        return self._seconds(cost, rank.share, rank.micro_batch)

    def _seconds(self, cost: StepCost, share: int, micro_batch: int) -> float:
        micro_batches = 1
        again = 1.0
        if share > micro_batch:
            group = min(self._inputs.recipe.group, self._inputs.recipe.batch)
            micro_batches = -(-share // (micro_batch // group * group or micro_batch))  # whole groups, where they fit
            again += RECOMPUTING * max(1 - micro_batch / group, 0)
        shorter, longer = sorted([micro_batches * cost.micro_batch + share * cost.sample, micro_batches * cost.host])
        return (longer + OVERLAP_LOSS * shorter) * again

    def exchange_seconds(self, cards: int) -> float:
        """Estimates what the all-reduces add to a step within one machine, if work hides half of the sending."""
        if cards == 1 or not self._models:
            return 0
        link = BETWEEN_PROCESSES if self._times_processes else usual_link(())
        size = sum(next(iter(self._models.values())).gradient_bytes().values())
        return link.seconds(size / 2, cards) + (_COLLECTIVES - 1) * link.seconds(0, cards)

    def fake_counts(self, batch: int) -> dict[str, int]:
        return fake_counts(self._recipe_for(batch))

    def timeline(self, division: Division, capacities: Sequence[int] | None = None) -> Timeline:
        cards, split, micro_batches = division
        recipe = self._recipe_for(sum(split.reals))
        ranks = []
        for number, (card, most) in enumerate(zip(cards, capacities or micro_batches, strict=True)):
            has_spare_memory = self._mib_at_full_speed(
                card, split.reals[number], micro_batches[number], number == 0, split.fakes_of(number)
            )
            sizes = choose_micro_batch_sizes(
                recipe, self._inputs.dataset.shape, most, bool(has_spare_memory), alone=False
            )
            trial = self.trial(card) if self.measured else None
            ranks.append(RankCost(self._cost(card), sizes, (trial and trial.phase_parts) or {}))
        on_cpu = self._times_processes and self._inputs.config.rig_device != "cuda"
        return step_timeline(recipe, ranks, self._model(cards[0]).gradient_bytes(), self.link(cards), on_cpu)

    def cpu_timeline(self, ranks: Sequence[Rank], threads: int) -> Timeline:
        """Returns the timeline of one CPU rank on each of several machines."""
        recipe = self._inputs.recipe
        dataset = self._inputs.dataset
        cost = cpu_cost(recipe, dataset.shape, self._compute, threads)
        sizes = (choose_micro_batch_sizes(recipe, dataset.shape, rank.micro_batch, alone=False) for rank in ranks)
        gradients = MemoryModel(recipe, dataset, self._compute, None).gradient_bytes()
        costs = [RankCost(cost, each, {}) for each in sizes]
        return step_timeline(recipe, costs, gradients, self.network or BETWEEN_PROCESSES, on_cpu=True)

    def as_searched(self, card: Card) -> Card:
        """In a deterministic run the shares decide the rounding, so they must not follow what happens to be free."""
        if not self._compute.deterministic:
            return card
        return dataclasses.replace(card, free_mib=int(_USUALLY_FREE * card.memory_mib))

    def link(self, cards: Sequence[Card]) -> Link:
        if self._timed_link and self._timed_link[0] == frozenset(cards):
            return self._timed_link[1]
        if self.network and len({card.node for card in cards}) > 1:
            return self.network
        if self._timed_link and len({card.node for card in self._timed_link[0]}) == 1:
            return self._timed_link[1]  # Other cards of that machine are likely to be linked as those are.
        return BETWEEN_PROCESSES if self._times_processes else usual_link(cards)

    @property
    def _times_processes(self) -> bool:
        """Whether the times are those of the processes that simulate the cards, and not those of such cards."""
        return bool(self._inputs.config.rig) and (self.measured or self._running)

    def _recipe_for(self, batch: int) -> Recipe:
        if batch not in self._recipes:
            self._recipes[batch] = dataclasses.replace(self._inputs.recipe, batch=batch)
        return self._recipes[batch]

    def _cost(self, card: Card) -> StepCost:
        compute = self._effective_compute(card)
        key = compute, card.hardware, card.capability, card.speed
        if key not in self._costs:
            self._costs[key] = self._estimated_cost(card, compute)
        if self.measured and (trial := self.trial(card)):  # Those times include the host's.
            return StepCost(trial.sample_seconds, trial.overhead_seconds, in_g=self._costs[key].in_g)
        return self._costs[key]

    def _estimated_cost(self, card: Card, compute: ComputeSettings) -> StepCost:
        recipe = self._inputs.recipe
        shape = self._inputs.dataset.shape
        if self._running and self._inputs.config.rig and self._inputs.config.rig_device != "cuda":
            return cpu_cost(recipe, shape, compute, threads=1)
        if card.hardware and card.capability:
            return card_cost(recipe, shape, compute, rates_of(card.hardware, card.capability))
        if card.speed and compute.graphs is None:
            # A rig file states how fast a card works, so the card is taken to set the pace, as it does under graphs.
            compute = dataclasses.replace(compute, graphs=True)
        return card_cost(recipe, shape, compute, rates_of(P100_HARDWARE, P100_CAPABILITY)).at_speed(card.speed or 1)

    def _effective_compute(self, card: Card) -> ComputeSettings:
        compute = self.compute(card)
        return compute if self._kernels_work else dataclasses.replace(compute, kernels="off")  # All fall back together.

    def _mib_at_full_speed(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes) -> int:
        """Returns what the rank takes if it spends memory on speed, or 0 if the card cannot surely spare that."""
        trial = self.trial(card)
        has_run_out = (card.node, card.uuid) in self._limits or (trial and trial.refused)
        if has_run_out or self._compute.deterministic:  # The rounding would depend on the free memory.
            return 0
        mib = self._mib(
            card, share, micro_batch, master, fakes, True, _ROOMY_GAPS + _further_gaps(share, micro_batch, fakes)
        )
        return mib if mib <= room_mib(card) else 0

    def _mib(
        self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes, has_spare_memory: bool, gaps: float
    ) -> int:
        recipe = self._inputs.recipe
        share = min(share, recipe.batch)
        model = self._model(card)
        key = model, share, micro_batch, master, has_spare_memory, *(fakes or {}).values()
        if key not in self._tensor_mib:
            tensors = model.tensor_bytes(share, micro_batch, master, has_spare_memory, fakes) / 2**20
            for metric in self._metrics:  # which can go down to one image at a time
                tensors = max(tensors, (model.generating_bytes(1) + metric.card_bytes()) / 2**20)
            self._tensor_mib[key] = tensors
        beside = CONTEXT_MIB + _WORKSPACE_MIB + (0 if has_whole_step(recipe, share, fakes) else NCCL_MIB)
        return round(self._tensor_mib[key] * (1 + gaps)) + beside

    def _kernels_can_index(self, micro_batch: int, master: bool) -> bool:
        samples = grid_micro_batch(self._inputs.dataset.shape, micro_batch) if master else micro_batch
        return self._compute.kernels == "off" or samples * self._sample_elements <= MAX_ELEMENTS

    def _model(self, card: Card) -> MemoryModel:
        compute = self._effective_compute(card)
        capability = card.capability or (6, 0)
        kind = (8, 0) if capability >= (8, 0) and compute.allow_tf32 else (7, 0) if capability >= (7, 0) else (6, 0)
        if (compute, kind) not in self._models:
            self._models[compute, kind] = MemoryModel(self._inputs.recipe, self._inputs.dataset, compute, kind)
        return self._models[compute, kind]


def _largest_activation(recipe: Recipe, shape: ImageShape) -> int:
    """Returns the size of a sample's largest tensor: a padded feature map, or the augmentation's doubled image."""
    sizes = recipe.activations_for(shape).values()
    feature_map = max(channels * (height + 1) * (width + 1) for channels, height, width in sizes)
    return max(feature_map, shape.channels * (2 * shape.height + 10) * (2 * shape.width + 10))


def _further_gaps(share: int, micro_batch: int, fakes: Fakes) -> float:
    return _FURTHER_GAPS if fakes and share < min(max(fakes.values()), micro_batch) else 0


def _expected_metrics(config: RunConfig) -> tuple[Metric, ...]:
    """Returns the metrics to keep room for. A dry run with a --resolution and no data stands for a run with data."""
    if (asked := asked_metrics(config)) is not None:
        return asked
    has_data = config.data is not None or (config.dry_run and config.resolution)
    return (METRICS[DEFAULT],) if has_data and not config.benchmark else ()
