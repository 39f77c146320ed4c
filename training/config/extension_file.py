"""The file that --extend names, as a recipe holds it. Nothing here executes it: `training/extension/` does that."""

import hashlib
import os
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import read_limited, user_path

# The name of a run folder's copy of the file. It is there for people, and the project never reads it unasked.
COPY_NAME = "extension.py"

_MAX_MIB = 1


class ExtensionFile:
    """A Python file of the user's, known by its SHA-256.

    The launcher reads the file once, and its `source` travels to the ranks with the recipe. So editing the file does
    not affect a run under way, even if that restarts. Checkpoints and manifests keep only the SHA-256, so a recipe
    that was read from a run folder has no code that could be run.
    """

    def __init__(
        self, sha256: str, path: Path | None = None, source: bytes | None = None, names: frozenset[str] = frozenset()
    ) -> None:
        self.sha256 = sha256
        self.path = path
        self.source = source
        # The functions that it defines, which are known once the launcher has executed it.
        self.names = names

    @classmethod
    def read(cls, text: str) -> "ExtensionFile":
        path = Path(os.path.abspath(user_path(text)))
        try:
            source = read_limited(path, _MAX_MIB, "an extension")
        except InputError as error:
            raise InputError(f"--extend {text}: {error}.") from None
        return cls(hashlib.sha256(source).hexdigest(), path, source)

    def defining(self, names: frozenset[str]) -> "ExtensionFile":
        return ExtensionFile(self.sha256, self.path, self.source, names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExtensionFile) and self.sha256 == other.sha256

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"ExtensionFile({self.sha256!r})"
