"""Opens the file of --extend in the launcher, before the dataset and the recipe are known."""

import dataclasses
import sys
from pathlib import Path

from dnnlib.errors import InputError
from training.config.extension_file import COPY_NAME, ExtensionFile
from training.config.recipe import Recipe
from training.config.run_config import RunConfig
from training.extension.dataset import write_dataset
from training.extension.loading import load_functions


def open_extension(
    config: RunConfig, earlier_run: tuple[Path, Recipe] | None = None
) -> tuple[RunConfig, ExtensionFile | None]:
    """Returns the file, and the settings with its absolute path and with the images of any `dataset()` as --data.

    `earlier_run` has the folder and the recipe of a run that is to be continued or reproduced. That needs the very file
    that it was trained with, which is checked before anything is executed.
    """
    file = None if config.extend is None else ExtensionFile.read(config.extend)
    if earlier_run:
        _refuse_another(file, *earlier_run)
    if file is None:
        return config, None
    functions = load_functions(file)
    config = dataclasses.replace(config, extend=str(file.path))
    if "dataset" in functions:
        if config.data is not None:
            raise InputError(f"--extend {file.path} defines dataset(), which takes the place of --data. Drop one.")
        config = dataclasses.replace(config, data=str(write_dataset(file, functions["dataset"], bool(config.cond))))
    # Executing the file has imported torch.
    if not config.in_process and sys.modules["torch"].cuda.is_initialized():
        raise InputError(
            f"--extend {file.path}: it uses a card before the run has chosen its own, and so may take another job's. "
            "Keep networks on the CPU, and move them with .to(images) within the functions."
        )
    return config, file.having(names=frozenset(functions))


def _refuse_another(asked: ExtensionFile | None, folder: Path, recipe: Recipe) -> None:
    if asked == recipe.extension:
        return
    new_run = "To start a new run from its weights, give --resume one of its snapshots."
    if recipe.extension is None:
        raise InputError(f"{folder} was trained without --extend, so drop that flag. {new_run}")
    trained = f"{folder} was trained with an extension whose SHA-256 is {recipe.extension.sha256}"
    if asked is None:
        raise InputError(
            f"{trained}. Code is never run unless you name it, so add --extend with that file. "
            f"The run has a copy, which you should read first if the run is not yours: {folder / COPY_NAME}"
        )
    raise InputError(
        f"{trained}, and --extend {asked.path} is another file, or has been edited. The run has a copy of its own, "
        f"{folder / COPY_NAME}. {new_run}"
    )
