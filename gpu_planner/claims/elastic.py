"""Requests that a run give up a card. Afterwards the request stays for a while, and keeps growing runs off the card.

Watches for cards that a run could grow onto.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from dnnlib.errors import InputError, ReportedError
from gpu_planner.cards.card import Card, Holder, Inventory
from gpu_planner.claims.claims import (
    Claim,
    Notice,
    awaited_cards,
    exclusive_access,
    files_named,
    post,
    read_notice,
    remove_ended,
    scope_of,
    user_name,
    with_holders,
)
from gpu_planner.plans.request import Request

RESERVED_SECONDS = 3600

_SUFFIX = ".release"
_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)


def release(inventory: Inventory, card: Card) -> bool:
    """Asks the runs that hold the card to give it up, and waits until they have. Returns False if none held it."""
    if not (holders := _holders(inventory, card)):
        return False
    _log.info(f"Asking {' and '.join(map(str, holders))} to give up {card}.")
    pids = {holder.pid for holder in holders}
    with exclusive_access():
        remove_ended(_SUFFIX, older_than=RESERVED_SECONDS)
        path, file = post(_SUFFIX, {"scope": scope_of(inventory), "uuid": card.uuid, "pids": sorted(pids)})
    with file:
        try:
            while _holders(inventory, card, pids):
                time.sleep(_POLL_SECONDS)
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise
        with suppress(OSError):
            os.utime(path)
    return True


def cards_asked_for(inventory: Inventory) -> set[str]:
    """Returns the UUIDs of the cards that this process is being asked to give up, by its own user or by root."""
    return {
        str(notice.document.get("uuid"))
        for notice in _requests(inventory)
        if notice.live and notice.owner in (0, os.getuid()) and os.getpid() in _listed(notice.document.get("pids"))
    }


def cards_reserved(inventory: Inventory) -> dict[str, float]:
    """Returns the UUIDs of the cards that have lately been released, each with the time."""
    now = time.time()
    times = sorted((now if one.live else one.changed, str(one.document.get("uuid"))) for one in _requests(inventory))
    return {uuid: moment for moment, uuid in times if abs(now - moment) < RESERVED_SECONDS}


def _holders(inventory: Inventory, card: Card, pids: set[int] | None = None) -> list[Holder]:
    """Returns the card's holders, or those of them that have one of `pids`. Raises if one will not give it up."""
    with exclusive_access():  # so that no claim is read while it is being replaced
        inventory = with_holders(inventory)
    everyones = [holder for other in inventory.cards if other.index == card.index for holder in other.holders]
    holders = [holder for holder in everyones if pids is None or holder.pid in pids]
    for holder in holders:
        lead = f"{card} is held by {holder}"
        if not holder.releases:
            raise InputError(f"{lead}, which cannot give up a card. Only a training run on one machine can.")
        if holder.user != user_name() and os.getuid():
            raise InputError(f"{lead}. Only that user, or root, can release it.")
        if sum(other.pid == holder.pid for each in inventory.cards for other in each.holders) == 1:
            raise InputError(f"{lead}, which has no other card. `kill {holder.pid}` would save the run and stop it.")
    return holders


def _requests(inventory: Inventory) -> list[Notice]:
    notices = filter(None, map(read_notice, files_named(_SUFFIX)))
    return [notice for notice in notices if notice.document.get("scope") == scope_of(inventory)]


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []


_LOOK_SECONDS = 1.0
_LOOKS = 3  # in which a card must be free, so that a pause in someone's work is not taken for its end
_DECLINED_SECONDS = 1800


class FreeCardMonitor:
    """`look` reads the cards afresh. That can take a while, so it is done in a thread, and `free` never waits."""

    def __init__(self, look: Callable[[], Inventory], request: Request, claim: Claim) -> None:
        self._look = look
        self._request = request
        self._claim = claim
        self._thread = ThreadPoolExecutor(1, "vacancies")
        self._looking: Future[Inventory] | None = None
        self._next_look = 0.0
        self._seen_free = Counter[str | None]()
        self._seen_claimed: dict[str | None, float] = {}  # by others, and when
        self._declined: dict[str | None, float] = {}  # and until when

    def free(self, own: Collection[Card]) -> list[Card]:
        """Returns the cards besides `own` that are free and that nobody else wants, after each new look."""
        if self._looking is None and time.monotonic() >= self._next_look:
            self._looking = self._thread.submit(self._look)
        if self._looking is None or not self._looking.done():
            return []
        looked, self._looking = self._looking, None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            inventory = with_holders(looked.result(), self._claim)
        except ReportedError:  # The run has its cards, and need not end because the others cannot be read.
            return []
        self._seen_claimed |= {card.uuid: time.time() for card in inventory.cards if card.holders}
        reserved = {
            uuid for uuid, since in cards_reserved(inventory).items() if since > self._seen_claimed.get(uuid, 0)
        }
        declined = {uuid for uuid, until in self._declined.items() if until > time.monotonic()}
        barred = {card.uuid for card in own} | awaited_cards(inventory) | reserved | declined
        cards = [c for c in inventory.visible if c.uuid not in barred and not (c.holders or self._request.obstacle(c))]
        self._seen_free = Counter({card.uuid: self._seen_free[card.uuid] + 1 for card in cards})
        # Cards that come free one after the other are offered together, since each change restarts the ranks.
        settled = [card for card in cards if self._seen_free[card.uuid] >= _LOOKS]
        return settled if len(settled) == len(cards) or max(self._seen_free.values()) >= 2 * _LOOKS else []

    def decline(self, cards: Collection[Card]) -> None:
        """Stops offering those cards for a while."""
        self._declined |= {card.uuid: time.monotonic() + _DECLINED_SECONDS for card in cards}

    def close(self) -> None:
        self._thread.shutdown(wait=False)
