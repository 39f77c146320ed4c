"""The subscriber that logs to Weights & Biases, under --wandb. No failure of that service ends a run."""

import importlib.util
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dnnlib.errors import InputError, first_line
from dnnlib.files import write_text
from dnnlib.spelling import pip_install
from dnnlib.terminal import RUN_LOG
from training.config.derivation import settings_for
from training.config.run_config import RunConfig
from training.events import (
    Event,
    HealthChecked,
    MetricComputed,
    ProgressUpdate,
    SnapshotSaved,
    Started,
    Subscriber,
    Tick,
)
from training.inputs import Inputs
from training.rundir.codec import encode
from training.rundir.folder import OpenFolder, writing
from training.rundir.health import scalars_of

# This file keeps the run's id at Weights & Biases, so that a continued run logs to the same place.
_ID_NAME = "wandb-id.txt"
_AXIS = "Progress/kimg"


def check_wandb(config: RunConfig) -> None:
    if _project(config) and not importlib.util.find_spec("wandb"):
        raise InputError(f"--wandb needs its library: {pip_install('wandb')}\nOr give --wandb none.")


@contextmanager
def weights_and_biases(inputs: Inputs, folder: OpenFolder) -> Iterator[Subscriber]:
    run: Any = None

    def log(event: Event | ProgressUpdate) -> None:
        nonlocal run
        if isinstance(event, Started) and not run and (project := _project(inputs.config)):
            with writing("to Weights & Biases", errors=Exception):
                run = _open(project, inputs, folder)
        elif run and isinstance(event, Tick | HealthChecked | MetricComputed | SnapshotSaved):
            with writing("to Weights & Biases", errors=Exception):
                run.log({_AXIS: event.kimg, **_figures(event)})

    exit_code = 1
    try:
        yield log
        exit_code = 0
    finally:
        if run:
            with writing("to Weights & Biases", errors=Exception):
                run.finish(exit_code=exit_code)


def _project(config: RunConfig) -> str | None:
    return None if config.wandb == "none" else config.wandb


def _open(project: str, inputs: Inputs, folder: OpenFolder) -> Any:
    import wandb

    if not (id_file := folder.handle / _ID_NAME).exists():
        write_text(id_file, secrets.token_hex(8))
    team, _, project = project.rpartition("/")
    options: dict[str, Any] = {
        "entity": team or None,
        "project": project,
        "id": id_file.read_text(encoding="utf-8-sig").strip(),
        "name": folder.path.absolute().name,
        "dir": folder.path.absolute(),
        "config": encode(inputs.stored_options) | settings_for(inputs.recipe) | {"extend": inputs.config.extend},
        "allow_val_change": True,
        "settings": wandb.Settings(console="off", quiet=True, login_timeout=30),
    }
    try:
        run = wandb.init(resume="allow", **options)
    except wandb.Error as error:
        RUN_LOG.warning(f"logging to Weights & Biases offline, for `wandb sync` to upload: {first_line(error)}.")
        run = wandb.init(mode="offline", **options)
    run.define_metric("*", step_metric=_AXIS)
    return run


def _figures(event: Tick | HealthChecked | MetricComputed | SnapshotSaved) -> dict[str, Any]:
    if isinstance(event, Tick):
        return {name: figure["mean"] for name, figure in event.stats.items() if isinstance(figure, dict)}
    if isinstance(event, HealthChecked):
        return scalars_of(event.health)
    if isinstance(event, MetricComputed):
        return {f"Metrics/{name}": value for name, value in event.results.items()}
    import wandb

    return {"Samples": wandb.Image(str(event.path.with_name(f"fakes{int(event.kimg):06}.png")))}
