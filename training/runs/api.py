"""`training.train` and `training.plan`.

The launcher runs in a child process, so that nothing in it can touch the caller's signal handlers, environment, torch
or other threads. Its log records and events come back to the caller.
"""

import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

from dnnlib.child_process import linked_to_parent, serve_one, start_child
from dnnlib.errors import InputError, ReportedError
from dnnlib.files import user_path
from dnnlib.settings import flag_of
from dnnlib.signals import exit_on_stop_signals, handling, unclaimed_stop_signals
from training.config.config_file import overlaid
from training.config.run_config import RunConfig, config_of, given
from training.events import Event, ProgressUpdate, Stop
from training.launch.nodes import Nodes
from training.runs.results import DryRun, Run

_ONLY_IN_THE_COMMAND = ("benchmark", "self_test", "reproduce", "json")


def train(
    config: RunConfig | str | os.PathLike[str] | None = None,
    *,
    on_event: Callable[[Event], object] | None = None,
    **settings: Any,
) -> Run:
    """Trains as train.py does, and returns the run once it has finished or been stopped.

    The keywords are train.py's flags, with underscores. They overrule `config`, which is a RunConfig or a TOML file.
    `on_event` is called in this thread while training waits, and may raise `Stop` to save and end the run. Any other
    exception from it, or Ctrl-C, also saves the run, and is then raised again.
    """
    config = _combined(config, settings)
    if config.dry_run:
        raise InputError("dry_run: call training.plan instead.")
    if on_event is not None and not callable(on_event):
        raise InputError(f"on_event must be a function, and cannot be a {type(on_event).__name__}.")
    _, folder = _launch(config, on_event)
    return Run(folder)


def plan(config: RunConfig | str | os.PathLike[str] | None = None, **settings: Any) -> DryRun:
    """Returns what `train.py --dry-run` shows for those settings. It claims no card, and writes no run folder."""
    return _launch(dataclasses.replace(_combined(config, settings), dry_run=True, in_process=None), None)


def main(link: str) -> None:
    """Runs the launcher in the child process that `train`, `plan` or a sweep has started."""
    with linked_to_parent(link) as send:

        def forward(event: Event) -> None:
            if send("event", event):
                raise Stop

        exit_on_stop_signals()
        try:
            config, command = send("question", "What is to be done?")
            send("result", _train_or_plan(config, forward, command))
        except ReportedError as error:
            send("error", error)


def _combined(config: RunConfig | str | os.PathLike[str] | None, settings: dict[str, Any]) -> RunConfig:
    if isinstance(config, str | os.PathLike):
        settings = overlaid(user_path(os.fspath(config)), settings)
    elif isinstance(config, RunConfig | None):
        settings = (given(config) if config else {}) | settings
    else:
        raise InputError(f"config must be a RunConfig or a TOML file, and cannot be a {type(config).__name__}.")
    combined = config_of(settings)
    if names := [name for name in _ONLY_IN_THE_COMMAND if getattr(combined, name)]:
        raise InputError(f"Only the command has {flag_of(names[0])}: run train.py with it.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("training.train starts its own ranks, on one machine. Under torchrun, run train.py.")
    return combined


def _train_or_plan(config: RunConfig, on_event: Callable[[Event], object], command: list[str]) -> Any:
    """Returns the dry run, or the run's status and folder. Other users see `command` beside the cards it claims."""
    from gpu_planner.claims.claims import Claim
    from training.runs.modes import run_dry, run_training

    def callback(event: Event | ProgressUpdate) -> None:
        if not isinstance(event, ProgressUpdate):
            on_event(event)

    with Nodes() as nodes, Claim(command) as claim:
        return run_dry(config, nodes) if config.dry_run else run_training(config, nodes, claim, callback)


def _launch(config: RunConfig, on_event: Callable[[Event], object] | None) -> Any:
    command = [os.path.basename(sys.argv[0]), *sys.argv[1:]] if sys.argv else ["python"]
    outcome: dict[str, Any] = {}
    # Exceptions from `on_event` and from signals are held here, and raised again once the run has been saved.
    raised: list[BaseException] = []

    def notify(event: Event) -> None:
        try:
            if on_event and not raised:
                on_event(event)
        except Stop:
            raise
        except BaseException as error:
            raised.append(error)
            raise Stop from None

    def receive(kind: str, value: Any) -> Any:
        """Answers a message from the launcher. The answer to an event says whether the run should stop."""
        if kind == "question":
            return config, command
        if kind != "event":
            return outcome.update({kind: value})
        try:
            notify(value)
        except Stop:
            return True
        return False

    if config.in_process:
        outcome["result"] = _train_or_plan(config, notify, command)
    else:
        _serve_launcher(receive, raised)
    # A signal's exit status promises that the run was saved, so an error from the launcher takes precedence over it.
    if raised and not (isinstance(raised[0], SystemExit) and "error" in outcome):
        raise raised[0]
    if "error" in outcome:
        raise outcome["error"]
    if "result" not in outcome:
        raise ReportedError("The launcher ended before it had a result. Its own error, if it had one, is on stderr.")
    return outcome["result"]


def _serve_launcher(receive: Callable[[str, Any], Any], raised: list[BaseException]) -> None:
    """Starts the launcher and listens until it has ended. A signal stops it, and only a second Ctrl-C kills it."""
    process, connection = start_child(__name__, [], os.environ)

    def stop(reason: KeyboardInterrupt | SystemExit) -> None:
        raised.append(reason)
        process.terminate()

    try:
        with handling(unclaimed_stop_signals(), lambda number: stop(SystemExit(128 + number))):
            while not connection.closed:
                try:
                    if connection.poll(None):
                        serve_one(connection, receive)
                except (KeyboardInterrupt, SystemExit) as interruption:
                    interrupts = [reason for reason in (*raised, interruption) if isinstance(reason, KeyboardInterrupt)]
                    if len(interrupts) > 1:
                        raise
                    stop(interruption)
            process.wait()
    finally:
        process.kill()
        process.wait()
        connection.close()
