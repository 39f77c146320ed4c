"""A module as a snapshot stores it: a class name and a state, with no code."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

_TABLES = ("_modules", "_parameters", "_buffers")


class StoredModule:
    """Indexing finds a child, a tensor or an attribute by name."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.class_name: str = record["class_name"]
        self._state: dict[str, Any] = record["state"]

    def __contains__(self, name: str) -> bool:
        return name in self._state or any(name in self._state[table] for table in _TABLES)

    def __getitem__(self, name: str) -> Any:
        value = next((self._state[table] for table in _TABLES if name in self._state[table]), self._state)[name]
        return value.item() if hasattr(value, "item") and not isinstance(value, Tensor) else value  # NumPy scalars

    def named_modules(self, name: str = "") -> Iterator[tuple[str, "StoredModule"]]:
        yield name, self
        for key, child in self._state["_modules"].items():
            if child is not None:
                yield from child.named_modules(f"{name}.{key}" if name else key)

    def tensors(self) -> dict[str, Tensor]:
        """As in a state_dict. Frozen layers keep their weights among the buffers, so the two count alike."""
        return {
            f"{path}.{name}".lstrip("."): tensor
            for path, module in self.named_modules()
            for name, tensor in {**module._state["_parameters"], **module._state["_buffers"]}.items()
            if tensor is not None
        }
