"""Giving a card back from a running job, and finding free cards for one to grow onto.

`python -m gpu_planner release` calls `release`, which posts a request in the claims folder and waits. The job sees it
through `cards_asked_for`, stops using the card, and drops it from its claim with `Claim.keep_only`. The request stays
for a while afterwards, and keeps growing jobs off the card.

For a training run, the job's side is `ElasticController` in training/runs/elastic_controller.py, which describes the
whole exchange. Changing the shares of the same cards is the subject of gpu_planner/plans/rebalancer.py.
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
from gpu_planner.claims.claims import Claim, scope_of, user_name, with_holders
from gpu_planner.claims.notices import Notice, exclusive_access, files_named, post, read_notice, remove_ended
from gpu_planner.plans.request import Request

_SUFFIX = ".release"
_POLL_SECONDS = 0.1
# No job grows onto a released card for this long, unless some job has claimed it since.
_RESERVED_SECONDS = 3600
_READING_INTERVAL_SECONDS = 1.0
# A card must be free in this many readings in a row, so that a pause in someone's work is not taken for its end.
_MIN_FREE_READINGS = 3
_DECLINED_SECONDS = 1800

_log = logging.getLogger(__name__)


def release(inventory: Inventory, card: Card) -> bool:
    """Asks the runs that hold the card to give it up, and waits until they have. Returns False if none held it."""
    if not (holders := _holders(inventory, card)):
        return False
    _log.info(f"Asking {' and '.join(map(str, holders))} to give up {card}.")
    pids = {holder.pid for holder in holders}
    with exclusive_access():
        remove_ended(_SUFFIX, older_than=_RESERVED_SECONDS)
        path, file = post(_SUFFIX, {"scope": scope_of(inventory), "uuid": card.uuid, "pids": sorted(pids)})
    with file:
        try:
            while _holders(inventory, card, pids):
                time.sleep(_POLL_SECONDS)
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise
        # The time for which the card is reserved counts from now.
        with suppress(OSError):
            os.utime(path)
    return True


def cards_asked_for(inventory: Inventory) -> set[str]:
    """Returns the UUIDs of the cards that this process is being asked to give up, by its own user or by root."""
    return {
        str(notice.document.get("uuid"))
        for notice in _requests(inventory)
        if notice.live and notice.owner in (0, os.getuid()) and os.getpid() in _as_list(notice.document.get("pids"))
    }


class FreeCardMonitor:
    """Watches for cards that a job could grow onto.

    `read_cards` can take a while, so it runs in a thread, and `free` never waits for it.
    """

    def __init__(self, read_cards: Callable[[], Inventory], request: Request, claim: Claim) -> None:
        self._read_cards = read_cards
        self._request = request
        self._claim = claim
        self._thread = ThreadPoolExecutor(1, "free-cards")
        self._reading: Future[Inventory] | None = None
        self._next_reading = 0.0
        self._free_readings = Counter[str | None]()
        self._last_seen_claimed: dict[str | None, float] = {}
        self._declined_until: dict[str | None, float] = {}

    def free(self, own: Collection[Card]) -> list[Card]:
        """Returns the cards besides `own` that are free and that nobody else wants, or none between readings."""
        if self._reading is None and time.monotonic() >= self._next_reading:
            self._reading = self._thread.submit(self._read_cards)
        if self._reading is None or not self._reading.done():
            return []
        reading, self._reading = self._reading, None
        self._next_reading = time.monotonic() + _READING_INTERVAL_SECONDS
        try:
            inventory = with_holders(reading.result(), self._claim)
        except ReportedError:
            # The job has its own cards, and need not end because the others cannot be read.
            return []
        self._last_seen_claimed |= {card.uuid: time.time() for card in inventory.cards if card.holders}
        reserved = {
            uuid for uuid, since in _released_cards(inventory).items() if since > self._last_seen_claimed.get(uuid, 0)
        }
        declined = {uuid for uuid, until in self._declined_until.items() if until > time.monotonic()}
        barred = {card.uuid for card in own} | reserved | declined
        unclaimed = (card for card in inventory.visible if card.uuid not in barred and not card.holders)
        cards = [card for card in unclaimed if not self._request.obstacle(card)]
        self._free_readings = Counter({card.uuid: self._free_readings[card.uuid] + 1 for card in cards})
        # Cards that come free one after the other are offered together, since each change restarts the ranks.
        settled = [card for card in cards if self._free_readings[card.uuid] >= _MIN_FREE_READINGS]
        has_waited_enough = max(self._free_readings.values(), default=0) >= 2 * _MIN_FREE_READINGS
        return settled if len(settled) == len(cards) or has_waited_enough else []

    def decline(self, cards: Collection[Card]) -> None:
        """Stops offering those cards for a while."""
        self._declined_until |= {card.uuid: time.monotonic() + _DECLINED_SECONDS for card in cards}

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def _released_cards(inventory: Inventory) -> dict[str, float]:
    """Returns the UUIDs of the cards that have lately been released, each with the time of its release."""
    now = time.time()
    times = sorted((now if one.live else one.changed, str(one.document.get("uuid"))) for one in _requests(inventory))
    return {uuid: moment for moment, uuid in times if abs(now - moment) < _RESERVED_SECONDS}


def _holders(inventory: Inventory, card: Card, pids: set[int] | None = None) -> list[Holder]:
    """Returns the card's holders, or those of them that have one of `pids`. Raises if one will not give it up."""
    # The lock keeps a claim from being read while it is being replaced.
    with exclusive_access():
        inventory = with_holders(inventory)
    all_holders = [holder for other in inventory.cards if other.index == card.index for holder in other.holders]
    holders = [holder for holder in all_holders if pids is None or holder.pid in pids]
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


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
