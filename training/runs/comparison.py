"""Compares a run with its reproduction: what differs in their set-ups, where they parted, and how far apart they are.

It gathers the evidence from the two run folders, and `verdict.py` judges that.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dnnlib.errors import InputError
from dnnlib.settings import flag_of
from dnnlib.text import counted
from gpu_planner.plans.arithmetic import Split
from training.config.recipe import whole_images
from training.config.run_config import ComputeSettings
from training.engine.phases import split_of
from training.rundir.codec import MISMATCH, Finite, Json, read_lines
from training.rundir.logs import STATS_NAME, TickLine
from training.rundir.record import Manifest, PlanEntry, SnapshotEntry, read_manifest
from training.runs.verdict import LIMITS, Cause, Evidence, Gap, judge

# This loss has one value for each image of a tick, so its count says where the tick began.
_COUNTED_LOSS = "Loss/G/loss"
# The largest gap that two losses can have, which they do when they are opposite.
_LARGEST_GAP = 2.0


class _Moments(msgspec.Struct):
    """A statistic of a tick. None stands for a value that was not finite."""

    num: int
    mean: Finite | None
    std: Finite | None


class _Difference(NamedTuple):
    """A part of the set-up that differs, from the plans at `step` on."""

    step: int
    name: str
    before: Any
    now: Any


def compare_runs(original: Path, again: Path) -> tuple[bool, str]:
    """Returns whether the weights are the same at every snapshot that both runs have, and a report."""
    manifests = read_manifest(original), read_manifest(again)
    then, now = ({entry.step: entry for entry in manifest.snapshots} for manifest in manifests)
    steps = sorted(then.keys() & now.keys())
    unequal = [step for step in steps if then[step].digest != now[step].digest]
    if not unequal:
        where = f"{counted(len(steps), 'snapshot')}, up to {now[steps[-1]].kimg:g} kimg"
        return True, f"Reproduced: the digests of the weights match at {where}."

    plans = _plans_side_by_side(manifests, steps[-1])
    same_until = max((step for step in steps if step < unequal[0]), default=0)
    gaps = [gap for gap in _gaps(original, again, manifests) if gap.step > same_until]
    evidence = Evidence(unequal[0], same_until, gaps, _causes(plans), _coarsest_precision(plans))

    first = now[unequal[0]].kimg
    lines = [f"Not reproduced: the digests differ at {len(unequal)} of {len(steps)} snapshots, from {first:g} kimg."]
    lines += _describe_set_ups(plans)
    lines += _describe_parting(evidence)
    files = _files_by_step(then), _files_by_step(now)
    distances = (
        _distance(original / files[0][step], again / files[1][step], now[step].kimg)
        for step in reversed(unequal)
        if step in files[0] and step in files[1]
    )
    lines.append(next(filter(None, distances), "The run no longer has those snapshots, to measure the distance by."))
    return False, "\n".join([*lines, str(judge(evidence, _is_invariant(plans)))])


def recorded_split(entry: PlanEntry) -> Split:
    """Returns the shares of a manifest's plan. Where it records no fakes, they were in proportion to the reals."""
    ranks = entry.plan.ranks
    if any(rank.fakes.keys() != ranks[0].fakes.keys() for rank in ranks):
        raise InputError("The manifest is damaged: the ranks of one plan have their fakes under different phases.")
    fakes = {phase: [rank.fakes[phase] for rank in ranks] for phase in ranks[0].fakes}
    return split_of(entry.recipe.at_step(entry.step), [rank.batch for rank in ranks], fakes)


def loss_gap(first: Json, second: Json) -> float:
    """Returns how far two lines of stats.jsonl are apart.

    That is the largest difference in any loss's mean or root mean square, as a share of that root mean square.
    """
    ones, others = _losses(first), _losses(second)
    gaps = [0.0]
    for a, b in ((ones[name], others[name]) for name in ones.keys() & others.keys()):
        if a.mean is None or a.std is None or b.mean is None or b.std is None:
            gaps.append(0 if (a.mean is None) == (b.mean is None) else _LARGEST_GAP)
        elif a != b:
            sizes = math.hypot(a.mean, a.std), math.hypot(b.mean, b.std)
            gaps.append(max(abs(a.mean - b.mean), abs(sizes[0] - sizes[1])) / (max(sizes) or 1))
    return max(gaps)


def _losses(line: Json) -> dict[str, _Moments]:
    """The logits' signs are left out, because the least rounding can flip one."""
    losses = {}
    for name, value in line.items():
        if name.startswith("Loss/") and not name.startswith("Loss/signs/"):
            with suppress(*MISMATCH):
                losses[name] = msgspec.convert(value, _Moments)
    return losses


def _gaps(original: Path, again: Path, manifests: Sequence[Manifest]) -> Iterator[Gap]:
    """Yields the gap of each tick that began and ended at the same image in both runs. After a stop, some do not."""
    then, now = _ticks(original, manifests[0]), _ticks(again, manifests[1])
    for span in sorted(then.keys() & now.keys()):
        end = span[1]
        recipe = [plan.recipe for plan in manifests[1].plans if whole_images(plan.kimg) < end][-1]
        yield Gap(recipe.step_reaching(end), end / 1000, loss_gap(then[span], now[span]))


def _ticks(folder: Path, manifest: Manifest) -> dict[tuple[int, int], Json]:
    """Returns a run's lines of stats.jsonl, by the count of images at their start and at their end.

    A branch's first ticks are in its parent's folder, if that is still there and still holds the same run.
    """
    ticks = {}
    if parent := manifest.parent:
        earlier = read_manifest(Path(parent.run))
        plans = earlier.plans_from_the_beginning
        if plans[: len(parent.plans)] == parent.plans and not (earlier.parent and earlier.parent.step >= parent.step):
            inherited = _ticks(Path(parent.run), earlier).items()
            ticks = {span: line for span, line in inherited if span[1] <= whole_images(parent.kimg)}
    for line in read_lines(folder / STATS_NAME):
        if (kimg := TickLine(line).kimg) > 0 and (loss := _losses(line).get(_COUNTED_LOSS)):
            ticks[whole_images(kimg) - loss.num, whole_images(kimg)] = line
    return ticks


def _plans_side_by_side(manifests: Sequence[Manifest], last_step: int) -> dict[int, list[PlanEntry]]:
    """Returns both runs' plans at each step at which either began a new one."""
    histories = [manifest.plans_from_the_beginning for manifest in manifests]
    starts = sorted({plan.step for plans in histories for plan in plans if plan.step < last_step})
    return {step: [[plan for plan in plans if plan.step <= step][-1] for plans in histories] for step in starts}


def _set_up(entry: PlanEntry) -> dict[Cause, dict[str, Any]]:
    """Returns all that a plan records of how it computed, under the kind of difference that each part can make."""
    ranks = entry.plan.ranks
    split = recorded_split(entry)
    # An earlier release did not record the settings that came later, and a reproduction gives those their defaults.
    settings = dataclasses.asdict(ComputeSettings()) | entry.computing.settings
    return {
        Cause.PLAN: {
            "the cards": ", ".join(rank.name for rank in ranks),
            "the shares": ", ".join(str(rank.batch) for rank in ranks),
            "the micro-batches": ", ".join(str(rank.micro_batch) for rank in ranks),
            "the fakes' shares": " + ".join("/".join(map(str, row)) for row in split.fakes.values() if any(row)),
            "simulated": entry.plan.simulated,
            "the threads": entry.threads,
            "the transport": entry.transport,
        },
        Cause.ARITHMETIC: {
            "what computes": ", ".join(sorted({rank.name for rank in ranks})) if _is_on_cards(entry) else "the CPU",
            "the numerics": ", ".join(sorted(set(entry.numerics))),
            **{flag_of(name): value for name, value in settings.items()},
            "the kernels": entry.kernels,
            "a trial unit's digest": ", ".join(sorted(set(entry.unit_digests or ()))) or None,
            **_host(entry),
            **entry.versions,
        },
        Cause.CODE: {"the source code": entry.source.digest},
        Cause.DATA: {"the dataset": entry.data.digest},
    }


def _host(entry: PlanEntry) -> dict[str, Any]:
    """Returns what the last bits of the first weights depend on. They are drawn on the CPU, in float32."""
    instructions = entry.cpu_instructions or "unknown"
    return {"the cpu": entry.cpu, "the cpu's instructions": instructions, "torch": entry.versions.get("torch")}


def _may_start_apart(plans: Mapping[int, Sequence[PlanEntry]]) -> bool:
    return _host(plans[0][0]) != _host(plans[0][1])


def _is_on_cards(entry: PlanEntry) -> bool:
    return bool(entry.rig_device if entry.plan.simulated else entry.plan.ranks[0].uuid)


def _differences(plans: Mapping[int, Sequence[PlanEntry]], cause: Cause) -> list[_Difference]:
    """Returns each thing of that kind that differs, under the first plans in which it does."""
    found: dict[str, _Difference] = {}
    for step, entries in plans.items():
        before, now = (_set_up(entry).get(cause, {}) for entry in entries)
        for name in before | now:
            if before.get(name) != now.get(name):
                found.setdefault(name, _Difference(step, name, before.get(name), now.get(name)))
    return list(found.values())


def _causes(plans: Mapping[int, Sequence[PlanEntry]]) -> dict[Cause, int]:
    """Returns the step from which each kind of difference applies, if it ever does."""
    steps = {cause: [each.step for each in _differences(plans, cause)] for cause in Cause}
    steps[Cause.CHANCE] = [step for step, entries in plans.items() if any(map(_rounds_by_chance, entries))]
    return {cause: min(some) for cause, some in steps.items() if some}


def _is_invariant(plans: Mapping[int, Sequence[PlanEntry]]) -> bool:
    """Says whether both runs had --invariant throughout, on ranks that gave the same bits as each other."""
    return all(len(set(entry.unit_digests or ())) == 1 for entries in plans.values() for entry in entries)


def _rounds_by_chance(entry: PlanEntry) -> bool:
    return _is_on_cards(entry) and not entry.computing.deterministic


def _coarsest_precision(plans: Mapping[int, Sequence[PlanEntry]]) -> str:
    used = set()
    for entry in (entry for entries in plans.values() for entry in entries):
        used |= {numerics.partition(" ")[0] for numerics in entry.numerics}
        if "fp32" in used and _is_on_cards(entry) and entry.computing.settings.get("allow_tf32"):
            used.add("TF32")
    if _may_start_apart(plans):
        used.add("fp32")
    return max(used & LIMITS.keys(), key=list(LIMITS).index, default="fp32")


def _describe_set_ups(plans: Mapping[int, Sequence[PlanEntry]]) -> list[str]:
    found = [each for cause in Cause for each in _differences(plans, cause)]
    lines = ["What differs in the set-up:" if found else "Nothing that is recorded differs in the set-up."]
    for step, name, before, now in found:
        lines.append(f"  {name}: {before} before, {now} now" + (f", after step {step:,}" if step else ""))
    if Cause.CHANCE in _causes(plans):
        lines.append("Without --deterministic, cards need not round alike twice.")
    if _may_start_apart(plans) and plans[0][0].computing.settings.get("precision") == "fp64":
        lines.append("The first weights are drawn in fp32, which another cpu or torch may round differently.")
    return lines


def _describe_parting(evidence: Evidence) -> list[str]:
    if (first := evidence.parting) is None:
        return []
    start = evidence.together_until + 1
    end = min(first.step, evidence.different_at)
    steps = f"step {start:,}" if start == end else f"steps {start:,} to {end:,}"
    limit = LIMITS[evidence.precision].rounding
    lines = [
        f"They parted in {steps}: at {first.kimg:g} kimg the losses are apart by {first.size:.1e} of their size, "
        f"where rounding in {evidence.precision} may make {limit:.0e} in a step."
    ]
    beyond = next((gap for gap in evidence.gaps if gap.size > limit), first)
    if later := [gap for gap in dict.fromkeys([beyond, evidence.gaps[-1]]) if gap != first]:
        lines.append(f"The gap is {', and '.join(f'{gap.size:.1e} at {gap.kimg:g} kimg' for gap in later)}.")
    return lines


def _files_by_step(snapshots: dict[int, SnapshotEntry]) -> dict[int, str]:
    """Returns the file that holds each step's weights. A file that several entries name holds the last of them."""
    steps = {entry.file: step for step, entry in sorted(snapshots.items())}
    return {step: name for name, step in steps.items() if name}


def _distance(first: Path, second: Path, kimg: float) -> str | None:
    # This is imported late because it imports torch, which a launcher needs only to read a snapshot.
    from training.snapshots.reader import read_snapshot

    try:
        with first.open("rb") as one, second.open("rb") as other:
            snapshots = read_snapshot(one, str(first)), read_snapshot(other, str(second))
    except (OSError, InputError):
        return None
    parts = []
    for name in ("G", "D", "G_ema"):
        pairs = list(zip(*(snapshot[name].parameters() for snapshot in snapshots), strict=True))
        if any(a.shape != b.shape for a, b in pairs):
            return "The networks differ in shape."
        gaps = [a.double() - b.double() for a, b in pairs]
        squares = sum(float(gap.square().sum()) for gap in gaps)
        size = sum(gap.numel() for gap in gaps)
        parts.append(f"{name} {max(float(gap.abs().max()) for gap in gaps):.1e} ({math.sqrt(squares / size):.1e})")
    return f"At {kimg:g} kimg the weights are apart by at most (and root mean square): {', '.join(parts)}."
