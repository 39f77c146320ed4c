"""Writes a run folder's config.toml, with which `train.py --config` starts the run again, and any extension's copy."""

import os
from pathlib import Path
from typing import Any

from dnnlib.downloads import is_remote
from dnnlib.errors import InputError
from dnnlib.files import atomic_write, user_path, write_text
from dnnlib.settings import settings_of
from training.config.config_file import read_settings, settings_text
from training.config.derivation import base_recipe, settings_for
from training.config.extension_file import COPY_NAME
from training.config.run_config import RunConfig, given, names_that_are
from training.inputs import Inputs
from training.snapshots.sources import PRETRAINED

_NAME = "config.toml"
# These describe one command rather than the run, so they are not saved.
_OF_ONE_COMMAND = ("resume", "reproduce", "in_process", "name", "max_time", "branch", "accept_data_change")
_ARCHITECTURE = ("cbase", "cmax", "map_depth")


def write_config(inputs: Inputs, folder: Path) -> None:
    """Writes the settings that were given or have changed. Derived ones are left out, to follow any new flags."""
    asked = _first_settings(inputs, folder)
    not_remembered = [name for name in names_that_are("not remembered") if name not in _OF_ONE_COMMAND]
    settings = {name: value for name, value in asked.items() if name in not_remembered}
    settings["outdir"] = str(folder.resolve().parent)
    if (rig := settings.get("rig")) and os.path.isfile(user_path(rig)):
        settings["rig"] = os.path.abspath(user_path(rig))
    defaults = {name: setting.default for name, setting in settings_of(RunConfig).items()}
    settings |= {name: value for name, value in inputs.options.items() if name in asked or value != defaults[name]}
    settings |= _recipe_settings(inputs, asked)
    if inputs.parent or asked.get("branch"):
        point = f"{inputs.parent.run}@{inputs.parent.kimg:.3f}" if inputs.parent else asked["resume"]
        settings |= {"resume": point, "branch": True, "accept_data_change": asked.get("accept_data_change")}
    elif inputs.transfer:
        # A downloaded snapshot is named by its source, since the cache may be emptied.
        source = asked.get("resume", "")
        settings["resume"] = source if source in PRETRAINED or is_remote(source) else inputs.transfer.path
    if extension := inputs.recipe.extension:
        assert extension.source is not None
        with atomic_write(folder / COPY_NAME) as file:
            file.write(extension.source)
        if "dataset" in extension.names:
            del settings["data"]
    write_text(folder / _NAME, settings_text(settings, "train.py --config with this file starts the run again."))


def _first_settings(inputs: Inputs, folder: Path) -> dict[str, Any]:
    """Returns the settings that the run began with, so that a continued run keeps its first cards and description."""
    try:
        return given(RunConfig(**read_settings(folder / _NAME)))
    except InputError:
        return given(inputs.config)


def _recipe_settings(inputs: Inputs, asked: dict[str, Any]) -> dict[str, Any]:
    recipe = inputs.recipe
    derived = settings_for(base_recipe(recipe.cfg, inputs.dataset.shape, recipe.batch))
    needed = {"cfg", "batch", *asked, *(_ARCHITECTURE if inputs.transfer else ())}
    settings = settings_for(recipe)
    # --max-p may have been lowered since the run began, and a start above it would be refused.
    if settings["initstrength"]:
        settings["initstrength"] = min(settings["initstrength"], recipe.max_p)
    # The same goes for --batch, and a --batch-start above it.
    if recipe.batch_start:
        settings["batch_start"] = min(recipe.batch_start, recipe.batch)
    return {name: value for name, value in settings.items() if name in needed or value != derived[name]}
