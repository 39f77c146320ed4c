"""The result of `train.py --benchmark`, as a JSON document and as tables."""

import dataclasses
import json
import platform
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from dnnlib.tables import text_table
from dnnlib.text import counted
from gpu_planner.documents import plan_json
from training.jobs.job import CYCLE_STEPS, Job
from training.rank.benchmark import Measurement
from training.rank.provenance import cpu_name, versions

_MIB = 2**20


def benchmark_document(
    job: Job, ranks: Sequence[Measurement], numerics: Sequence[str], kernels: bool
) -> dict[str, Any]:
    """Times of phases are each rank's mean over the steps, so that they add up to a step. They include its waits."""
    cycles = [max(seconds) for seconds in zip(*(rank.cycle_seconds for rank in ranks), strict=True)]
    per_kimg, steps = (
        [1000 * seconds / (CYCLE_STEPS * job.recipe.batch) for seconds in cycles],
        CYCLE_STEPS * len(cycles),
    )
    rows = [
        {
            **planned,
            "numerics": name,
            "phase_ms": {phase: ms / steps for phase, ms in sorted(rank.milliseconds.items()) if phase != "waiting"},
            "waiting_ms": rank.milliseconds["waiting"] / steps,
            "peak_mib": round(rank.peak_bytes / _MIB),
            "warm_up_peak_mib": round(rank.warm_up_peak_bytes / _MIB),
        }
        for planned, rank, name in zip(json.loads(plan_json(job.plan))["ranks"], ranks, numerics, strict=True)
    ]
    dataset = job.dataset
    return {
        "sec_per_kimg": {"median": statistics.median(per_kimg), "min": min(per_kimg), "max": max(per_kimg)},
        "cycle_seconds": cycles,
        "simulated": job.plan.simulated,
        "ranks": rows,
        "devices": [card.name for card in job.cards],
        "kernels": kernels,
        "images": {"resolution": dataset.resolution, "channels": dataset.channels, "label_dim": dataset.labels.width},
        "recipe": dataclasses.asdict(job.recipe),
        "computing": dataclasses.asdict(job.computing),
        "versions": versions(on_cards=bool(job.cards)),
        "host": {"cpu": cpu_name(), "threads_per_rank": torch.get_num_threads(), "platform": platform.platform()},
    }


def benchmark_tables(document: dict[str, Any]) -> str:
    speed, host = document["sec_per_kimg"], document["host"]
    title = (
        f"{speed['median']:.2f} s/kimg{' (simulated)' if document['simulated'] else ''}: the median of "
        f"{counted(len(document['cycle_seconds']), 'cycle')}, from {speed['min']:.2f} to {speed['max']:.2f}\n\n"
        "Milliseconds in the mean step, and peak memory"
    )
    rows = [
        {
            "Rank": rank["rank"],
            "Card": rank["name"],
            "Numerics": rank["numerics"],
            "Share": rank["batch"],
            "Micro-batch": rank["micro_batch"],
            **{name: f"{rank['phase_ms'].get(name, 0):.1f}" for name in ("Gmain", "Greg", "Dmain", "Dreg")},
            "Waiting": f"{rank['waiting_ms']:.1f}",
            "Peak MiB": rank["peak_mib"],
            "In warm-up": rank["warm_up_peak_mib"],
        }
        for rank in document["ranks"]
    ]
    threads = counted(host["threads_per_rank"], "thread")
    notes = [
        "Waiting is for other ranks and for images; a phase's time includes its waits.",
        f"Kernels {'on' if document['kernels'] else 'off'}; {threads} a rank on {host['cpu']}.",
        ", ".join(f"{name} {version}" for name, version in document["versions"].items() if version) + ".",
    ]
    return text_table(title, rows, notes, words={"Card", "Numerics"})
