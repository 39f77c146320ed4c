"""The dictionary type that snapshots hold their options in."""

from typing import Any


class EasyDict(dict[str, Any]):
    """A dict whose keys can also be read and written as attributes."""

    # Pickles must record the class under this module, where other StyleGAN2-ADA programs look for it.
    __module__ = "dnnlib.util"

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __delattr__(self, key: str) -> None:
        if key not in self:
            raise AttributeError(key)
        del self[key]
