"""An extension's functions as training calls them, and the context that they get."""

import functools
import logging
import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor

from dnnlib.errors import InputError
from training.config.extension_file import ExtensionFile
from training.draws import Draws
from training.extension.loading import Functions, blaming, load_functions

_log = logging.getLogger(__name__)


class Context:
    """What `augment` and `image_loss` are told of their samples. docs/guides/extending.md describes it for users."""

    def __init__(self, function: str, draws: Draws, labels: Callable[[], Tensor | None], p: float, kimg: float) -> None:
        self._function = function
        self._draws = draws
        self._labels = labels
        self._p = p
        self._kimg = kimg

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
        # A graph would keep this step's number for ever. After a RuntimeError the trainer does without graphs.
        if self._draws.table:
            raise RuntimeError(f"the extension's {self._function} reads context.{name}, which changes between steps")


class UserFunctions:
    """The functions of an extension. What they return is checked at every call, and a mistake is reported by name."""

    def __init__(self, file: ExtensionFile | None) -> None:
        self._file = file
        # A file with only a dataset is not executed again, since it may load all its images on being imported.
        self._functions: Functions = load_functions(file) if file and file.names != {"dataset"} else {}

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def __call__(self, name: str, values: Tensor, *context: Context) -> Tensor:
        """Calls one of the functions of logits or of images."""
        assert self._file is not None
        shape = values.shape if name == "augment" else values.shape[:1]
        try:
            # On a card a RuntimeError may mean a faulty card or a failed graph capture, which have their own cures.
            with blaming(self._file, name, unless=RuntimeError if values.is_cuda else ()):
                result = self._functions[name](values, *context)
        except InputError:
            if not values.is_meta:
                raise
            # The memory model runs the step on meta tensors, which have no values for a function to look at.
            _note_uncounted(name)
            return values if values.shape == shape else values.flatten(1).sum(1)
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
        with blaming(self._file, "lr_factor"):
            factor = self._functions["lr_factor"](kimg)
        if isinstance(factor, Tensor) and factor.ndim == 0:
            factor = factor.item()
        if not isinstance(factor, numbers.Real) or not 0 <= float(factor) < math.inf:
            raise self.error(f"lr_factor({kimg:g}) returned {factor!r:.60}. It must return a finite number, 0 or more")
        return float(factor)

    def error(self, problem: str) -> InputError:
        assert self._file is not None
        return InputError(f"--extend {self._file.path}: {problem}.")


def functions_on(file: ExtensionFile | None, device: torch.device) -> UserFunctions:
    """Returns the functions for a trainer on that device.

    A file may keep a network, which it moves to the device of the first images that it sees. So each device has a
    module of its own. Every count on meta tensors gets a new one, so that each count includes that network's weights.
    """
    return UserFunctions(file) if device.type == "meta" else _shared_functions(file, file and file.path, device)


@functools.lru_cache(maxsize=1)
def _shared_functions(file: ExtensionFile | None, *rest_of_key: object) -> UserFunctions:
    return UserFunctions(file)


@functools.cache
def _note_uncounted(name: str) -> None:
    _log.info(f"The extension's {name} needs real values, so only the trial on each card accounts for its memory.")
