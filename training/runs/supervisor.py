"""Sees a run through: when its ranks fail or its cards or batch change, it starts them from the last checkpoint.

If the run ends while no rank can say so, the supervisor tells the user where it is saved and how to continue it.
"""

import dataclasses
import logging
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from dnnlib.errors import InputError, ReportedError, first_line
from dnnlib.files import user_path
from dnnlib.terminal import RUN_LOG, subscribed
from dnnlib.text import counted, printable
from gpu_planner.claims.claims import Claim
from gpu_planner.cli.tables import plan_table
from training.config.resume_command import resume_command, to_continue
from training.events import Event, ProgressUpdate, Started, Subscriber
from training.inputs import Inputs
from training.launch.health import Cause, Failure
from training.launch.launcher import Launcher, publishing
from training.launch.nodes import Nodes
from training.launch.task import GROWN, MOVED, OUT_OF_TIME, Attempt, Placement
from training.logs.subscribers import lasting_subscribers, usual_subscribers
from training.planning.forecast import describe_forecast
from training.planning.planner import Planner
from training.rundir.checkpoint import Checkpoint, newest_checkpoint, unchecked_checkpoints
from training.rundir.folder import RESCUED, TIME_RAN_OUT, OpenFolder, RunFolder, writing
from training.rundir.outdir import describe_run
from training.rundir.points import last_good_checkpoint, snapshots_of, take_back
from training.rundir.progress import Diverged
from training.runs.datasets import check_unchanged
from training.runs.elastic_controller import ElasticController
from training.worker.deadline import TimeLimit
from training.worker.tasks import TrainingTask

# --restarts counts only those of the last day. A run of months may meet many faults, and should survive rare ones.
_RESTART_WINDOW_SECONDS = 86400
_MEMORY_ADVICE = "A smaller --batch-gpu needs less and changes only the rounding; so may --nobench 1."
_MEMORY_ADVICE_IF_INVARIANT = (
    "--invariant needs room for a whole unit. With --no-invariant, --batch-gpu can lower that."
)
_NO_LIMIT = TimeLimit()

_log = logging.getLogger(__name__)


def summary(inputs: Inputs, placement: Placement, notes: Sequence[str] = ()) -> str:
    """Describes the settings and the plan, as a run does first and a dry run does alone."""
    lines = map(printable, (*notes, *inputs.notes, *placement.notes))
    plan = placement.plan
    forecast = ["", describe_forecast(plan.forecast, inputs, plan)] if plan.forecast else []
    return "\n".join([*lines, "", plan_table(plan), *forecast, ""])


def memory_advice(failure: Failure, inputs: Inputs) -> str:
    if failure.cause is not Cause.OUT_OF_MEMORY:
        return ""
    return _MEMORY_ADVICE_IF_INVARIANT if inputs.config.invariant else _MEMORY_ADVICE


class Supervisor:
    """Runs and restarts the ranks.

    Only rank 0's machine holds `folder`. `callback` is the last to get each event. `claim` is given if the run's cards
    may change.
    """

    def __init__(
        self,
        inputs: Inputs,
        nodes: Nodes,
        folder: RunFolder,
        callback: Subscriber | None = None,
        limit: TimeLimit = _NO_LIMIT,
        claim: Claim | None = None,
    ) -> None:
        self._claim = claim
        self._nodes = nodes
        self._folder = folder
        self._callback = callback
        self._limit = limit
        self._max_restarts = inputs.config.restarts
        self._launcher = Launcher(nodes, inputs.config)
        self._restart_times: list[float] = []
        # This is forgotten when the plan changes, since the same failure may then be overcome.
        self._last_failure: Failure | None = None
        # This is true from when ranks begin to train until some end in order, which saves the run.
        self._has_unsaved_steps = False
        # The latest ranks took this long to start.
        self._start_seconds = 0.0

    def make_folder(self, inputs: Inputs) -> None:
        """Makes the run's folder on this machine, unless it has one."""
        config = inputs.config
        if self._folder.path:
            return
        if config.name:
            self._folder.make_named(user_path(config.outdir) / config.name, self._nodes.number)
        else:
            description = describe_run(inputs.dataset, inputs.recipe, config)
            self._folder.make(user_path(config.outdir), description, self._nodes.number)

    def run(
        self,
        inputs: Inputs,
        planner: Planner,
        placement: Placement,
        attempt: Attempt,
        snapshot_steps: frozenset[int] | None = None,
    ) -> int:
        """Trains until the run finishes or is stopped, restarting failed ranks. Returns the exit status."""
        folder = self._folder
        with self._nodes.together():
            if 0 in placement.local_ranks:
                self.make_folder(inputs)
        task = TrainingTask(inputs, folder.opened, self._limit._replace(start=time.monotonic()), snapshot_steps)
        with subscribed(folder), lasting_subscribers(inputs, folder) as lasting:
            RUN_LOG.info(summary(inputs, placement))
            try:
                status = self._until_ended(task, planner, placement, attempt, lasting)
            except ReportedError as error:
                folder.record("failed", str(error))
                if folder.opened and (advice := _advice_after(error, folder.opened, inputs)):
                    error.args = (f"{error}\n{advice}",)
                folder.log(f"Error: {error}")
                raise
            except BaseException as error:
                stopped = isinstance(error, SystemExit | KeyboardInterrupt)
                folder.record("stopped" if stopped else "failed", "" if stopped else first_line(error))
                # The stop came while the ranks were starting or changing cards, so none of them has reported it.
                if stopped and folder.opened and not self._has_unsaved_steps:
                    announce_stop(folder.opened, inputs, self._nodes.number)
                raise
            if status:
                self._nodes.note_stop()
                why = _why_stopped(status)
                folder.log(why)
                folder.record("stopped", why)
            else:
                folder.record("finished", _why_finished(folder.opened))
            return status

    def _until_ended(
        self, task: TrainingTask, planner: Planner, placement: Placement, attempt: Attempt, lasting: list[Subscriber]
    ) -> int:
        """Launches the ranks again after each failure or move. Returns the exit status of those that end the run."""
        elastic = ElasticController(planner, placement, self._claim, self._folder, self._limit.end)
        try:
            while True:
                with self._nodes.together():
                    placement = _for_attempt(task.inputs, planner, placement, attempt)
                outcome = self._launch(task, placement, elastic.begin(placement, attempt), lasting, elastic)
                if not isinstance(outcome, Failure):
                    # Only rank 0's machine has the result.
                    if task.inputs.recipe.doublings and GROWN in self._nodes.gather(self._launcher.result):
                        with self._nodes.together():
                            if status := outcome or self._status_if_too_late():
                                if task.folder:
                                    announce_stop(task.folder, task.inputs, self._nodes.number)
                                return status
                            attempt = self._grow(task.inputs, placement)
                        continue
                    if self._launcher.result != MOVED:
                        return outcome
                    # A stop came when the ranks had already saved the run and were exiting for the move.
                    if outcome:
                        raise SystemExit(outcome)
                with self._nodes.together():
                    if isinstance(outcome, Failure):
                        # Only rank 0's machine has heard of any rebalancing.
                        sharing = self._nodes.gather(elastic.placement.sharing)[placement.plan.ranks[0].node or 0]
                        placement = placement.with_sharing(sharing)
                        placement, attempt = self._restart(outcome, task.inputs, planner, placement, attempt)
                    else:
                        placement, attempt = self._move(task.inputs, elastic)
        except (SystemExit, KeyboardInterrupt):
            # Exiting with the signal's status would promise a saved run.
            if self._has_unsaved_steps and not task.inputs.config.in_process:
                raise ReportedError("The run was stopped after a failure, before it had recovered.") from None
            raise
        finally:
            elastic.close()

    def _launch(
        self,
        task: TrainingTask,
        placement: Placement,
        attempt: Attempt,
        lasting: list[Subscriber],
        elastic: ElasticController,
    ) -> int | Failure:
        began = time.monotonic()

        def note_start(event: Event | ProgressUpdate) -> None:
            if isinstance(event, Started):
                self._has_unsaved_steps = True
                self._start_seconds = time.monotonic() - began
                self._folder.record("running")

        with ExitStack() as stack:
            subscribers: list[Subscriber] = [note_start]
            attempt = dataclasses.replace(attempt, end=self._limit.latest)
            if task.folder:
                if saved := attempt.checkpoint:
                    saved = dataclasses.replace(saved, path=task.folder.handle / saved.path.name)
                    attempt = dataclasses.replace(attempt, checkpoint=saved)
                subscribers += stack.enter_context(usual_subscribers(task.inputs, placement, attempt, task.folder))
            publish = publishing(*subscribers, *lasting, *filter(None, [self._callback]))

            def listener(kind: str, value: Any) -> Any:
                return elastic.answer(value) if kind == "question" else publish(kind, value)

            outcome = self._launcher.launch(task, placement, attempt, listener, self._folder.descriptors)
            if not isinstance(outcome, Failure):
                self._has_unsaved_steps = False
            return outcome

    def _status_if_too_late(self) -> int:
        """Returns 0 if new ranks have time to start, and as long again for their first step, or else OUT_OF_TIME."""
        is_late = time.monotonic() + 2 * self._start_seconds > self._limit.latest
        return OUT_OF_TIME if any(self._nodes.gather(is_late)) else 0

    def _grow(self, inputs: Inputs, placement: Placement) -> Attempt:
        """Returns the next attempt, after the ranks have saved the run and left for a larger batch."""
        checkpoint = self._checkpoint_to_go_on_from(inputs, placement)
        batch = inputs.recipe.stage_at(checkpoint.step).batch
        return Attempt(checkpoint=checkpoint, reason=f"The batch grows to {batch}.")

    def _checkpoint_to_go_on_from(self, inputs: Inputs, placement: Placement) -> Checkpoint:
        """Returns, on every machine, the checkpoint that ranks have written before leaving for others."""
        opened = self._folder.opened
        own = newest_checkpoint(opened.handle)[0] if opened else None
        checkpoint = self._nodes.gather(own)[placement.plan.ranks[0].node or 0]
        if checkpoint is None:
            raise ReportedError("The checkpoint from which the run was to go on with other ranks has gone.")
        self._last_failure = None
        if inputs.contents:
            check_unchanged(inputs.dataset, inputs.contents, checkpoint)
        return checkpoint

    def _move(self, inputs: Inputs, elastic: ElasticController) -> tuple[Placement, Attempt]:
        """Returns the next placement and attempt, after the ranks have saved the run and left for other cards."""
        checkpoint = self._checkpoint_to_go_on_from(inputs, elastic.placement)
        placement, reason = elastic.change_cards(checkpoint.step)
        RUN_LOG.info(f"\n{printable(reason)} Going on from {checkpoint.kimg:g} kimg.\n\n{plan_table(placement.plan)}\n")
        return placement, Attempt(checkpoint=checkpoint, reason=reason)

    def _restart(
        self, failure: Failure, inputs: Inputs, planner: Planner, placement: Placement, attempt: Attempt
    ) -> tuple[Placement, Attempt]:
        """Returns the next placement and attempt, or raises the failure if a restart is of no use or not allowed."""
        now = self._nodes.decide(time.time)
        recent = [moment for moment in self._restart_times if now - moment < _RESTART_WINDOW_SECONDS]
        self._restart_times = [*recent, now]
        advice = memory_advice(failure, inputs)
        if failure.cause <= Cause.FINAL or not self._max_restarts:
            raise failure.error(advice)
        repeats = failure.repeats(self._last_failure)
        if repeats and not placement.graphed:
            raise failure.error(_why_restarting_is_useless(failure, placement))
        if len(self._restart_times) > self._max_restarts:
            raise failure.error(f"Giving up after {counted(self._max_restarts, 'restart')} (--restarts). {advice}")
        if any(self._nodes.gather(time.monotonic() > self._limit.end)):
            raise failure.error("--max-time leaves no time for a restart.")
        opened = self._folder.opened
        if opened and opened.is_gone:
            raise failure.error(f"{opened.path} has been removed, so there is nothing to restart from.")
        _log.warning(failure.text)

        placement, changes = planner.plan_after_failure(placement, failure.rank if advice else None)
        self._last_failure = None if changes else failure
        # CUDA graphs depend on the driver and on cuDNN, and only save time. So the run does without them before it
        # gives up.
        if repeats:
            placement = planner.give_up_graphs(placement)
            changes = [*changes, "That has happened twice, so the run goes on without CUDA graphs."]
        checkpoint, warnings = newest_checkpoint(self._folder.path) if self._folder.path else (None, [])
        # A branch may have no checkpoint of its own yet.
        checkpoint = self._nodes.gather(checkpoint or attempt.checkpoint)[placement.plan.ranks[0].node or 0]
        if inputs.contents:
            check_unchanged(inputs.dataset, inputs.contents, checkpoint)
        start = f"{checkpoint.kimg:g} kimg" if checkpoint else "the beginning"
        restart = f"Restart {len(self._restart_times)} of {self._max_restarts}, from {start}."
        _log.info("\n".join([*warnings, " ".join([*changes, restart])]))
        if changes:
            RUN_LOG.info(f"\n{plan_table(placement.plan)}\n")
        return placement, Attempt(checkpoint=checkpoint, reason=" ".join([failure.text, *changes]), restarted=True)


def _for_attempt(inputs: Inputs, planner: Planner, placement: Placement, attempt: Attempt) -> Placement:
    """Returns the placement for the batch that the attempt starts with, and announces it if it is a new one."""
    fitted = planner.for_step(placement, attempt.step)
    if fitted is not placement:
        recipe = inputs.recipe
        table = f"\n\n{plan_table(fitted.plan)}\n" if len(fitted.full_plan.ranks) > 1 else ""
        RUN_LOG.info(f"From {recipe.kimg_at(attempt.step):g} kimg {recipe.describe_batch_at(attempt.step)}.{table}")
    return fitted


def announce_stop(folder: OpenFolder, inputs: Inputs, node: int | None) -> None:
    """Reports a stop that came while no rank was training."""
    if saved := _newest_if_readable(folder):
        file = snapshots_of(folder.handle).get(saved.kimg, saved.path)
        RUN_LOG.info(f"\nStopped at {saved.kimg:g} kimg: {folder.path / file.name}")
        command = resume_command(folder.path, inputs.config, inputs.visible_devices)
        is_unchanged = inputs.checkpoint and saved.document == inputs.checkpoint.document
        RUN_LOG.info(to_continue(command, node, bool(inputs.changes and is_unchanged)))


def _advice_after(error: ReportedError, folder: OpenFolder, inputs: Inputs) -> str:
    """Returns advice on continuing the run, or "" if there is none. A run that has diverged is first taken back."""
    if RESCUED in str(error) or not (newest := _newest_if_readable(folder)):
        return ""
    command = resume_command(folder.path, inputs.config, inputs.visible_devices)
    last = folder.path / newest.path.name
    if not isinstance(error, Diverged):
        return f"The last good checkpoint is {last}. To continue from it: {command}"
    if not (good := last_good_checkpoint(folder.handle, error.step)):
        return f"No checkpoint is left from well before that. The last is {last}. To try going on from it: {command}"
    words = [f"The last good checkpoint is {folder.path / good.path.name}."]
    with writing("the folder"):
        if count := take_back(folder.handle, good, inputs.recipe.kimg):
            words.append(f"The run is back there, with {counted(count, 'later file')} renamed to *.diverged.")
    if dataclasses.replace(good.recipe, kimg=inputs.recipe.kimg) == inputs.recipe:
        return " ".join([*words, f"To continue from it, add other settings to this command: {command}"])
    return " ".join([*words, f"To continue from it, with the settings that it had: {command}"])


def _newest_if_readable(folder: OpenFolder) -> Checkpoint | None:
    with suppress(InputError, OSError):
        return newest_checkpoint(folder.handle)[0]
    return None


def _why_finished(folder: OpenFolder | None) -> str:
    saved = next(unchecked_checkpoints(folder.handle), None) if folder else None
    return saved.document.early_ending if saved else ""


def _why_stopped(status: int) -> str:
    if status == OUT_OF_TIME:
        return TIME_RAN_OUT
    return f"It was told to stop ({signal.Signals(status - 128).name})."


def _why_restarting_is_useless(failure: Failure, placement: Placement) -> str:
    place = f"at step {failure.step:,}" if failure.step >= 0 else "before the first step"
    suspects_kernels = "CUDA" in failure.gist and placement.compute.kernels != "off"
    hint = " --kernels off shows whether the project's kernels are to blame." if suspects_kernels else ""
    return f"That has now happened twice {place}, so another restart would not help.{hint}"
