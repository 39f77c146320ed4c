"""Reads `--class` and `--label`, for every command that draws from a conditional network."""

import functools
import logging
import math
import re
from typing import Any, NamedTuple

import numpy as np

from dnnlib.errors import InputError
from dnnlib.files import cache_key
from dnnlib.text import counted, first_few
from training.inference.latents import Floats
from training.snapshots.reader import label_facts

_MAX_NAME = 100  # bytes, of the part of a file's name

_log = logging.getLogger(__name__)


class Label(NamedTuple):
    vector: Floats  # [c_dim]
    suffix: str  # for the names of its images' files


class Labels:
    """What is known of a network's labels: from its snapshot, or else from the dataset that the snapshot names."""

    def __init__(self, c_dim: int, contents: dict[str, Any]) -> None:
        self._width = c_dim
        self._described = {key: contents.get(key) for key in ("labels", "training_set_kwargs")}

    def chosen(self, classes: str | None, vector: str | None) -> list[Label]:
        """Returns the labels that the flags name: one, unless `--class` has a list or a range."""
        if classes is not None and vector is not None:
            raise InputError("Give --class or --label, not both.")
        if not self._width:
            if classes is not None or vector is not None:
                _log.warning(
                    f"--{'label' if classes is None else 'class'} is ignored, as the network is unconditional."
                )
            return [Label(np.zeros(0, np.float32), "")]
        if vector is not None:
            return [self._vector(vector)]
        if self._facts["vectors"]:
            raise InputError(
                f"The network was trained on label vectors, so it takes no --class. Give --label with "
                f"{counted(self._width, 'number')}, such as --label {','.join(['0.5'] * min(self._width, 8))}."
            )
        if classes is None:
            raise InputError(f"The network is conditional, and needs a --class {self._on_offer()}")
        labels = [label for entry in self._entries(classes) for label in self._labels(entry)]
        if re.fullmatch(r"\s*[0-9]+\s*", classes):  # The files then have the names that NVIDIA's tools give them.
            labels = [labels[0]._replace(suffix="")]
        labels = list({label.vector.tobytes(): label for label in labels}.values())
        if empty := [
            str(n) for n in self._facts["empty"] if 0 <= n < self._width and any(one.vector[n] for one in labels)
        ]:
            _log.warning(f"the network has seen no image of class {first_few(empty)}, so expect nonsense there.")
        return labels

    def only(self, classes: str | None, vector: str | None) -> Floats:
        """Like `chosen`, for a command that takes one label."""
        first, *others = self.chosen(classes, vector)
        if others:
            raise InputError(f"--class {classes}: this command takes one class, or one blend such as 0+1.")
        return first.vector

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        return label_facts(self._width, self._described) or {"vectors": False, "names": [], "empty": []}

    @property
    def _names(self) -> list[str]:
        return self._facts["names"][: self._width]

    def _on_offer(self) -> str:
        names = f", or by name: {first_few(self._names, 20)}" if self._names else ""
        return f"from 0 to {self._width - 1}{names}."

    def _vector(self, text: str) -> Label:
        try:
            values = [float(part) for part in re.split(r"\s*,\s*|\s+", text.strip(" []"))]
        except ValueError:
            values = []
        if len(values) != self._width or not all(abs(value) < 1e30 for value in values):
            raise InputError(f"--label {text}: this network takes {counted(self._width, 'number')}, between commas.")
        return Label(np.array(values, np.float32), _suffix("label" + "_".join(f"{value:.9g}" for value in values)))

    def _entries(self, text: str) -> list[str]:
        return [text] if text in self._names else text.strip().removesuffix(",").split(",")

    def _labels(self, entry: str) -> list[Label]:
        if self._named(entry) is None:
            if entry.strip().lower() == "all":
                entry = f"0-{self._width - 1}"
            if ends := re.fullmatch(r"\s*([0-9]+)\s*-\s*([0-9]+)\s*", entry):
                first, last = sorted(map(self._number, ends.groups()))
                return [self._blend({number: 1}) for number in range(first, last + 1)]
        weights: dict[int, float] = {}
        for term in [entry] if self._named(entry) is not None else entry.split("+"):
            weighted = self._named(term) is None and re.fullmatch(r"\s*([0-9]{0,9}\.?[0-9]{1,9})\s*\*(.+)", term)
            number = self._number(weighted[2] if weighted else term)
            weights[number] = weights.get(number, 0) + (float(weighted[1]) if weighted else 1)
        if not sum(weights.values()):
            raise InputError(f"--class {entry}: the weights are all 0.")
        return [self._blend(weights)]

    def _blend(self, weights: dict[int, float]) -> Label:
        vector = np.zeros(self._width, np.float32)
        vector[list(weights)] = np.array(list(weights.values())) / math.fsum(weights.values())
        if len(weights) > 1:
            return Label(vector, _suffix("class" + "+".join(f"{n}x{vector[n]:.6g}" for n in sorted(weights))))
        (number,) = weights
        name = re.sub(r"[^\w.-]+", "_", self._names[number])[:24] if number < len(self._names) else ""
        return Label(vector, _suffix(f"class{number}-{name}" if name else f"class{number}"))

    def _named(self, text: str) -> int | None:
        """Returns the class of that name. A number is always the class's own, whatever the classes are called."""
        if text.strip().isdecimal():
            return None
        alike = [number for number, name in enumerate(self._names) if name.casefold() == text.strip().casefold()]
        return self._names.index(text) if text in self._names else alike[0] if len(alike) == 1 else None

    def _number(self, text: str) -> int:
        number = int(text) if re.fullmatch(r"\s*[0-9]{1,9}\s*", text) else self._named(text)
        if number is None or number >= self._width:
            raise InputError(
                f"There is no class '{text.strip()[:40]}'. The network needs a --class {self._on_offer()} "
                "A vector goes in --label."
            )
        return number


def _suffix(text: str) -> str:
    return f"-{text}" if len(text.encode()) <= _MAX_NAME else f"-{text[:5]}{cache_key(text)[:12]}"
