"""The last save of a run. If its folder has no room, the run is saved elsewhere while that folder is tried again."""

import shlex
import shutil
import time
from pathlib import Path

from dnnlib.errors import RunError
from dnnlib.processes import temporary_folder
from dnnlib.terminal import RUN_LOG
from training.rundir.checkpoint import Progress, checkpoint_files
from training.rundir.folder import RESCUED
from training.worker.checkpointer import Checkpointer

_TRYING_SECONDS = 20  # Slurm and torchrun kill a job 30 s after they have told it to stop.
_TRYING_SECONDS_WITHOUT_A_COPY = 60
_PAUSE_SECONDS = 1


def finish(checkpointer: Checkpointer, progress: Progress, end: float) -> None:
    """Raises unless the last step has its checkpoint and its snapshot, which the exit status promises.

    It keeps trying for a while, but not past `end`. The copy is made first, since a scheduler may not wait that long.
    """
    if checkpointer.is_saved:
        return
    folder = checkpointer.folder
    copy = None if checkpointer.has_checkpoint else _save_elsewhere(checkpointer, progress)
    seconds = _TRYING_SECONDS if copy or checkpointer.has_checkpoint else _TRYING_SECONDS_WITHOUT_A_COPY
    end = min(time.monotonic() + seconds, end - 2 * _PAUSE_SECONDS)
    if not folder.is_gone and time.monotonic() < end:
        RUN_LOG.warning(f"trying for {end - time.monotonic():.0f} s more to save in {folder.path}. Make room there.")
    while not folder.is_gone and not checkpointer.is_saved and time.monotonic() < end:
        time.sleep(_PAUSE_SECONDS)
        checkpointer.save_what_is_missing(progress)
    if copy and checkpointer.has_checkpoint:
        shutil.rmtree(copy.parent, ignore_errors=True)
        RUN_LOG.info(f"The checkpoint is now in {folder.path}, so the copy has been removed.")
    if checkpointer.is_saved:
        return

    ended = f"The run ended at {checkpointer.kimg:g} kimg, but"
    if checkpointer.has_checkpoint:
        raise RunError(f"{ended} only its checkpoint could be saved. Make room in {folder.path}.")
    problem = f"{ended} could not be saved in {folder.path}{', which has been removed' * folder.is_gone}."
    raise RunError(f"{problem}\n{_way_on(copy, checkpointer)}" if copy else f"{problem} Make room there.")


def _save_elsewhere(checkpointer: Checkpointer, progress: Progress) -> Path | None:
    """Returns a temporary run folder with the present step's checkpoint, or None if there is no room for that."""
    try:
        copy = temporary_folder("rescued-run-", checkpointer.bytes_of_a_save) / checkpointer.folder.path.absolute().name
    except OSError as error:
        RUN_LOG.warning(f"cannot make a temporary folder either: {error.strerror}.")
        return None
    try:
        checkpointer.save_copy(copy, progress)
    except OSError as error:
        if not (copy.exists() and checkpoint_files(copy)):
            RUN_LOG.warning(f"cannot save in {copy.parent} either: {error.strerror}.")
            shutil.rmtree(copy.parent, ignore_errors=True)
            return None
    RUN_LOG.warning(_way_on(copy, checkpointer))
    return copy


def _way_on(copy: Path, checkpointer: Checkpointer) -> str:
    lead = f"{RESCUED} {copy}, which may not outlast this job or a reboot."
    folder = checkpointer.folder
    if folder.is_gone:
        return f"{lead} To continue from there: {checkpointer.resume_command(copy)}"
    move = f"mv {shlex.quote(str(copy))}/* {shlex.quote(str(folder.path))}"
    return (
        f"{lead} To continue from there: {checkpointer.resume_command(copy)}\nOr make room, and bring it back: {move}"
    )
