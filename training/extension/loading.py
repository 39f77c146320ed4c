"""Executes an extension's file, and finds the functions that it defines."""

import ast
import difflib
import os
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from dnnlib.errors import InputError, first_line, ran_out_of_memory
from training.config.extension_file import ExtensionFile

NAMES = ("real_loss", "fake_loss", "generator_loss", "image_loss", "augment", "lr_factor", "dataset")

Functions = dict[str, Callable[..., Any]]

# How similar to one of NAMES, from 0 to 1, a public function's name must be to count as a misspelling. A function that
# the file never uses was most likely meant for us, so a distant likeness is enough. One that it uses is a helper.
_MIN_LIKENESS_IF_UNUSED = 0.6
_MIN_LIKENESS_IF_USED = 0.85
_CARD_ERROR = re.compile("CUDA error|CUDNN_STATUS|CUBLAS_STATUS|unable to find an engine")
# This variable is set while a file is being executed, and so also in any process that the file starts.
_EXECUTING_VARIABLE = "SG2_EXECUTING_EXTENSION"


def load_functions(file: ExtensionFile) -> Functions:
    """Executes the file as a new module, and returns those of NAMES that it defines.

    Its folder is not put on the import path. It may be someone else's run folder, and libraries that look for optional
    packages would then execute files there that the user has never named.
    """
    assert file.path is not None and file.source is not None, "This recipe was read from a run folder."
    if _EXECUTING_VARIABLE in os.environ:
        raise InputError('It starts training when it is imported. Put that under `if __name__ == "__main__":`')
    if b"\0" in file.source:
        raise InputError(f"--extend {file.path}: it must be a Python file, saved as UTF-8.")
    module = ModuleType(f"extension_{file.sha256[:12]}")
    module.__file__ = str(file.path)
    with seeded(), blaming(file, "the file"), ExitStack() as undo:
        # Dataclasses and pickle look a class's module up by its name.
        sys.modules[module.__name__] = module
        os.environ[_EXECUTING_VARIABLE] = "1"
        undo.callback(os.environ.pop, _EXECUTING_VARIABLE)
        tree = ast.parse(file.source, file.path)
        exec(compile(tree, file.path, "exec"), vars(module))

    functions = {name: getattr(module, name) for name in NAMES if hasattr(module, name)}
    for name, value in functions.items():
        if not callable(value):
            raise InputError(f"--extend {file.path}: {name} must be a function, and is a {type(value).__name__}.")
    _refuse_misspellings(file, tree, module)
    if not functions:
        raise InputError(f"--extend {file.path}: it defines none of {', '.join(NAMES)}.")
    return functions


@contextmanager
def seeded() -> Iterator[None]:
    """Seeds the global generators for the block, so that a network or a dataset is the same in every process."""
    # A launcher imports this module in any case, and needs torch only if there is an extension.
    import torch

    with torch.random.fork_rng(devices=[]), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        yield


@contextmanager
def blaming(file: ExtensionFile, subject: str) -> Iterator[None]:
    """Turns an error of the user's code in the block into one message, with the line of the file that led to it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        # A shortage of memory, a faulty card and a failed graph capture are no mistakes, and have their own cures.
        if ran_out_of_memory(error) or _CARD_ERROR.search(str(error)):
            raise
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file.path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"--extend {file.path}: {subject} failed{where}. {cause}.") from error


def _refuse_misspellings(file: ExtensionFile, tree: ast.Module, module: ModuleType) -> None:
    """Refuses a function such as `generator_los`, since the run would otherwise go on without it."""
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    missing = [name for name in NAMES if not hasattr(module, name)]
    for name, value in vars(module).items():
        # A class such as Dataset is a helper, unless the file defines it and never uses it. So is whatever is imported
        # and used, and whatever `import *` has brought.
        is_helper = sum([name in used, name in imported, isinstance(value, type)]) >= 2
        is_foreign = "*" in imported and getattr(value, "__module__", None) != module.__name__
        if name in NAMES or name.startswith("_") or not callable(value) or is_helper or is_foreign:
            continue
        candidates, likeness = (missing, _MIN_LIKENESS_IF_USED) if name in used else (NAMES, _MIN_LIKENESS_IF_UNUSED)
        if near := difflib.get_close_matches(name.lower(), candidates, 1, likeness):
            raise InputError(
                f"--extend {file.path}: training has no use for '{name}'. Did you mean '{near[0]}'? "
                f"It calls only {', '.join(NAMES)}. If yours is a helper, name it '_{name}'."
            )
