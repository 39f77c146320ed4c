"""What a file holds, as plain data: modules as class names and states, arrays, and stand-ins for anything else.

Nothing in a state is trusted, so every accessor checks what it returns.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnlib.errors import InputError
from dnnlib.text import printable

STYLEGAN3_REFUSAL = "it holds a StyleGAN3 generator, and only StyleGAN2 is supported"
# Every network of NVIDIA's TensorFlow releases is stored under this class name.
TENSORFLOW_NETWORK = "TensorFlow network"
# A snapshot of a generator alone has a module of this class under "D". It is read as None.
NO_DISCRIMINATOR = "NoDiscriminator"

# The dicts in which `nn.Module` keeps its children and its tensors.
_TABLES = ("_modules", "_parameters", "_buffers")
# A 1024 px generator has 72 modules.
_MAX_MODULES = 500
_MAX_ENTRIES = 200
_MAX_DEPTH = 8
# G, D and G_ema may all be the same object, and so share their arrays.
_MAX_USES = 3


class DamageError(InputError):
    """A value that no program writes. It refuses the whole file, unlike a network that is merely of another kind."""


class Unknown:
    """Stands for something that has no place in a snapshot. Whatever the pickle then gives it is dropped."""

    def __init__(self, reason: str) -> None:
        # This is what the user is told if a network holds it.
        self.reason = reason


@dataclass(frozen=True)
class StoredWeights:
    """A network of a safetensors file."""

    options_json: str
    tensors: dict[str, Tensor]


class StoredArray:
    """A NumPy array of floats, once the pickle has given it its values."""

    def __init__(self, values: Tensor | Unknown | None = None) -> None:
        self.values = values
        self._uses = 0

    def take(self) -> Tensor:
        """Returns the values. A pickle can name one array any number of times, and each use may be copied."""
        self._uses += 1
        if not isinstance(self.values, Tensor) or self._uses > _MAX_USES:
            raise DamageError("it is damaged: its variables are larger than their data")
        return self.values


class StoredModule:
    """A module's class name and pickled state. Indexing finds a child, a tensor or a plain attribute by name."""

    def __init__(self, class_name: str, state: Any = None) -> None:
        if not isinstance(class_name, str):
            raise InputError("it is damaged: a module has no class name")
        self.class_name = class_name[:100]
        self.state = state

    def __contains__(self, name: str) -> bool:
        return any(name in self._table(table) for table in _TABLES) or name in self.state

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise InputError(f"its {self.class_name} is not StyleGAN2's: it has no '{name}'")
        value = next((self.state[table] for table in _TABLES if name in self.state[table]), self.state)[name]
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, StoredModule | Tensor | str | int | float | None):
            raise self._damaged(name)
        return value

    def argument(self, name: str) -> Any:
        """Returns what the constructor was given under that name, unchecked, or None."""
        arguments = self.state.get("_init_kwargs")
        return arguments.get(name) if isinstance(arguments, dict) else None

    def layer(self, name: str) -> "StoredModule":
        if not isinstance(layer := self[name], StoredModule):
            raise InputError(f"its {self.class_name} is not StyleGAN2's: its '{name}' is no layer")
        return layer

    def integer(self, name: str, least: int, most: int) -> int:
        """Returns the attribute `name`, which must be an integer from `least` to `most`."""
        return self.checked_integer(self[name], name, least, most)

    def checked_integer(self, value: Any, name: str, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise DamageError(f"the {name} of its {self.class_name} is not a whole number from {least} to {most:,}")
        return value

    def numbers(self, name: str) -> list[Any]:
        """Returns the attribute `name`, which must be a short list."""
        values = self.state.get(name)
        if not isinstance(values, list | tuple) or len(values) > _MAX_DEPTH:
            raise self._damaged(name)
        return [value.item() if isinstance(value, np.generic) else value for value in values]

    def as_tensor(self, value: Any, name: str) -> Tensor:
        """Returns a TensorFlow variable's value, which is an array or a number."""
        if isinstance(value, StoredArray) and value.values is not None:
            return value.take()
        if not isinstance(value, float):
            raise self._damaged(printable(name))
        return torch.tensor(value)

    def positive(self, name: str) -> float:
        """Returns the attribute `name`, which must be a positive number."""
        value = self[name]
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise DamageError(f"the {name} of its {self.class_name} is not a positive number")
        return value

    def modules(self) -> dict[str, "StoredModule"]:
        """Returns this module and all below it by path. A file can make a cycle, so the walk is bounded."""
        found = [("", self)]
        # The list grows while the loop runs.
        for path, module in found:
            if len(found) > _MAX_MODULES or path.count(".") > _MAX_DEPTH:
                raise InputError(f"its {self.class_name} has far more layers than StyleGAN2's")
            found += module._entries("_modules", StoredModule, path).items()
        return dict(found)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors as a state_dict would. Frozen layers keep their weights as buffers, so both count."""
        return {
            name: tensor
            for path, module in self.modules().items()
            for table in ("_parameters", "_buffers")
            for name, tensor in module._entries(table, Tensor, path).items()
        }

    def _entries(self, table: str, kind: type, path: str) -> dict[str, Any]:
        entries = {f"{path}.{key}".lstrip("."): value for key, value in self._table(table).items() if value is not None}
        if not all(isinstance(value, kind) for value in entries.values()):
            raise self._damaged(table)
        return entries

    def _table(self, name: str) -> dict[Any, Any]:
        table = self.state.get(name) if isinstance(self.state, dict) else None
        if not isinstance(table, dict) or len(table) > _MAX_ENTRIES:
            raise self._damaged(name)
        return table

    def _damaged(self, name: str) -> DamageError:
        return DamageError(f"it is damaged: a {self.class_name} has an impossible {name}")
