"""`--reproduce`: makes a run again, in a folder of its own, which `comparison.py` then compares with the first.

The manifest's plans divide the run into segments. Each is trained again with its own recipe, on its own images, and on
its own cards with their shares, as far as such cards are there.
"""

import dataclasses
import glob
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from dnnlib.errors import InputError
from dnnlib.files import file_digest, user_path
from dnnlib.processes import private_folder
from dnnlib.terminal import RUN_LOG, subscribed
from gpu_planner.cards.card import Card
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import Claim, with_holders
from gpu_planner.plans.arithmetic import Split
from training.config.changes import refuse_changes
from training.config.derivation import check_shares_can_grow
from training.config.recipe import Recipe, whole_images
from training.config.run_config import RunConfig, given
from training.data.contents import Contents, read_contents
from training.data.dataset import Dataset
from training.extension.opening import open_extension
from training.inputs import Inputs
from training.launch.nodes import Nodes
from training.launch.task import Attempt, Placement
from training.planning.planner import Planner
from training.rundir.checkpoint import kept_checksums, newest_checkpoint
from training.rundir.folder import RunFolder
from training.rundir.outdir import check_outdir
from training.rundir.record import DataEntry, Manifest, PlanEntry, SnapshotEntry, Transfer, read_manifest
from training.runs.comparison import compare_runs, recorded_split
from training.runs.continuation import with_remembered
from training.runs.datasets import open_data, picked_by_checksum
from training.runs.start import REPRODUCTION
from training.runs.supervisor import Supervisor
from training.scoring.settings import Scoring
from training.snapshots.sources import find_snapshot

# If the command has any of these, the run is planned anew instead of being placed as it was.
_CARD_SETTINGS = {"gpus", "master_gpu", "balance", "balance_fakes", "batch_split", "batch_gpu", "rig"}


class _Rank(NamedTuple):
    """The parts of a recorded rank that decide how it rounds. A rank on the CPU has no `uuid`."""

    name: str
    uuid: str | None
    memory_mib: int | None
    micro_batch: int


@dataclass(frozen=True)
class _Segment:
    """A stretch of the run with one recipe, one dataset and one plan. It ends at the recipe's kimg."""

    recipe: Recipe
    data: DataEntry
    compute: dict[str, Any]
    ranks: list[_Rank]
    split: Split
    simulated: bool
    rig_device: str | None
    threads: int

    def ending_at(self, kimg: float) -> "_Segment":
        return dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, kimg=kimg))


def reproduce(config: RunConfig, nodes: Nodes, claim: Claim) -> int:
    """Makes the run again, and returns the exit status: 0 if the weights are the same, and 1 if not."""
    if nodes.count > 1:
        raise InputError("--reproduce runs on one machine, without torchrun.")
    original = user_path(config.reproduce or "")
    manifest = read_manifest(original)
    settings = manifest.check_intact()
    recipe = settings.recipe
    refuse_changes(f"--reproduce {original}", config, recipe, settings.options.settings, ["kimg"])
    steps = _snapshot_steps(manifest.snapshots, dataclasses.replace(recipe, kimg=config.kimg or recipe.kimg), original)
    segments = _segments(manifest.plans_from_the_beginning, steps[-1], original)
    check_shares_can_grow(config, segments[0].recipe, 0, "Leave it out.")
    config, extension = open_extension(config, (original, recipe))
    remembered = with_remembered(config, settings, original)
    transfer = _first_weights(settings.options.transfer, config.resume, original)
    # A reproduction computes no metrics, prunes no snapshots, and takes its batch from each segment's recipe.
    overrides: dict[str, Any] = {
        "num_images": None,
        "keep": None,
        "patience": None,
        "wandb": config.wandb,
        "batch": None,
    }
    remembered = dataclasses.replace(remembered, metrics="none", desc=REPRODUCTION, **overrides)
    datasets = _PastDatasets(remembered, manifest, original)
    if extension:
        # This is imported late because it imports torch. The plans need the memory that the check measures.
        from training.extension.checks import checked

        dataset, _ = datasets.of(segments[0].data)
        extended = dataclasses.replace(recipe, extension=extension)
        extension = checked(extended, dataset, double=remembered.precision == "fp64").extension
    all_inputs = []
    for segment in segments:
        as_then = {name: value for name, value in segment.compute.items() if name not in given(config)}
        dataset, contents = datasets.of(segment.data)
        as_then |= {"mirror": dataset.mirror, "data": remembered.data and dataset.archive.path}
        inputs = Inputs(
            config=dataclasses.replace(remembered, **as_then),
            recipe=dataclasses.replace(segment.recipe, extension=extension),
            dataset=dataset,
            contents=contents,
            transfer=transfer,
            checkpoint=None,
            scoring=Scoring(),
            notes=(f"Reproducing {original} up to {segment.recipe.kimg:g} kimg.",),
        )
        all_inputs.append(inputs)
    check_outdir(user_path(config.outdir))

    with RunFolder() as folder, private_folder("sg2-rig-") as scratch:
        supervisor = Supervisor(all_inputs[0], nodes, folder)
        for segment, inputs in zip(segments, all_inputs, strict=True):
            # A segment has one batch, and its cards are planned for that alone.
            stage = dataclasses.replace(inputs, recipe=inputs.recipe.at_step(inputs.recipe.steps - 1))
            if _CARD_SETTINGS.intersection(given(config)):
                planner = Planner(stage, nodes, claim)
                placement = planner.place()
            else:
                planner, placement = _as_before(stage, segment, scratch / "rig.json", nodes, claim)
            checkpoint = newest_checkpoint(folder.path)[0] if folder.path else None
            attempt = Attempt(checkpoint=checkpoint, reason=f"Reproducing {original}.")
            if status := supervisor.run(inputs, planner, placement, attempt, frozenset(steps)):
                return status
        assert folder.path is not None
        same, report = compare_runs(original, folder.path)
        with subscribed(folder):
            RUN_LOG.info(f"\n{report}")
    return 0 if same else 1


def _first_weights(transfer: Transfer | None, source: str | None, original: Path) -> Transfer | None:
    """Returns the run's transfer, with the present place of its snapshot. `source` is --resume."""
    if not transfer:
        if source is not None:
            raise InputError(f"--resume {source}: {original} did not start from a snapshot, so --reproduce needs none.")
        return None
    recorded = Path(transfer.path)
    # If the snapshot's own run has gone on since, it has renamed the file after its exact kimg.
    moved_aside = recorded.parent.glob(f"{glob.escape(recorded.stem)}.*.pkl")
    for path in [recorded, *moved_aside] if source is None else [find_snapshot(source)]:
        if os.path.isfile(path) and file_digest(path) == transfer.sha256:
            return replace(transfer, path=str(path))
    began = f"{original} started from {recorded}, with SHA-256 {transfer.sha256}."
    if source is None:
        raise InputError(f"{began} That has been changed or moved. Give the file's present place with --resume.")
    raise InputError(f"--resume {source} is another file. {began}")


def _snapshot_steps(snapshots: Sequence[SnapshotEntry], recipe: Recipe, original: Path) -> list[int]:
    """Returns the steps of the snapshots to compare, up to the recipe's kimg.

    Ticks end a little past their round number, so --kimg 200 takes in network-snapshot-000200.pkl.
    """
    images = {entry.step: whole_images(entry.kimg) for entry in snapshots}
    beyond = whole_images(recipe.kimg) + (1000 if recipe.kimg == int(recipe.kimg) else 2 * recipe.batch)
    steps = sorted(step for step in images if images[step] < beyond and step)
    if not steps:
        raise InputError(f"{original} has no snapshot up to {recipe.kimg:g} kimg, so there is nothing to compare.")
    if later := [count for count in images.values() if count >= beyond]:
        RUN_LOG.info(f"The first snapshot that --kimg leaves out is at {min(later) / 1000:g} kimg.")
    return steps


def _segments(plans: Sequence[PlanEntry], last_step: int, original: Path) -> list[_Segment]:
    """Divides the run into segments by its plans. A restart that changed nothing does not begin another."""
    if not plans or plans[0].step:
        raise InputError(f"The manifest of {original} does not go back to the run's beginning.")
    segments: list[_Segment] = []
    ends = [*(entry.step for entry in plans[1:]), last_step]
    for entry, end in zip(plans, ends, strict=True):
        if entry.step >= last_step:
            continue
        recipe = dataclasses.replace(entry.recipe, kimg=entry.recipe.kimg_at(min(end, last_step)))
        segment = _Segment(
            recipe,
            data=entry.data,
            compute=entry.computing.settings,
            ranks=[_Rank(rank.name, rank.uuid, rank.memory_mib, rank.micro_batch) for rank in entry.plan.ranks],
            split=recorded_split(entry),
            simulated=entry.plan.simulated,
            rig_device=entry.rig_device,
            threads=entry.threads,
        )
        if segments and segments[-1].ending_at(recipe.kimg) == segment:
            segments.pop()
        segments.append(segment)
    return segments


def _as_before(
    inputs: Inputs, segment: _Segment, rig_file: Path, nodes: Nodes, claim: Claim
) -> tuple[Planner, Placement]:
    """Places the run as the segment was placed, if such cards are there. Simulated GPUs always are."""
    environment = dict(os.environ)
    choice: dict[str, Any] = {}
    if segment.simulated:
        cards = [{"name": rank.name, "memory_mib": rank.memory_mib} for rank in segment.ranks if rank.uuid]
        rig_file.write_text(json.dumps({"cards": cards}))
        environment = {}
        if cards:
            choice = {"rig": rig_file, "rig_device": segment.rig_device, "gpus": "all", "master_gpu": 0}
    elif inputs.config.invariant and (names := _cards_of_same_model(segment, claim)):
        # The shares change no bit, so the run is planned anew on however many such cards there are.
        choice = {"gpus": names}
    elif names := _same_cards(segment, claim):
        choice = {"gpus": names, "master_gpu": names[0]}
    if not segment.ranks[0].uuid:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    inputs = dataclasses.replace(inputs, config=dataclasses.replace(inputs.config, **choice))
    planner = Planner(
        inputs, nodes, claim, environment=environment, split=segment.split if "master_gpu" in choice else None
    )
    placement = planner.place()
    if placement.plan.split == segment.split and not inputs.config.invariant:
        ranks = (
            dataclasses.replace(rank, micro_batch=min(rank.micro_batch, then.micro_batch))
            for rank, then in zip(placement.plan.ranks, segment.ranks, strict=True)
        )
        plan = dataclasses.replace(placement.plan, ranks=tuple(ranks))
        placement = dataclasses.replace(placement, plan=plan)
        # The record has torch's threads, of which a rank that follows the free cores has one.
        if not (placement.follows_free_cores and segment.threads == 1):
            placement = dataclasses.replace(placement, threads=segment.threads, follows_free_cores=False)
    return planner, placement


def _cards_of_same_model(segment: _Segment, claim: Claim) -> tuple[str, ...]:
    """Returns the UUIDs of the free cards of the segment's model, up to as many as it had, or else of one that is busy.

    It returns () if there is no such card, or if the segment had several models, which may round differently.
    """
    if not segment.ranks[0].uuid or len({rank.name for rank in segment.ranks}) > 1:
        return ()
    visible = with_holders(discover(), claim).visible
    alike = [card for card in visible if card.name == segment.ranks[0].name and not card.problem]
    chosen = [card for card in alike if not card.obstacle][: len(segment.ranks)] or alike[:1]
    return tuple(str(card.uuid) for card in chosen)


def _same_cards(segment: _Segment, claim: Claim) -> tuple[str, ...]:
    """Returns the UUIDs of the segment's own cards or of others of the same models, or () if any is missing."""
    if not segment.ranks[0].uuid:
        return ()
    visible = [card for card in with_holders(discover(), claim).visible if not card.problem]
    wanted = {rank.uuid for rank in segment.ranks}
    chosen: list[Card] = []
    for rank in segment.ranks:
        others = [card for card in visible if card.uuid not in wanted and card not in chosen and not card.obstacle]
        alike = [card for card in visible if card.uuid == rank.uuid] + [c for c in others if c.name == rank.name]
        if not alike:
            return ()
        chosen.append(alike[0])
    return tuple(str(card.uuid) for card in chosen)


class _PastDatasets:
    """Opens each dataset of a run once. `config` has the place of the last one."""

    def __init__(self, config: RunConfig, manifest: Manifest, original: Path) -> None:
        self._config = config
        self._settings = manifest.check_intact()
        self._parent = manifest.parent
        self._original = original
        self._found: dict[tuple[str, bool], tuple[Dataset, Contents]] = {}

    def of(self, data: DataEntry) -> tuple[Dataset, Contents]:
        """Returns the dataset of one segment. If the last one has changed since, the comparison will say so."""
        key = data.digest, data.mirror
        if key not in self._found:
            config = dataclasses.replace(self._config, mirror=data.mirror)
            is_last = data.digest == self._settings.dataset.digest
            dataset = open_data(config, self._settings.recipe.seed) if is_last else self._earlier(config, data)
            self._found[key] = dataset, read_contents(dataset)
        return self._found[key]

    def _earlier(self, config: RunConfig, data: DataEntry) -> Dataset:
        """Returns an earlier dataset: from its own place, or picked out of a later one that still has its images."""
        seed = self._settings.recipe.seed
        checksums = kept_checksums(self._original, data.digest)
        if not checksums and self._parent:
            checksums = kept_checksums(Path(self._parent.run), data.digest)
        for path in dict.fromkeys([data.path, config.data]):
            if path is None or os.path.exists(path):
                whole = dataclasses.replace(config, data=path, subset=None if checksums else config.subset)
                dataset: Dataset | None = open_data(whole, seed)
                if dataset and checksums:
                    dataset = picked_by_checksum(dataset, checksums)
                if dataset and read_contents(dataset).digest == data.digest:
                    return dataset
        raise InputError(
            f"Until its dataset changed, {self._original} was trained on {data.images:,} images in {data.path}, "
            "and some of them are gone or have other labels. Put them back there, and give the later ones with --data."
        )
