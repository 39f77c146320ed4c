"""Claims on cards, so that runs that start together take different ones.

A claim is one notice that lists all of a job's cards, so a job gets all of them or none. A job that is waiting has a
claim too, which holds no card and lists those that it is waiting for. The other kind of notice is a request to give a
card back, which is in gpu_planner/claims/elastic.py.
"""

import dataclasses
import getpass
import hashlib
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpu_planner.cards.card import Card, Holder, Inventory
from gpu_planner.claims.notices import (
    MAX_TEXT_LENGTH,
    Posted,
    exclusive_access,
    files_named,
    post,
    read_notice,
    remove_ended,
)

# This names a claim whose cards count as this process's own, as those of `python -m gpu_planner run` do for its
# command.
INHERITED_VARIABLE = "GPU_PLANNER_CLAIM"


def with_holders(inventory: Inventory, own: "Claim | None" = None) -> Inventory:
    """Returns the inventory with each card's holders, apart from `own` and an inherited claim. It changes no file."""
    scope = scope_of(inventory)
    holders = defaultdict(list)
    ignored = {own.name if own else None, os.environ.get(INHERITED_VARIABLE)}
    for path in files_named(".claim"):
        if path.name not in ignored:
            for uuid, holder in _holders(path, scope):
                holders[uuid].append(holder)
    cards = (dataclasses.replace(card, holders=tuple(holders[card.uuid or ""])) for card in inventory.cards)
    return dataclasses.replace(inventory, cards=tuple(cards))


def awaited_cards(inventory: Inventory) -> set[str]:
    """Returns the UUIDs of the cards that some job is waiting for."""
    scope = scope_of(inventory)
    lists = (_live_claim(path, scope).get("awaits") for path in files_named(".claim"))
    return {str(uuid) for uuids in lists if isinstance(uuids, list) for uuid in uuids}


class Claim:
    """This process's claim on cards. It holds none at first.

    The claim ends with this process, whatever becomes of its children. A child may use the cards if INHERITED_VARIABLE
    names the claim.
    """

    def __init__(self, command: Iterable[str] = ()) -> None:
        words = list(command) or [os.path.basename(sys.argv[0]), *sys.argv[1:]]
        line = shlex.join(words)
        self._command = line if len(line) <= MAX_TEXT_LENGTH else f"{line[: MAX_TEXT_LENGTH - 3]}..."
        self._scope = ""
        self._held: Posted | None = None
        self._awaited: list[str] = []
        # A process that will give a card back on request sets this before it takes any.
        self.releases = False

    @property
    def name(self) -> str | None:
        return self._held.path.name if self._held else None

    def take(self, inventory: Inventory, cards: Iterable[Card], share: bool) -> bool:
        """Holds those cards in place of any others. Returns False if another run has claimed one of them first."""
        ranks = {card: rank for rank, card in enumerate(cards)}
        self._scope = scope_of(inventory)
        with exclusive_access():
            uuids = {card.uuid for card in ranks}
            if not share and any(c.holders and c.uuid in uuids for c in with_holders(inventory, self).cards):
                return False
            self._write(ranks)
        return True

    def add(self, inventory: Inventory, held: Sequence[Card], more: Sequence[Card]) -> bool:
        """Holds `more` besides `held`. Returns False if another job has claimed one of them, or is waiting for it."""
        uuids = {card.uuid for card in more}
        with exclusive_access():
            taken = {card.uuid for card in with_holders(inventory, self).cards if card.holders}
            if uuids & (taken | awaited_cards(inventory)):
                return False
            self._write({card: rank for rank, card in enumerate([*held, *more])})
        return True

    def keep_only(self, ranks: Mapping[Card, int]) -> None:
        """Gives back all cards but these, and records which rank is on each."""
        if self._held:
            with exclusive_access():
                self._write(ranks)

    def wait_for(self, inventory: Inventory, cards: Iterable[Card]) -> None:
        """Gives back all cards, and lists those that it waits for, so that no running job grows onto them."""
        awaited = [str(card.uuid) for card in cards]
        if not self._held or awaited != self._awaited:
            self._scope = scope_of(inventory)
            with exclusive_access():
                self._write({}, awaited)

    def release(self) -> None:
        self._awaited = []
        if self._held:
            path, file = self._held
            self._held = None
            with suppress(OSError):
                path.unlink()
            file.close()

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _write(self, ranks: Mapping[Card, int], awaited: Sequence[str] = ()) -> None:
        document = {"user": user_name(), "pid": os.getpid(), "command": self._command, "scope": self._scope}
        cards = {"ranks": {card.uuid: rank for card, rank in ranks.items()}, "awaits": awaited}
        # The new claim is posted before the old one ends, so that the cards that stay are never seen to be free.
        held = post(".claim", {**document, **cards, "releases": self.releases})
        self.release()
        self._held = held
        self._awaited = list(awaited)
        remove_ended(".claim")


def scope_of(inventory: Inventory) -> str:
    """Returns a key that is equal for claims that can clash: real cards share one, and each simulated rig has one."""
    if not inventory.simulated:
        return ""
    cards = [(card.name, card.uuid, card.memory_mib, card.node) for card in inventory.cards]
    return hashlib.sha256(repr(cards).encode()).hexdigest()[:16]


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # In a container the user may have no name.
        return f"user {os.getuid()}"


def _live_claim(path: Path, scope: str) -> dict[str, Any]:
    notice = read_notice(path)
    return notice.document if notice and notice.live and notice.document.get("scope") == scope else {}


def _holders(path: Path, scope: str) -> list[tuple[str, Holder]]:
    claim = _live_claim(path, scope)
    try:
        who = str(claim["user"])[:MAX_TEXT_LENGTH], int(claim["pid"]), str(claim["command"])[:MAX_TEXT_LENGTH]
        return [(uuid, Holder(*who, int(rank), bool(claim.get("releases")))) for uuid, rank in claim["ranks"].items()]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return []
