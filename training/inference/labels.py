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

# A longer suffix is replaced by a hash, because file systems limit the length of a name.
_MAX_SUFFIX_BYTES = 100

_log = logging.getLogger(__name__)


class Label(NamedTuple):
    vector: Floats  # [c_dim]
    # What tells this label's images apart in the names of their files.
    suffix: str = ""


class Labels:
    """What is known of a network's labels: from its snapshot, or else from the dataset that the snapshot names."""

    def __init__(self, c_dim: int, contents: dict[str, Any]) -> None:
        self._width = c_dim
        self._snapshot = {key: contents.get(key) for key in ("labels", "training_set_kwargs")}

    def chosen(self, classes: str | None, vector: str | None) -> list[Label]:
        """Returns the labels that the flags name: one, unless `--class` has a list or a range."""
        if classes is not None and vector is not None:
            raise InputError("Give --class or --label, not both.")
        if not self._width:
            if classes is not None or vector is not None:
                _log.warning(
                    f"--{'label' if classes is None else 'class'} is ignored, as the network is unconditional."
                )
            return [Label(np.zeros(0, np.float32))]
        if vector is not None:
            return [self._parse_vector(vector)]
        if self._facts["vectors"]:
            raise InputError(
                f"The network was trained on label vectors, so it takes no --class. Give --label with "
                f"{counted(self._width, 'number')}, such as --label {','.join(['0.5'] * min(self._width, 8))}."
            )
        if classes is None:
            raise InputError(f"The network is conditional, and needs a --class {self._describe_classes()}")
        labels = [label for entry in self._entries(classes) for label in self._parse_entry(entry)]
        if re.fullmatch(r"\s*[0-9]+\s*", classes):
            # NVIDIA's tools take one class by number and add no suffix, so such a command gives the same names here.
            labels = [labels[0]._replace(suffix="")]
        labels = list({label.vector.tobytes(): label for label in labels}.values())
        empty = [n for n in self._facts["empty"] if 0 <= n < self._width]
        if unseen := [str(n) for n in empty if any(label.vector[n] for label in labels)]:
            _log.warning(f"the network has seen no image of class {first_few(unseen)}, so expect nonsense there.")
        return labels

    def only(self, classes: str | None, vector: str | None) -> Floats:
        """Returns the vector of the label that the flags name, for a command that takes only one."""
        first, *others = self.chosen(classes, vector)
        if others:
            raise InputError(f"--class {classes}: this command takes one class, or one blend such as 0+1.")
        return first.vector

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        return label_facts(self._width, self._snapshot) or {"vectors": False, "names": [], "empty": []}

    @property
    def _names(self) -> list[str]:
        return self._facts["names"][: self._width]

    def _describe_classes(self) -> str:
        names = f", or by name: {first_few(self._names, 20)}" if self._names else ""
        return f"from 0 to {self._width - 1}{names}."

    def _parse_vector(self, text: str) -> Label:
        try:
            values = [float(part) for part in re.split(r"\s*,\s*|\s+", text.strip(" []"))]
        except ValueError:
            values = []
        if len(values) != self._width or not all(abs(value) < 1e30 for value in values):
            raise InputError(f"--label {text}: this network takes {counted(self._width, 'number')}, between commas.")
        return Label(np.array(values, np.float32), _suffix("label" + "_".join(f"{value:.9g}" for value in values)))

    def _entries(self, text: str) -> list[str]:
        """Splits a list at its commas, unless the whole text is the name of a class."""
        return [text] if text in self._names else text.strip().removesuffix(",").split(",")

    def _parse_entry(self, entry: str) -> list[Label]:
        """Reads a class, a range, "all" or a blend. A class's name wins, even if it looks like one of the others."""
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
        """Returns the class of that name. A number always means an index, even if a class has it as its name."""
        if text.strip().isdecimal():
            return None
        alike = [number for number, name in enumerate(self._names) if name.casefold() == text.strip().casefold()]
        return self._names.index(text) if text in self._names else alike[0] if len(alike) == 1 else None

    def _number(self, text: str) -> int:
        number = int(text) if re.fullmatch(r"\s*[0-9]{1,9}\s*", text) else self._named(text)
        if number is None or number >= self._width:
            raise InputError(
                f"There is no class '{text.strip()[:40]}'. The network needs a --class {self._describe_classes()} "
                "A vector goes in --label."
            )
        return number


def _suffix(text: str) -> str:
    return f"-{text}" if len(text.encode()) <= _MAX_SUFFIX_BYTES else f"-{text[:5]}{cache_key(text)[:12]}"
