"""What the launcher says of a run whose ranks could not say it: where it is saved, and how to go on."""

import dataclasses
from contextlib import suppress

from dnnlib.errors import InputError, ReportedError
from dnnlib.terminal import RUN_LOG
from dnnlib.text import counted
from training.config.resume_command import resume_command, to_continue
from training.inputs import Inputs
from training.rundir.checkpoint import Checkpoint, Diverged, newest_checkpoint
from training.rundir.folder import RESCUED, OpenFolder, writing
from training.rundir.points import snapshots_of, sound_checkpoint, take_back


def announce_stop(folder: OpenFolder, inputs: Inputs, node: int | None) -> None:
    """Reports a stop that came while no rank was training."""
    if saved := _newest(folder):
        file = snapshots_of(folder.handle).get(saved.kimg, saved.path)
        RUN_LOG.info(f"\nStopped at {saved.kimg:g} kimg: {folder.path / file.name}")
        command = resume_command(folder.path, inputs.config, inputs.visible_devices)
        is_unchanged = inputs.checkpoint and saved.document == inputs.checkpoint.document
        RUN_LOG.info(to_continue(command, node, bool(inputs.changes and is_unchanged)))


def way_on_after(error: ReportedError, folder: OpenFolder, inputs: Inputs) -> str:
    """Returns advice on going on, or "" if there is none. A run that has diverged is first taken back."""
    if RESCUED in str(error) or not (newest := _newest(folder)):
        return ""
    command = resume_command(folder.path, inputs.config, inputs.visible_devices)
    last = folder.path / newest.path.name
    if not isinstance(error, Diverged):
        return f"The last good checkpoint is {last}. To continue from it: {command}"
    if not (sound := sound_checkpoint(folder.handle, error.step)):
        return f"No checkpoint is left from well before that. The last is {last}. To try going on from it: {command}"
    words = [f"The last good checkpoint is {folder.path / sound.path.name}."]
    with writing("the folder"):
        if count := take_back(folder.handle, sound, inputs.recipe.kimg):
            words.append(f"The run is back there, with {counted(count, 'later file')} renamed to *.diverged.")
    if dataclasses.replace(sound.recipe, kimg=inputs.recipe.kimg) == inputs.recipe:
        return " ".join([*words, f"To continue from it, add other settings to this command: {command}"])
    return " ".join([*words, f"To continue from it, with the settings that it had: {command}"])


def _newest(folder: OpenFolder) -> Checkpoint | None:
    with suppress(InputError, OSError):
        return newest_checkpoint(folder.handle)[0]
    return None
