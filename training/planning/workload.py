"""Tells gpu_planner what StyleGAN training needs of a card, in memory and in time.

The answers start as estimates, from `MemoryModel` and from time_model.py. As trials report, their results take over: a
micro-batch that ran out of memory no longer fits, and measured times replace the estimated ones.

A rank can run in two ways. By default it saves memory. On a card with memory to spare it uses larger micro-batches for
the regularisers and starts the reals' forward pass early, which is faster. `has_spare_memory` says which applies.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from gpu_planner.cards.card import Card
from gpu_planner.cards.catalogue import P100_CAPABILITY, P100_HARDWARE
from gpu_planner.cards.links import BETWEEN_PROCESSES, Link, usual_link
from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.plan import Rank
from gpu_planner.plans.simulator import OVERLAP_LOSS, Timeline
from gpu_planner.plans.workload import Division, Fakes, Workload, room_mib
from metrics.catalogue import DEFAULT, METRICS, Metric
from torch_utils.kernels.limits import MAX_ELEMENTS
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings, RunConfig
from training.config.sizes import ImageShape
from training.engine.phases import PHASES, fake_counts, has_whole_step, unit_sizes
from training.engine.schedule import MicroBatchSizes, choose_micro_batch_sizes, grid_micro_batch
from training.inputs import Inputs, asked_metrics
from training.launch.task import CONTEXT_MIB
from training.planning.cpu_time import cpu_cost
from training.planning.memory_model import MemoryModel
from training.planning.time_model import RECOMPUTE_OVERHEAD, RankCost, StepCost, card_cost, mean_passes, step_timeline

# A rank needs memory besides its tensors. The figures here are allowances and not measurements, so a trial checks the
# result.
NCCL_MIB = 300
# This is for the workspace of cuDNN, of Winograd's convolutions or of the fused ones.
_WORKSPACE_MIB = 256
# Torch's caching allocator usually reserves this fraction more than the tensors take. When memory runs short it frees
# cached blocks, and then gets by with the minimum.
_USUAL_ALLOCATOR_OVERHEAD = 0.5
_MIN_ALLOCATOR_OVERHEAD = 0.2
# A rank may spend memory on speed only if its larger peak still fits with this overhead.
_ALLOCATOR_OVERHEAD_AT_FULL_SPEED = 0.3
# A rank that takes more fakes than reals at once needs this much more, because the blocks that were cached in the
# reals' pass are too small to be reused for the fakes.
_UNEVEN_PASSES_OVERHEAD = 0.4
# Under --invariant each unit's gradient passes through a vector of floats and one of integers. The allocator keeps
# their large blocks for them, which take this many times the bytes of the integers.
_FIXED_POINT_BLOCKS = 1.5

# A deterministic run searches for its shares as if this fraction of each card's memory were free.
_ASSUMED_FREE_FRACTION = 0.9
# This counts the all-reduces and the exchanges of features.
_COLLECTIVES_PER_STEP = 5


class Trial(NamedTuple):
    """What trials have shown about this recipe on one card, while about `free_mib` of its memory was free."""

    free_mib: int
    # These are the largest micro-batch that ran, and the smallest that ran out of memory.
    passed: int = 0
    refused: int | None = None
    precision: str = "auto"
    kernels: bool = True
    # A micro-batch takes `overhead_seconds + size * sample_seconds`. Both are 0 until the card has been timed.
    overhead_seconds: float = 0
    sample_seconds: float = 0
    # This is the error of the latest trial, if it did not run.
    refusal: str = ""
    # CUDA graphs were faster at micro-batches up to this size.
    graphs_up_to: int = 0
    # This has each phase's fraction of the mean step, once the card has been timed.
    phase_parts: dict[str, float] | None = None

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
        """Says whether a micro-batch may fit.

        After a failure, the next size to try is at least a quarter smaller, so that a few trials are enough.
        """
        return self.refused is None or micro_batch <= max(self.passed, self.refused * 3 // 4)


class TrainingWorkload(Workload):
    """The needs of one training run. `Workload` documents the methods that gpu_planner calls."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._compute = inputs.compute
        self._trials: dict[tuple[int | None, str | None], Trial] = {}
        self._models: dict[object, MemoryModel] = {}
        self._tensor_mib: dict[object, float] = {}
        # A card or a CPU that has run out of memory in training keeps to a smaller micro-batch from then on.
        self._micro_batch_limits: dict[tuple[int | None, str | None], int] = {}
        recipe = inputs.recipe
        compute = inputs.compute
        self._costs: dict[object, StepCost] = {}
        # If the kernels fail on any card, all ranks fall back to plain PyTorch.
        self._kernels_work = True
        # Once a crash has repeated itself with CUDA graphs, no later plan has them.
        self.graphs_failed = False
        self._running = False
        self._recipes = {recipe.batch: recipe}
        # The link between machines is timed before planning. The link between cards is timed once their ranks run.
        self.network: Link | None = None
        self._timed_link: tuple[frozenset[Card], Link] | None = None
        self.set_steps_done(inputs.checkpoint.step if inputs.checkpoint else 0)
        self._metrics = expected_metrics(inputs.config)
        self._sample_elements = _largest_activation(recipe, inputs.dataset.shape)
        self.advice = _advice(recipe, compute)
        self.unit_size = unit_sizes(recipe)[0] if compute.invariant else 1

    def without_invariance(self) -> "TrainingWorkload":
        """Returns the same run, on the same links, as it would be estimated without --invariant."""
        config = dataclasses.replace(self._inputs.config, invariant=None, deterministic=None)
        usual = TrainingWorkload(dataclasses.replace(self._inputs, config=config))
        return usual.with_links(self.network, self._timed_link)

    def units(self, batch: int) -> Split | None:
        if not self._compute.invariant:
            return None
        recipe = self._recipe_for(batch)
        counts = fake_counts(recipe)
        phases = (phase for phase in PHASES if phase.name in counts)
        fakes = {phase.name: tuple(unit_sizes(recipe, phase) if counts[phase.name] else ()) for phase in phases}
        return Split(tuple(unit_sizes(recipe)), fakes)

    def set_steps_done(self, steps_done: int) -> None:
        """Sets how far the run has come, so that time estimates cover only the rest."""
        self.stages = self._inputs.recipe.stages_from(steps_done)
        self.samples = sum(len(images) for _, images in self.stages)

    def while_running(self) -> "TrainingWorkload":
        """Returns a copy for planning while the ranks train, when no further trial is possible."""
        running = copy.copy(self)
        running._running = True
        running._costs = {}
        return running

    def with_links(self, network: Link | None, timed: tuple[frozenset[Card], Link] | None) -> "TrainingWorkload":
        """Returns a copy that knows the link between the machines, and the link between some of the cards."""
        linked = copy.copy(self)
        linked.network = network
        linked._timed_link = timed
        return linked

    def trial(self, card: Card) -> Trial | None:
        trial = self._trials.get((card.node, card.uuid))
        return trial and trial.on(card)

    def learn(self, trials: dict[Card, Trial], cards: Sequence[Card]) -> None:
        """Records the results of trials.

        Measured times are used only once all of `cards` have them, because a measured card cannot be compared fairly
        with an estimated one.
        """
        self._trials |= {(card.node, card.uuid): trial for card, trial in trials.items()}
        self._kernels_work = all(trial.kernels for trial in self._trials.values())
        self.measured = bool(cards) and all((trial := self.trial(card)) and trial.sample_seconds for card in cards)

    def halved(self, rank: Rank, master: bool) -> Rank:
        """Halves the micro-batch of a rank that has run out of memory. Later plans keep to that size too."""
        card = rank.card
        size = rank.micro_batch // 2
        self._micro_batch_limits[_device_of(rank)] = size
        if card is None:
            return dataclasses.replace(rank, micro_batch=size)
        need = self.need_mib(card, rank.share, size, master, rank.fakes)
        return dataclasses.replace(rank, micro_batch=size, predicted_mib=need)

    def within_limit(self, rank: Rank) -> Rank:
        """Returns the rank of an earlier plan, with any smaller micro-batch that its card has been held to since."""
        limit = self._micro_batch_limits.get(_device_of(rank), rank.micro_batch)
        return dataclasses.replace(rank, micro_batch=min(rank.micro_batch, limit))

    def with_room_to_join(self, rank: Rank) -> Rank:
        """Halves the micro-batch of a smaller batch's only rank, if it would join reals and fakes without the room.

        The memory model and the trials are for --batch, so they know such a pass only as twice the micro-batch.
        """
        size = rank.micro_batch
        sizes = choose_micro_batch_sizes(self._recipe_for(rank.share), self._inputs.dataset.shape, size)
        doubled = min(2 * size, self._inputs.recipe.batch)
        if not sizes.joint or not rank.card or self.fits(self.as_searched(rank.card), doubled, doubled, master=True):
            return rank
        return dataclasses.replace(rank, micro_batch=-(-size // 2))

    def give_second_chance(self, card: Card) -> bool:
        """Notes that a unit has run out of memory on the card, and returns whether that is the first time.

        A unit cannot be halved. But from now on that card spends no memory on speed, and no card uses graphs.
        """
        is_first = (card.node, card.uuid) not in self._micro_batch_limits
        self._micro_batch_limits[card.node, card.uuid] = self.unit_size
        return is_first

    def compute(self, card: Card | None) -> ComputeSettings:
        """Returns the run's compute settings, with the precision that a trial has chosen for that card."""
        compute = self._compute
        trial = card and self.trial(card)
        return dataclasses.replace(compute, precision=trial.precision) if trial else compute

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> int:
        """Returns the memory that the rank will take.

        That depends on the card: a rank spends spare memory on speed, and the allocator caches less on a full card.
        """
        if at_full_speed := self._mib_at_full_speed(card, share, micro_batch, master, fakes):
            return at_full_speed
        least, usual = (
            self._mib(card, share, micro_batch, master, fakes, False, overhead)
            for overhead in (
                _MIN_ALLOCATOR_OVERHEAD,
                _USUAL_ALLOCATOR_OVERHEAD + _uneven_passes_overhead(share, micro_batch, fakes),
            )
        )
        return min(usual, max(least, room_mib(card)))

    def has_spare_memory(self, rank: Rank, master: bool) -> bool:
        return bool(rank.card and self._mib_at_full_speed(rank.card, rank.share, rank.micro_batch, master, rank.fakes))

    def wants_graphs(self, rank: Rank) -> bool:
        has_run_out = _device_of(rank) in self._micro_batch_limits
        if self.graphs_failed or has_run_out or (self._compute.invariant and self._micro_batch_limits):
            return False
        if self._compute.graphs is not None:
            return self._compute.graphs
        trial = rank.card and self.trial(rank.card)
        return bool(trial and rank.micro_batch <= trial.graphs_up_to)

    def fits(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> bool:
        trial = self.trial(card)
        micro_batch = self._at_once(micro_batch)
        if micro_batch > self._micro_batch_limits.get((card.node, card.uuid), micro_batch):
            return False
        if trial and not trial.allows(micro_batch):
            return False
        # While the ranks train, no trial can confirm a larger micro-batch, so it must fit with memory to spare.
        is_untried = self._running and not self._inputs.config.rig and trial and micro_batch > trial.passed
        if is_untried and not self._mib_at_full_speed(card, share, micro_batch, master, fakes):
            return False
        return self._kernels_can_index(micro_batch, master) and super().fits(card, share, micro_batch, master, fakes)

    def seconds(self, card: Card, share: int, micro_batch: int) -> float:
        return self._seconds(self._cost(card), share, micro_batch)

    def cpu_seconds(self, rank: Rank, threads: int) -> float:
        cost = cpu_cost(self._inputs.recipe, self._inputs.dataset.shape, self._compute, threads, alone=True)
        return self._seconds(cost, rank.share, rank.micro_batch)

    def generating_seconds(self, card: Card | None, threads: int) -> float:
        """Returns the time of one image's forward pass through the generator, on a card or else on the CPU."""
        recipe = self._inputs.recipe
        cost = self._cost(card) if card else cpu_cost(recipe, self._inputs.dataset.shape, self._compute, threads)
        return cost.sample * cost.in_g / mean_passes(recipe)["G"]

    def _seconds(self, cost: StepCost, share: int, micro_batch: int) -> float:
        micro_batches = 1
        recomputing = 1.0
        if self._compute.invariant:
            micro_batches = -(-share // self.unit_size)
        elif share > micro_batch:
            group = min(self._inputs.recipe.group, self._inputs.recipe.batch)
            # A micro-batch holds whole stddev groups, if at least one fits.
            micro_batches = -(-share // (micro_batch // group * group or micro_batch))
            recomputing += RECOMPUTE_OVERHEAD * max(1 - micro_batch / group, 0)
        shorter, longer = sorted([micro_batches * cost.micro_batch + share * cost.sample, micro_batches * cost.host])
        return (longer + OVERLAP_LOSS * shorter) * recomputing

    def exchange_seconds(self, cards: int) -> float:
        """Estimates what the all-reduces add to a step within one machine, if work hides half of the sending."""
        if cards == 1 or not self._models:
            return 0
        link = BETWEEN_PROCESSES if self._times_processes else usual_link(())
        size = sum(next(iter(self._models.values())).gradient_bytes().values())
        return link.seconds(size / 2, cards) + (_COLLECTIVES_PER_STEP - 1) * link.seconds(0, cards)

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
            sizes = self._sizes_among_others(recipe, most, bool(has_spare_memory))
            trial = self.trial(card) if self.measured else None
            ranks.append(RankCost(self._cost(card), sizes, (trial and trial.phase_parts) or {}))
        on_cpu = self._times_processes and self._inputs.config.rig_device != "cuda"
        return step_timeline(recipe, ranks, self._model(cards[0]).gradient_bytes(), self.link(cards), on_cpu)

    def cpu_timeline(self, ranks: Sequence[Rank], threads: int) -> Timeline:
        """Returns the timeline of one CPU rank on each of several machines."""
        recipe = self._inputs.recipe
        dataset = self._inputs.dataset
        cost = cpu_cost(recipe, dataset.shape, self._compute, threads)
        sizes = (self._sizes_among_others(recipe, rank.micro_batch, False) for rank in ranks)
        gradients = MemoryModel(recipe, dataset, self._compute, None).gradient_bytes()
        costs = [RankCost(cost, each, {}) for each in sizes]
        return step_timeline(recipe, costs, gradients, self.network or BETWEEN_PROCESSES, on_cpu=True)

    def as_searched(self, card: Card) -> Card:
        """In a deterministic run the shares decide the rounding, so they must not follow what happens to be free."""
        if not self._compute.deterministic:
            return card
        return dataclasses.replace(card, free_mib=int(_ASSUMED_FREE_FRACTION * card.memory_mib))

    def link(self, cards: Sequence[Card]) -> Link:
        if self._timed_link and self._timed_link[0] == frozenset(cards):
            return self._timed_link[1]
        if self.network and len({card.node for card in cards}) > 1:
            return self.network
        if self._timed_link and len({card.node for card in self._timed_link[0]}) == 1:
            # Other cards of the same machine are likely to be linked as the timed ones are.
            return self._timed_link[1]
        return BETWEEN_PROCESSES if self._times_processes else usual_link(cards)

    @property
    def _times_processes(self) -> bool:
        """Whether the times are those of the processes that simulate the cards, and not those of such cards."""
        return bool(self._inputs.config.rig) and (self.measured or self._running)

    def _at_once(self, micro_batch: int) -> int:
        """Returns how many samples a rank really computes at once. Under --invariant that is always a unit."""
        return self.unit_size if self._compute.invariant else micro_batch

    def _sizes_among_others(self, recipe: Recipe, micro_batch: int, has_spare_memory: bool) -> MicroBatchSizes:
        shape = self._inputs.dataset.shape
        return choose_micro_batch_sizes(recipe, shape, micro_batch, has_spare_memory, False, self._compute.invariant)

    def _recipe_for(self, batch: int) -> Recipe:
        if batch not in self._recipes:
            self._recipes[batch] = dataclasses.replace(self._inputs.recipe, batch=batch)
        return self._recipes[batch]

    def _cost(self, card: Card) -> StepCost:
        compute = self._effective_compute(card)
        key = compute, card.hardware, card.capability, card.speed
        if key not in self._costs:
            self._costs[key] = self._estimated_cost(card, compute)
        # A trial's times already include the host's.
        if self.measured and (trial := self.trial(card)):
            return StepCost(trial.sample_seconds, trial.overhead_seconds, in_g=self._costs[key].in_g)
        return self._costs[key]

    def _estimated_cost(self, card: Card, compute: ComputeSettings) -> StepCost:
        recipe = self._inputs.recipe
        shape = self._inputs.dataset.shape
        if self._running and self._inputs.config.rig and self._inputs.config.rig_device != "cuda":
            return cpu_cost(recipe, shape, compute, threads=1)
        if card.hardware and card.capability:
            return card_cost(recipe, shape, compute, card.hardware, card.capability)
        if card.speed and compute.graphs is None:
            # A rig file states how fast a card works, so the card is taken to set the pace, as it does under graphs.
            compute = dataclasses.replace(compute, graphs=True)
        return card_cost(recipe, shape, compute, P100_HARDWARE, P100_CAPABILITY).at_speed(card.speed or 1)

    def _effective_compute(self, card: Card) -> ComputeSettings:
        compute = self.compute(card)
        return compute if self._kernels_work else dataclasses.replace(compute, kernels="off")

    def _mib_at_full_speed(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes) -> int:
        """Returns what the rank takes if it spends memory on speed, or 0 if the card cannot surely spare that."""
        trial = self.trial(card)
        has_run_out = (card.node, card.uuid) in self._micro_batch_limits or (trial and trial.refused)
        # In a deterministic run the micro-batches decide the rounding, so they must not depend on the free memory.
        # Units never do, and the early start that remains changes no bit.
        if has_run_out or (self._compute.deterministic and not self._compute.invariant):
            return 0
        mib = self._mib(
            card,
            share,
            micro_batch,
            master,
            fakes,
            True,
            _ALLOCATOR_OVERHEAD_AT_FULL_SPEED + _uneven_passes_overhead(share, micro_batch, fakes),
        )
        return mib if mib <= room_mib(card) else 0

    def _mib(
        self,
        card: Card,
        share: int,
        micro_batch: int,
        master: bool,
        fakes: Fakes,
        has_spare_memory: bool,
        overhead: float,
    ) -> int:
        recipe = self._inputs.recipe
        share = min(share, recipe.batch)
        micro_batch = self._at_once(micro_batch)
        model = self._model(card)
        key = model, share, micro_batch, master, has_spare_memory, *(fakes or {}).values()
        if key not in self._tensor_mib:
            tensors = model.tensor_bytes(share, micro_batch, master, has_spare_memory, fakes) / 2**20
            # A metric lowers its own batch as far as it must, so it needs room for only one image.
            for metric in self._metrics:
                tensors = max(tensors, (model.generating_bytes(1) + metric.card_bytes()) / 2**20)
            self._tensor_mib[key] = tensors
        besides_tensors = CONTEXT_MIB + _WORKSPACE_MIB + (0 if has_whole_step(recipe, share, fakes) else NCCL_MIB)
        if self._compute.invariant:
            besides_tensors += round(_FIXED_POINT_BLOCKS * max(model.gradient_bytes().values()) / 2**20)
        return round(self._tensor_mib[key] * (1 + overhead)) + besides_tensors

    def _kernels_can_index(self, micro_batch: int, master: bool) -> bool:
        """Says whether every tensor of such a micro-batch is within the custom kernels' limit on elements."""
        samples = grid_micro_batch(self._inputs.dataset.shape, micro_batch) if master else micro_batch
        return self._compute.kernels == "off" or samples * self._sample_elements <= MAX_ELEMENTS

    def _model(self, card: Card) -> MemoryModel:
        compute = self._effective_compute(card)
        capability = card.capability or (6, 0)
        # Only these three classes of card differ in their tensors, so the step is counted at most three times.
        kind = (8, 0) if capability >= (8, 0) and compute.allow_tf32 else (7, 0) if capability >= (7, 0) else (6, 0)
        if (compute, kind) not in self._models:
            self._models[compute, kind] = MemoryModel(self._inputs.recipe, self._inputs.dataset, compute, kind)
        return self._models[compute, kind]


def _device_of(rank: Rank) -> tuple[int | None, str | None]:
    return (rank.card.node, rank.card.uuid) if rank.card else (rank.node, None)


def _advice(recipe: Recipe, compute: ComputeSettings) -> str:
    """Returns the sentence that tells the user how this run could need less memory."""
    costly = []
    if compute.precision in ("fp32", "fp64"):
        costly.append(f"--precision {compute.precision}")
    if not recipe.num_fp16_res:
        costly.append("--fp32")
    if compute.kernels == "off":
        costly.append("--kernels off")
    if compute.invariant:
        costly.append("--invariant")
    advice = "It needs less with a smaller --resolution, --cbase or --cmax"
    return f"{advice}, or without {' and '.join(costly)}." if costly else f"{advice}."


def _largest_activation(recipe: Recipe, shape: ImageShape) -> int:
    """Returns the size of a sample's largest tensor: a padded feature map, or the augmentation's doubled image."""
    sizes = recipe.activations_for(shape).values()
    feature_map = max(channels * (height + 1) * (width + 1) for channels, height, width in sizes)
    return max(feature_map, shape.channels * (2 * shape.height + 10) * (2 * shape.width + 10))


def _uneven_passes_overhead(share: int, micro_batch: int, fakes: Fakes) -> float:
    return _UNEVEN_PASSES_OVERHEAD if fakes and share < min(max(fakes.values()), micro_batch) else 0


def expected_metrics(config: RunConfig) -> tuple[Metric, ...]:
    """Returns the metrics to keep room for. A dry run with a --resolution and no data stands for a run with data."""
    if (asked := asked_metrics(config)) is not None:
        return asked
    has_data = config.data is not None or (config.dry_run and config.resolution)
    return (METRICS[DEFAULT],) if has_data and not config.benchmark else ()
