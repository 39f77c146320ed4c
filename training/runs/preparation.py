"""Finds a run's inputs: its dataset, its recipe, its first weights and its metrics. Bad input is refused here."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import file_digest
from dnnlib.text import counted
from gpu_planner.cards.discovery import discover
from gpu_planner.plans.request import request_of
from metrics.catalogue import DEFAULT, METRICS, Metric
from training.config.derivation import check_shares_can_grow, make_recipe, settings_for, upstream_difference
from training.config.recipe import Recipe
from training.config.run_config import RunConfig, for_augmentation, trains
from training.data.contents import read_contents
from training.data.dataset import Dataset
from training.data.labels import empty_class_warnings
from training.engine.phases import unit_sizes
from training.extension.opening import open_extension
from training.inputs import CYCLE_STEPS, WARM_UP_STEPS, Inputs, asked_metrics
from training.launch.nodes import Nodes
from training.logs.weights_and_biases import check_wandb
from training.planning.workload import expected_metrics
from training.rundir.points import is_run_folder
from training.rundir.record import MANIFEST_NAME, Transfer
from training.runs.continuation import (
    changes_from,
    check_patience_remains,
    check_place,
    check_steps_remain,
    continued,
    has_finished,
)
from training.runs.datasets import open_data, with_dataset_of
from training.runs.start import Point, Start, has_description
from training.scoring.settings import Scoring, prepare_scoring
from training.snapshots.sources import find_snapshot

_BENCHMARK_CYCLES = 3
_NEW_RUN = Start()


def find_inputs(config: RunConfig, nodes: Nodes, start: Start = _NEW_RUN) -> Inputs:
    point = start.point
    config, extension = open_extension(config, (point.folder, point.recipe) if point else None)
    inputs = _continued_inputs(config, start, point) if point else _new_inputs(config, nodes)
    config = inputs.config
    recipe = dataclasses.replace(inputs.recipe, extension=extension)
    notes = list(inputs.notes)
    if config.benchmark:
        cycles = math.ceil(recipe.steps / CYCLE_STEPS) if config.kimg else _BENCHMARK_CYCLES
        recipe = dataclasses.replace(recipe, kimg=recipe.kimg_at(WARM_UP_STEPS + cycles * CYCLE_STEPS))
        notes.append(f"Benchmark: {WARM_UP_STEPS} steps to warm up, then {counted(cycles, 'cycle')} of {CYCLE_STEPS}.")
    if extension:
        # This is imported late because it imports torch. The checks run on the CPU only.
        from training.extension.checks import checked

        recipe = checked(recipe, inputs.dataset, double=config.precision == "fp64")
        notes.insert(0, f"Extension: {extension.path}: {', '.join(sorted(extension.names))}")
    if config.precision in ("fp16", "bf16") and not recipe.num_fp16_res:
        raise InputError(f"--fp32 rules out --precision {config.precision}. Drop one, or give --precision auto.")
    step = inputs.checkpoint.step if inputs.checkpoint else 0
    advice = "Leave it out until then, or end the growth with shares that have another sum."
    check_shares_can_grow(config, recipe, step, advice if point else f"Give --batch {recipe.batch} in its place.")
    if config.invariant:
        notes.append(_describe_units(recipe, config.batch_gpu))

    is_finished = start.continues and any(nodes.gather(has_finished(start, recipe, config)))
    if not is_finished and trains(config):
        check_wandb(config)
    scoring, metric_notes = (
        (Scoring(), []) if is_finished else _find_metrics(config, inputs.dataset, recipe.seed, nodes)
    )
    if config.patience and not is_finished:
        metric_notes.append(_describe_patience(config, scoring, metric_notes))
    lead = (*start.notes, *_describe_start(start), *inputs.changes)
    notes = [
        *lead,
        _describe_data(inputs.dataset),
        _describe_recipe(recipe),
        *_describe_stages(recipe),
        *(_describe_growth(recipe, step) if point and point.recipe.grows_after(point.step) else []),
        *notes,
        *metric_notes,
    ]
    return dataclasses.replace(inputs, recipe=recipe, scoring=scoring, notes=tuple(notes))


def _new_inputs(config: RunConfig, nodes: Nodes) -> Inputs:
    """Returns the inputs of a new run, as yet without metrics."""
    if config.accept_data_change and not config.name:
        raise InputError(f"--accept-data-change has no effect, since --resume {config.resume} starts a new run.")
    snapshot = None if config.resume is None or config.resume == "noresume" else find_snapshot(config.resume)
    config, notes = for_augmentation(config, config.aug or "ada")
    # Without --data, a transfer trains on the snapshot's own dataset. The exception is a benchmark or a dry run with
    # --resolution, where the sample stands in for any images of that size.
    if snapshot and config.data is None and (trains(config) or config.resolution is None):
        # This is imported late because it imports torch, which a launcher needs only to read a snapshot.
        from training.snapshots.transfer import stored_dataset

        config = with_dataset_of(config, snapshot, stored_dataset(snapshot))
        notes += [f"No --data: using the snapshot's dataset, {config.data}."] if config.data else []
    dataset = open_data(config, config.seed or 0)
    dataset.check_for_new_run()
    if config.freezee and not dataset.labels.width:
        raise InputError("--freezeE has no effect without labels. Add --cond 1, or drop it.")
    if config.blur_percent and snapshot:
        notes.append("Warning: --blur-percent has no effect with --resume, since those networks are past blurring.")
    # On several machines --gpus counts each one's cards, so it must not shape the recipe.
    stated_cards = request_of(config).stated_count if nodes.count == 1 else None
    recipe, recipe_notes = _new_recipe(config, dataset, stated_cards, snapshot)
    if snapshot and is_run_folder(snapshot.parent) and snapshot.with_name(MANIFEST_NAME).exists():
        recipe_notes.append("Only the weights carry over. To keep that run's settings and progress too, add --branch.")
    return Inputs(
        config=config,
        recipe=recipe,
        dataset=dataset,
        contents=read_contents(dataset) if trains(config) else None,
        transfer=_transfer_from(snapshot) if snapshot else None,
        checkpoint=None,
        scoring=Scoring(),
        notes=(*notes, *_remarks_on_data(dataset, is_sample=config.data is None), *recipe_notes),
        source=config.resume,
    )


def _continued_inputs(asked: RunConfig, start: Start, point: Point) -> Inputs:
    """Returns the inputs of a continued run or a branch, as yet without metrics."""
    asked, notes = for_augmentation(asked, asked.aug or settings_for(point.recipe)["aug"])
    config, recipe, p = continued(asked, point)
    dataset = open_data(config, recipe.seed)
    contents = read_contents(dataset)
    changes = changes_from(point, config, recipe, dataset, contents)
    notes += _remarks_on_data(dataset, is_sample=config.data is None)
    if start.continues:
        notes += check_place(asked, point, changes)
        if not (asked.desc and (asked.name or has_description(point.folder, point.options, asked.desc))):
            config = dataclasses.replace(config, desc=point.options.desc)
    check_steps_remain(point, recipe, changes)
    check_patience_remains(start, point, config, changes)
    return Inputs(
        config=config,
        recipe=recipe,
        dataset=dataset,
        contents=contents,
        transfer=_transfer_from(point.snapshot, p) if point.snapshot else point.options.transfer,
        checkpoint=point.checkpoint,
        scoring=Scoring(),
        notes=tuple(notes),
        changes=tuple(changes.values()),
        source=point.options.source if start.continues else asked.resume,
        parent=start.parent,
    )


def _transfer_from(snapshot: Path, augment_p: float | None = None) -> Transfer:
    return Transfer(path=str(snapshot), sha256=file_digest(snapshot), augment_p=augment_p)


def _describe_units(recipe: Recipe, most_at_once: int | None) -> str:
    """Says how --invariant divides the batch, and refuses a --batch-gpu that is below a unit."""
    sizes = unit_sizes(recipe)
    largest = max(unit_sizes(recipe.at_step(stage.step))[0] for stage in recipe.stages)
    if most_at_once and most_at_once < largest:
        raise InputError(
            f"--batch-gpu {most_at_once}: --invariant computes each minibatch-stddev group of {largest} samples at "
            f"once. Give --batch-gpu {largest} or more, or start a run with --mbstd-group {most_at_once}."
        )
    each = " or ".join(map(str, sorted(set(sizes))))
    return f"Invariant: the batch is {counted(len(sizes), 'unit')} of {each}, and a card takes whole units."


def _describe_start(start: Start) -> list[str]:
    if not (point := start.point):
        return []
    if start.continues:
        return [f"Continuing {point.folder} from {point.kimg:g} kimg."]
    loss = " Only a snapshot is left there, so the optimisers start afresh." if point.snapshot else ""
    return [f"Branching from {point.folder} at {point.kimg:g} kimg.{loss}"]


def _new_recipe(
    config: RunConfig, dataset: Dataset, stated_cards: int | None, snapshot: Path | None
) -> tuple[Recipe, list[str]]:
    if config.cfg is None and config.data is None and config.resolution is None:
        config = dataclasses.replace(config, cfg="demo")
    notes = []
    # An invariant run is the same on any number of cards, so that number must not shape its recipe.
    cards = None if config.invariant else stated_cards
    if snapshot:
        # This is imported late because it imports torch, which a launcher needs only to read a snapshot.
        from training.snapshots.transfer import starting_networks, stored_architecture

        recipe = make_recipe(config, dataset.shape, cards, partial(stored_architecture, snapshot, dataset.shape))
        _, misfits = starting_networks(recipe, dataset, snapshot)
        sizes = f"--cbase {recipe.channel_base} --cmax {recipe.channel_max} --map-depth {recipe.mapping_layers}"
        notes = [f"Starting from the weights of {snapshot}, with {sizes}.", *misfits]
    else:
        recipe = make_recipe(config, dataset.shape, cards)
    if difference := upstream_difference(recipe, config, dataset.shape, stated_cards):
        notes.insert(0, difference)
    return recipe, notes


def _find_metrics(config: RunConfig, dataset: Dataset, seed: int, nodes: Nodes) -> tuple[Scoring, list[str]]:
    """Finds or downloads the metrics' weights. The default metric is skipped, with a note, if it lacks anything."""

    def whole_dataset() -> Dataset:
        if config.subset is None and config.holdout is None:
            return dataset.unmirrored()
        return open_data(dataclasses.replace(config, mirror=False, mirror_y=False, subset=None, holdout=None), seed)

    def prepared(metrics: Sequence[Metric]) -> tuple[Scoring, list[str]]:
        scoring = prepare_scoring(metrics, config.weights, whole_dataset, dataset.mirror, seed)
        return scoring, [f"Metrics: {', '.join(metric.name for metric in metrics)}"]

    asked = asked_metrics(config)
    if not trains(config):
        return Scoring(), ["A dry run looks for no metric's weights."] if asked and not config.benchmark else []
    if asked is not None or config.data is None:
        return prepared(asked) if asked else (Scoring(), [])

    found = (Scoring(), list[str]())
    problem = None
    if config.rig is not None or config.gpus == "cpu" or not discover(window=0).visible:
        problem = f"{DEFAULT}, the usual score of image quality, takes hours without a card. --num-images N is quick."
    else:
        try:
            found = prepared([METRICS[DEFAULT]])
        except InputError as error:
            problem = f"{error} --metrics none silences this."
    if problem := next(filter(None, nodes.gather(problem)), None):
        return Scoring(), [f"No metrics: {problem}"]
    return found


def _describe_patience(config: RunConfig, scoring: Scoring, metric_notes: Sequence[str]) -> str:
    """Says which metric --patience goes by, and refuses it if there is none."""
    metrics = tuple(scoring.weights)
    if not trains(config):
        # A dry run has looked for no weights. There, simulated GPUs stand for real cards.
        has_card = config.gpus != "cpu" and discover(config.rig, window=0).visible
        metrics = expected_metrics(config) if has_card else asked_metrics(config) or ()
    if not metrics:
        why = "".join(f"\n{note}" for note in metric_notes)
        raise InputError(
            f"--patience {config.patience} goes by a metric, and this run would compute none. "
            f"Name one with --metrics, or give --patience 0.{why}"
        )
    return f"Patience: {counted(config.patience or 0, 'snapshot')} without a better {metrics[0].name} will end the run."


def _remarks_on_data(dataset: Dataset, is_sample: bool) -> list[str]:
    if is_sample:
        return ["No --data: using the built-in sample, 2,000 Fashion-MNIST images (Zalando Research, MIT)."]
    remarks = []
    if dataset.has_unused_labels:
        remarks.append("This dataset has labels. --cond 1 would train on them.")
    if dataset.has_unused_alpha:
        remarks.append("This dataset has transparency, which is laid on white. --alpha would keep it.")
    return [*remarks, *empty_class_warnings(dataset.labels.empty_classes, dataset.labels.width)]


def _describe_data(dataset: Dataset) -> str:
    facts = [
        counted(len(dataset.names), "image"),
        *([f"and {len(dataset.held_out.names):,} held out"] if dataset.held_out else []),
        *(["mirrored"] if dataset.mirror else []),
        *(["flipped"] if dataset.mirror_y else []),
        f"{dataset.shape.width}x{dataset.shape.height} {dataset.shape.kind}",
        f"labels of width {dataset.labels.width}" if dataset.labels.width else "no labels",
    ]
    return f"Data:   {dataset.archive.path.name}: {', '.join(facts)}"


def _describe_stages(recipe: Recipe) -> list[str]:
    if len(recipe.stages) == 1:
        return []
    first, *later = recipe.stages
    schedule = ", ".join(f"{stage.batch} from {stage.images / 1000:.10g} kimg" for stage in later)
    following = [
        name for name, follows in (("gamma", recipe.gamma_follows), ("the EMA", recipe.ema_follows)) if follows
    ]
    line = f"Batch:  {first.batch} at first, {schedule}"
    line += f", with {' and '.join(following)} following" if following else ""
    if recipe.steps <= later[-1].step:
        return [line, f"The run ends at {recipe.kimg:g} kimg, before its batch has reached {recipe.batch}."]
    return [line]


def _describe_growth(recipe: Recipe, step: int) -> list[str]:
    """Says what holds now in a run whose batch was still growing, since the recipe's line has the final values."""
    later = f"It goes on growing to {recipe.batch}." if recipe.grows_after(step) else "It grows no further."
    return [f"Now {recipe.describe_batch_at(step)}. {later}"]


def _describe_recipe(recipe: Recipe) -> str:
    if not recipe.transforms:
        augmentation = "no augmentation"
    elif recipe.ada_target is None:
        augmentation = f"augmentation at p = {recipe.augment_p:g}"
    else:
        augmentation = f"ADA with target {recipe.ada_target:g}"
    facts = f"batch {recipe.batch}, {recipe.kimg:g} kimg, gamma {recipe.gamma:g}, {augmentation}, seed {recipe.seed}"
    return f"Recipe: {recipe.cfg}: {facts}"
