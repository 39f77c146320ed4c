"""The file that --extend names, as a recipe holds it. Nothing here executes it: `training/extension/` does that."""

import copy
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dnnlib.errors import InputError
from dnnlib.files import read_limited, user_path

# The name of a run folder's copy of the file. It is there for people, and the project never reads it unasked.
COPY_NAME = "extension.py"

_MAX_MIB = 1


class MemoryUse(NamedTuple):
    """The peak memory of a function's forward and backward pass. The fixed part is mostly the weights of a network."""

    fixed_bytes: int
    bytes_per_sample: int


class ExtensionFile:
    """A Python file of the user's, known by its SHA-256.

    The launcher reads the file once, and its `source` travels to the ranks with the recipe. So editing the file does
    not affect a run under way, even if that restarts. Checkpoints and manifests keep only the SHA-256, so a recipe
    that was read from a run folder has no code that could be run.
    """

    def __init__(self, sha256: str, path: Path | None = None, source: bytes | None = None) -> None:
        self.sha256 = sha256
        self.path = path
        self.source = source
        # The launcher finds these before training: the functions that the file defines, and the memory that they take.
        self.names: frozenset[str] = frozenset()
        self.memory: Mapping[str, MemoryUse] = {}

    @classmethod
    def read(cls, text: str) -> "ExtensionFile":
        path = Path(os.path.abspath(user_path(text)))
        try:
            source = read_limited(path, _MAX_MIB, "an extension")
        except InputError as error:
            raise InputError(f"--extend {text}: {error}.") from None
        return cls(hashlib.sha256(source).hexdigest(), path, source)

    def having(
        self, names: frozenset[str] | None = None, memory: Mapping[str, MemoryUse] | None = None
    ) -> "ExtensionFile":
        """Returns a copy with those findings."""
        file = copy.copy(self)
        file.names = names or self.names
        file.memory = memory or self.memory
        return file

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExtensionFile) and self.sha256 == other.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"ExtensionFile({self.sha256!r})"
