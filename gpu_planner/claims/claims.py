"""Claims on cards, so that runs that start together take different ones.

A claim is one notice that lists all of a job's cards, so a job gets all of them or none. A job that is waiting has a
claim too, which holds no card and is its entry in the queue: see gpu_planner/claims/queue.py.
"""

import dataclasses
import getpass
import hashlib
import os
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from gpu_planner.cards.card import Card, Holder, Inventory, Waiter
from gpu_planner.claims.notices import (
    MAX_TEXT_LENGTH,
    Notice,
    Posted,
    exclusive_access,
    files_named,
    post,
    read_notice,
    remove_ended,
)
from gpu_planner.claims.queue import LAST, Arrival, beat, entry, waiters_among

# This names a claim whose cards count as this process's own, as those of `python -m gpu_planner run` do for its
# command.
INHERITED_VARIABLE = "GPU_PLANNER_CLAIM"


def with_holders(inventory: Inventory, own: "Claim | None" = None) -> Inventory:
    """Returns the inventory with each card's holders and waiters, as the job with the claim `own` must see them.

    Its own claim and those that it has inherited are left out, and so are the jobs that came after it. This changes no
    file.
    """
    claims = _live_claims(inventory)
    parent = _parent_claim()
    lent = {uuid for uuid, _ in _holders(claims[parent].document)} if parent in claims else set()
    enclosing = _enclosing_claims(claims)
    holders = defaultdict(list)
    for name, claim in claims.items():
        for uuid, holder in _holders(claim.document):
            if not (own and name == own.name) and not (name in enclosing and uuid in lent):
                holders[uuid].append(holder)
    held = own.uuids if own else set[str | None]()
    waiters = defaultdict(list)
    for waiter in waiters_among(claims.values(), own.arrival if own else LAST):
        # The cards of `gpu_planner run` have had their turn. Only the jobs inside it queue for them, since the jobs
        # outside are waiting for it to end.
        exempt = held if waiter.inside == parent else held | lent
        if not waiter.suspended:
            for uuid in waiter.uuids - exempt:
                waiters[uuid].append(waiter)
    cards = (
        dataclasses.replace(card, holders=tuple(holders[card.uuid or ""]), waiters=tuple(waiters[card.uuid or ""]))
        for card in inventory.cards
    )
    return dataclasses.replace(inventory, cards=tuple(cards))


def queue_of(inventory: Inventory, own: "Claim | None" = None) -> list[Waiter]:
    """Returns the jobs that wait for those cards, in their order. With `own`, it returns those ahead of that claim."""
    return waiters_among(_live_claims(inventory).values(), own.arrival if own else LAST)


class Claim:
    """This process's claim on cards. It holds none at first.

    The claim ends with this process, whatever becomes of its children. A child may use the cards if INHERITED_VARIABLE
    names the claim. The job's place in the queue is decided by when this object was made.
    """

    def __init__(self, command: Iterable[str] = ()) -> None:
        words = list(command) or [os.path.basename(sys.argv[0]), *sys.argv[1:]]
        line = shlex.join(words)
        self._command = line if len(line) <= MAX_TEXT_LENGTH else f"{line[: MAX_TEXT_LENGTH - 3]}..."
        self._arrival = Arrival(time.monotonic(), os.getpid())
        self._scope = ""
        self._held: Posted | None = None
        self._entry: Mapping[str, object] = {}
        # These are the cards that it holds.
        self.uuids: set[str | None] = set()
        # A process that will give a card back on request sets this before it takes any.
        self.releases = False

    @property
    def name(self) -> str | None:
        return self._held.path.name if self._held else None

    @property
    def arrival(self) -> Arrival:
        """The job's position in the queue. One that has cards has had its turn, and comes last for any more."""
        return LAST if self.uuids else self._arrival

    def take(self, inventory: Inventory, cards: Iterable[Card], share: bool) -> bool:
        """Holds those cards in place of any others. Returns False if another job has one of them, or comes first."""
        ranks = {card: rank for rank, card in enumerate(cards)}
        new = {card.uuid for card in ranks} - self.uuids
        self._scope = scope_of(inventory)
        with exclusive_access():
            now = [card for card in with_holders(inventory, self).cards if card.uuid in new]
            if any(card.waiters or (card.holders and not share) for card in now):
                return False
            self._write(ranks)
        return True

    def keep_only(self, ranks: Mapping[Card, int]) -> None:
        """Gives back all cards but these, and records which rank is on each."""
        if self._held:
            with exclusive_access():
                self._write(ranks)

    def wait_for(self, inventory: Inventory, cards: Iterable[Card], request: str) -> None:
        """Gives back all cards, and stands in the queue for these. `request` tells other users what the job wants."""
        wanted = entry(self._arrival, request, [str(card.uuid) for card in cards])
        # A wait can take days, and the folder may be cleaned meanwhile.
        if not self._held or wanted != self._entry or not self._held.path.exists():
            self._scope = scope_of(inventory)
            with exclusive_access():
                self._write({}, wanted)
        self.beat()

    def beat(self) -> None:
        """If the job is in the queue, shows that it is not suspended."""
        if self._held and self._entry:
            beat(self._held)

    def leave_queue(self) -> None:
        if self._entry:
            self.release()

    def release(self) -> None:
        self._entry = {}
        self.uuids = set()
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

    def _write(self, ranks: Mapping[Card, int], queue_entry: Mapping[str, object] | None = None) -> None:
        job = {"user": user_name(), "pid": os.getpid(), "command": self._command, "inside": _parent_claim()}
        cards = {"scope": self._scope, "ranks": {card.uuid: rank for card, rank in ranks.items()}}
        # The new claim is posted before the old one ends, so that the cards that stay are never seen to be free.
        held = post(".claim", {**job, **cards, "releases": self.releases, **(queue_entry or {})})
        self.release()
        self._held = held
        self._entry = queue_entry or {}
        self.uuids = {card.uuid for card in ranks}
        self.beat()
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


def _live_claims(inventory: Inventory) -> dict[str, Notice]:
    """Returns the live claims that concern those cards, by name."""
    scope = scope_of(inventory)
    notices = {path.name: read_notice(path) for path in files_named(".claim")}
    return {name: one for name, one in notices.items() if one and one.live and one.document.get("scope") == scope}


def _parent_claim() -> str:
    return os.environ.get(INHERITED_VARIABLE, "")


def _enclosing_claims(claims: Mapping[str, Notice]) -> set[str]:
    """Returns the names of the claim that this process runs inside, of the one around that, and so on."""
    names = set()
    name = _parent_claim()
    while name in claims and name not in names:
        names.add(name)
        name = str(claims[name].document.get("inside"))
    return names


def _holders(claim: Mapping[str, Any]) -> list[tuple[str, Holder]]:
    try:
        who = str(claim["user"])[:MAX_TEXT_LENGTH], int(claim["pid"]), str(claim["command"])[:MAX_TEXT_LENGTH]
        return [(uuid, Holder(*who, int(rank), bool(claim.get("releases")))) for uuid, rank in claim["ranks"].items()]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return []
