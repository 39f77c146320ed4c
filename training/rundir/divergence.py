"""Takes a run that has diverged back to a checkpoint from before the trouble."""

import copy
import math
from pathlib import Path

from training.rundir.checkpoint import (
    Checkpoint,
    Progress,
    checkpoint_files,
    is_whole,
    step_of,
    unchecked_checkpoints,
    write_checkpoint,
)
from training.rundir.manifest import history, steps_of_changes
from training.rundir.metric_files import retire_scores
from training.rundir.points import snapshots_of

_SETTLING_STEPS = 256  # Ruined weights, or a bad setting, may take so long to give gradients that are not finite.


def sound_checkpoint(folder: Path, diverged_at: int) -> Checkpoint | None:
    """Returns the newest checkpoint of a run that has diverged in which the trouble cannot have begun.

    The run must have trained on from it for a while, unless the settings changed just there. Nor may it closely follow
    another change. A run that diverges again and again keeps returning to the same one.
    """
    plans = history(folder, diverged_at + 1)["plans"]
    changes = steps_of_changes(plans)
    turning_points = {plan["step"] for plan in plans[:1]} | steps_of_changes(plans, kimg_counts=True)
    for checkpoint in unchecked_checkpoints(folder):
        step = checkpoint.step
        progress = Progress(**checkpoint.document["progress"])
        has_lasted = step <= diverged_at - _SETTLING_STEPS or step in turning_points or step == progress.returned_to
        has_settled = not any(0 < step - change < _SETTLING_STEPS for change in changes)
        if has_lasted and has_settled and progress.sound and is_whole(checkpoint.path):
            return checkpoint
    return None


def take_back(folder: Path, sound: Checkpoint, kimg: float) -> int:
    """Makes `sound` the run's last checkpoint, and returns how many later checkpoints and snapshots were renamed.

    It gets `kimg` as its end, or else a run that was being extended would pass for finished.
    """
    document = copy.deepcopy(sound.document)
    document["recipe"]["kimg"] = kimg
    document["progress"]["returned_to"] = sound.step
    write_checkpoint(folder, document, sound.arrays())
    snapshots = [path for at, path in snapshots_of(folder).items() if at > sound.kimg]
    for path in snapshots:
        retire_scores(folder, path.name, math.inf)
    ruined = [*snapshots, *(path for path in checkpoint_files(folder) if step_of(path) > sound.step)]
    for path in ruined:
        path.replace(path.with_suffix(".diverged"))
    return len(ruined)
