"""`--reproduce`: makes a run again, in a folder of its own, and compares the weights at each of its snapshots."""

import dataclasses
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.files import file_digest
from dnnlib.processes import private_folder
from dnnlib.text import printable_lines
from gpu_planner.cards import Card
from gpu_planner.claims import Claim, with_holders
from gpu_planner.discovery import discover
from gpu_planner.request import Request
from training.data.contents import read_contents
from training.jobs.comparison import compare_runs
from training.jobs.continuation import REPRODUCTION, refuse_changes, remembered
from training.jobs.job import Job
from training.jobs.preparation import prepare_job
from training.launch.nodes import Nodes
from training.launch.recovery import Supervisor
from training.planning.planner import Planner
from training.recipe import Recipe, recipe_from
from training.records.manifest import read_manifest
from training.records.run_folder import RunFolder, check_outdir
from training.records.state_file import newest_state

_CARD_FLAGS = {"gpus", "master_gpu", "balance", "batch_split", "batch_gpu", "rig"}


@dataclass(frozen=True)
class _Leg:
    """A stretch of the run with one recipe and one plan."""

    recipe: Recipe  # ends with the stretch
    computing: dict[str, Any]
    ranks: list[dict[str, Any]]
    simulated: bool
    rig_on_card: bool
    threads: int

    def ending_at(self, kimg: float) -> "_Leg":
        return dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, kimg=kimg))


def reproduce(flags: dict[str, Any], given: Collection[str], request: Request, nodes: Nodes, claim: Claim) -> int:
    """Returns 0 if the weights are the same, and 1 if not."""
    original = flags["reproduce"]
    manifest = read_manifest(original)
    try:
        recipe = recipe_from(manifest["recipe"])
        refuse_changes(f"--reproduce {original}", recipe, manifest["options"], flags, given, ["kimg"])
        steps = _snapshot_steps(manifest, dataclasses.replace(recipe, kimg=flags["kimg"] or recipe.kimg), original)
        legs = _legs(manifest["plans"], steps[-1], original)
        settings = remembered(flags, given, manifest["options"], original, manifest["dataset"])
    except (LookupError, TypeError) as error:
        raise InputError(f"The manifest of {original} is damaged: {error!r}.") from None
    draft = prepare_job(
        settings | {"metrics": "none", "num_images": None, "keep": None, "desc": REPRODUCTION}, recipe=legs[0].recipe
    )
    check_outdir(draft.outdir)
    if draft.transfer and not (
        draft.transfer.is_file() and file_digest(draft.transfer) == settings["transfer"]["sha256"]
    ):
        raise InputError(f"{original} started from {draft.transfer}, which has since been changed or removed.")
    draft = dataclasses.replace(draft, contents=read_contents(draft.dataset), snapshot_steps=frozenset(steps))

    with RunFolder() as folder, private_folder("sg2-rig-") as scratch:
        supervisor = Supervisor(nodes, folder, flags["restarts"])
        for leg in legs:
            how = {name: value for name, value in leg.computing.items() if name not in given}
            saved = newest_state(folder.path)[0] if folder.path else None
            job = dataclasses.replace(
                draft,
                recipe=leg.recipe,
                computing=dataclasses.replace(draft.computing, **how),
                saved=saved,
                reason=f"Reproducing {original}.",
                notes=(f"Reproducing {original} up to {leg.recipe.kimg:g} kimg.",),
            )
            if _CARD_FLAGS.intersection(given):
                planner = Planner(job, request, flags["rig"], flags["rig_device"] == "cuda", nodes, claim)
                job = planner.planned_job()
            else:
                planner, job = _as_before(job, leg, request, scratch / "rig.json", nodes, claim)
            print(job.summary, flush=True)
            if status := supervisor.run(job, planner):
                return status
        assert folder.path is not None
        same, report = compare_runs(original, folder.path)
        print(f"\n{printable_lines(report)}")
        folder.log(f"\n{report}")
    return 0 if same else 1


def _snapshot_steps(manifest: dict[str, Any], recipe: Recipe, original: Path) -> list[int]:
    """Ticks end a little past their round number, so --kimg 200 takes in network-snapshot-000200.pkl."""
    steps = sorted(entry["step"] for entry in manifest["snapshots"])
    whole = recipe.kimg == int(recipe.kimg)
    last = ((int(recipe.kimg) + 1) * 1000 - 1) // recipe.batch if whole else recipe.steps + 1
    if not steps or steps[0] > last:
        raise InputError(f"{original} has no snapshot up to {recipe.kimg:g} kimg, so there is nothing to compare.")
    if later := [step for step in steps if step > last]:
        print(f"The first snapshot that --kimg leaves out is at {later[0] * recipe.batch / 1000:g} kimg.")
    return [step for step in steps if step <= last]


def _legs(plans: list[dict[str, Any]], last_step: int, original: Path) -> list[_Leg]:
    """A restart that changed nothing does not begin another."""
    if not plans or plans[0]["step"]:
        raise InputError(f"The manifest of {original} does not go back to the run's beginning.")
    legs: list[_Leg] = []
    ends = [*(entry["step"] for entry in plans[1:]), last_step]
    for entry, end in zip(plans, ends, strict=True):
        if entry["step"] >= last_step:
            continue
        recipe = recipe_from(entry["recipe"])
        recipe = dataclasses.replace(recipe, kimg=min(end, last_step) * recipe.batch / 1000)
        keys = "name", "uuid", "memory_mib", "batch", "micro_batch"
        leg = _Leg(
            recipe,
            computing={name: value for name, value in entry["computing"].items() if name != "workers"},
            ranks=[{key: rank[key] for key in keys} for rank in entry["plan"]["ranks"]],
            simulated=entry["plan"]["simulated"],
            rig_on_card=entry["rig_device"] == "cuda",
            threads=entry["threads"],
        )
        if legs and legs[-1].ending_at(recipe.kimg) == leg:
            legs.pop()
        legs.append(leg)
    return legs


def _as_before(
    job: Job, leg: _Leg, request: Request, rig_file: Path, nodes: Nodes, claim: Claim
) -> tuple[Planner, Job]:
    """On the leg's plan, if such cards are there. Stand-ins always are."""
    rig, environment, shares = None, dict(os.environ), tuple(rank["batch"] for rank in leg.ranks)
    if leg.simulated:
        cards = [{key: rank[key] for key in ("name", "memory_mib")} for rank in leg.ranks if rank["uuid"]]
        rig_file.write_text(json.dumps({"cards": cards}))
        environment = {}
        if cards:
            rig, request = str(rig_file), dataclasses.replace(request, gpus="all", master=0, split=shares)
    elif names := _same_cards(leg, claim):
        request = dataclasses.replace(request, gpus=names, master=names[0], split=shares)
    if not leg.ranks[0]["uuid"]:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    planner = Planner(job, request, rig, leg.rig_on_card, nodes, claim, environment=environment)
    job = planner.planned_job()
    if tuple(rank.share for rank in job.plan.ranks) == shares:
        ranks = (
            dataclasses.replace(rank, micro_batch=min(rank.micro_batch, then["micro_batch"]))
            for rank, then in zip(job.plan.ranks, leg.ranks, strict=True)
        )
        plan = dataclasses.replace(job.plan, ranks=tuple(ranks))
        job = dataclasses.replace(job, plan=plan, threads=leg.threads)
    return planner, job


def _same_cards(leg: _Leg, claim: Claim) -> tuple[str, ...]:
    """The UUIDs of the very cards, or of others of their models."""
    if not leg.ranks[0]["uuid"]:
        return ()
    visible = [card for card in with_holders(discover(), claim).visible if not card.problem]
    wanted = {rank["uuid"] for rank in leg.ranks}
    chosen: list[Card] = []
    for rank in leg.ranks:
        others = [card for card in visible if card.uuid not in wanted and card not in chosen and not card.obstacle]
        alike = [card for card in visible if card.uuid == rank["uuid"]] + [c for c in others if c.name == rank["name"]]
        if not alike:
            return ()
        chosen.append(alike[0])
    return tuple(str(card.uuid) for card in chosen)
