"""The command that continues a run where it has been running, and not on whichever cards are free."""

import os
import shlex
from pathlib import Path

from dnnlib.settings import flag_of, settings_of
from dnnlib.spelling import as_typed
from gpu_planner.plans.request import CardSettings
from training.config.run_config import RunConfig, given

# A checkpoint does not keep these, nor the choice of cards, so the command that continues a run must repeat them.
_TO_REPEAT = ("rig_device", "workers", "in_process", "max_time", "restarts", "hang_seconds", "extend")
# Slurm, PBS, LSF and Grid Engine each set one of these in a job.
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


def users_visible_devices() -> str | None:
    """Returns CUDA_VISIBLE_DEVICES, unless a scheduler has set it. The next job's cards will be others."""
    return None if any(name in os.environ for name in _JOB_VARIABLES) else os.environ.get("CUDA_VISIBLE_DEVICES")


def flags_to_repeat(config: RunConfig) -> list[str]:
    """Returns the flags of the config that a run does not remember, but needs to go on as it has."""
    settings = settings_of(RunConfig)
    flags = []
    for name, value in given(config).items():
        if name not in settings_of(CardSettings) and name not in _TO_REPEAT:
            continue
        if settings[name].form != "switch":
            flags += [flag_of(name), str(value).lower() if isinstance(value, bool) else str(value)]
        elif value:
            flags.append(flag_of(name))
    return flags


def resume_command(folder: Path, config: RunConfig, visible_devices: str | None) -> str:
    return train_command([*flags_to_repeat(config), "--resume", str(folder)], visible_devices)


def train_command(flags: list[str], visible_devices: str | None) -> str:
    command = f"{as_typed('python train.py')} {shlex.join(flags)}"
    return command if visible_devices is None else f"CUDA_VISIBLE_DEVICES={shlex.quote(visible_devices)} {command}"


def to_continue(command: str, node: int | None, has_unsaved_changes: bool) -> str:
    """Returns the line that a stopped run ends with. `node` is None on a lone machine."""
    where = "" if node is None else ", under torchrun on every machine"
    if has_unsaved_changes:
        return f"To continue{where}, repeat your command. Its changes are not saved until a step has been made."
    return f"To continue{where}: {command}"
