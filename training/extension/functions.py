"""An extension's functions as training calls them, and the context that they get."""

import functools
import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dnnlib.errors import InputError, first_line
from training.config.extension_file import ExtensionFile
from training.draws import Draws
from training.extension.loading import Functions, blaming, load_functions
from training.extension.memory import StandIn


class Context:
    """What `augment` and `image_loss` are told of their samples. docs/guides/extending.md describes it for users."""

    def __init__(self, function: str, draws: Draws, labels: Callable[[], Tensor | None], p: float, kimg: float) -> None:
        self._function = function
        self._draws = draws
        self._labels = labels
        self._p = p
        self._kimg = _not_negative(kimg)

    @functools.cached_property
    def labels(self) -> Tensor | None:
        """The samples' labels, as [N, width] with classes one-hot, or None if the run has none."""
        return self._labels()

    @property
    def p(self) -> float:
        """ADA's present probability. It is 0 under --aug noaug."""
        self._refuse_graphs("p")
        return self._p

    @property
    def kimg(self) -> float:
        """The thousands of images that the run had seen before this step."""
        self._refuse_graphs("kimg")
        return self._kimg

    def uniform(self, name: str, *shape: int) -> Tensor:
        """Returns [N, *shape] values between 0 and 1. Within one call of a function, one name gives one draw."""
        return self._draws.uniform(f"extension/{self._function}/uniform/{name}", *shape)

    def normal(self, name: str, *shape: int) -> Tensor:
        """Returns [N, *shape] values from the standard normal distribution."""
        return self._draws.normal(f"extension/{self._function}/normal/{name}", *shape)

    def _refuse_graphs(self, name: str) -> None:
        # A graph would keep this step's number for ever.
        if self._draws.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"it reads context.{name}, which changes between steps")


class UserFunctions:
    """The functions of an extension. What they return is checked at every call, and a mistake is reported by name."""

    def __init__(self, file: ExtensionFile | None, stand_ins: bool = False) -> None:
        self._file = file
        self._functions: Functions = {}
        if file and stand_ins:
            self._functions = {name: StandIn(use, name == "augment") for name, use in file.memory.items()}
        # A file with only a dataset is not executed again, since it may load all its images on being imported.
        elif file and file.names != {"dataset"}:
            self._functions = load_functions(file)

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def __call__(self, name: str, values: Tensor, *context: Context) -> Tensor:
        """Calls one of the functions of logits or of images."""
        assert self._file is not None
        # The function has just worked outside the capture, so any error within it means only that graphs will not do.
        is_captured = values.is_cuda and torch.cuda.is_current_stream_capturing()
        with _as_graph_problem(name) if is_captured else blaming(self._file, name):
            result = self._functions[name](values, *context)
        shape = values.shape if name == "augment" else values.shape[:1]
        if not isinstance(result, Tensor) or result.shape != shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            wanted = "images of the same shape" if name == "augment" else "one value for each sample"
            raise self.error(
                f"{name} returned {found} for {list(values.shape)}. It must return {wanted}: {list(shape)}"
            )
        return result.to(values)

    def lr_factor(self, kimg: float) -> float:
        if not (self._file and "lr_factor" in self):
            return 1
        kimg = _not_negative(kimg)
        with blaming(self._file, "lr_factor"):
            factor = self._functions["lr_factor"](kimg)
        if isinstance(factor, Tensor | np.ndarray) and factor.ndim == 0:
            factor = factor.item()
        if not isinstance(factor, numbers.Real) or not 0 <= float(factor) < math.inf:
            raise self.error(f"lr_factor({kimg:g}) returned {factor!r:.60}. It must return a finite number, 0 or more")
        return float(factor)

    def error(self, problem: str) -> InputError:
        assert self._file is not None
        return InputError(f"--extend {self._file.path}: {problem}.")


def functions_on(file: ExtensionFile | None, device: torch.device) -> UserFunctions:
    """Returns the functions for a trainer on that device. On meta tensors they are stand-ins that take their memory."""
    return UserFunctions(file, stand_ins=True) if device.type == "meta" else _loaded(file, file and file.path, device)


@functools.lru_cache(maxsize=1)
def _loaded(file: ExtensionFile | None, *rest_of_key: object) -> UserFunctions:
    """A trial has several trainers at once, and a network of the file's should be on the card only once."""
    return UserFunctions(file)


def _not_negative(kimg: float) -> float:
    """The checks and the trials start at step 0, which lies before kimg 0 if the run's batch has been raised."""
    return max(kimg, 0.0)


@contextmanager
def _as_graph_problem(name: str) -> Iterator[None]:
    """After a RuntimeError during a capture the trainer does without graphs, and the message is given as the reason."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"the extension's {name} cannot be captured: {first_line(error)}") from error
