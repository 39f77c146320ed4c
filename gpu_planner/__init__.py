"""Finds, chooses and claims cards, and splits a batch among them. It knows nothing of GANs, and never imports torch.

Its interface is `python -m gpu_planner` and the names below.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dnnlib.errors import NoCardError
    from gpu_planner.api import Booking, claim_cards, list_cards
    from gpu_planner.cards.card import Card

__all__ = ["Booking", "Card", "NoCardError", "claim_cards", "list_cards"]


def __getattr__(name: str) -> Any:
    """Imports the public names on demand, since run.py uses parts of this package before any library is installed."""
    if name not in __all__:
        raise AttributeError(f"module 'gpu_planner' has no attribute {name!r}")
    from dnnlib import errors
    from gpu_planner import api

    return getattr(errors if name == "NoCardError" else api, name)
