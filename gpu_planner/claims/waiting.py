"""Gets cards for a job: chooses and claims some, and if none is free, queues or borrows spare memory on one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from dnnlib.errors import NoCardError
from dnnlib.terminal import AS_IT_IS
from dnnlib.text import duration
from gpu_planner.cards.card import Card, Inventory, gib
from gpu_planner.claims.claims import Claim, queue_of, user_name, with_holders
from gpu_planner.claims.notices import files_named
from gpu_planner.claims.queue import HEARTBEAT_SECONDS
from gpu_planner.plans.request import Request
from gpu_planner.plans.selection import Shortlist, cards_worth_waiting_for, shortlist
from gpu_planner.plans.workload import Workload

# A waiting job reads the cards this often. In between it only glances at the folder of claims, which costs far less.
_POLL_SECONDS = 1.0
_GLANCE_SECONDS = 0.1
# A waiting job says why at most this often, and only if the reason has changed.
_REMINDER_SECONDS = 60
# Borrowed memory must hold a CUDA context, a generator and an image of 1024 px.
_MIN_LOAN_MIB = 1536

_log = logging.getLogger(__name__)


def book(look: Callable[[], Inventory], request: Request, workload: Workload, claim: Claim | None) -> Shortlist:
    """Chooses cards and claims them, waiting in the queue if the request allows.

    `look` takes a new reading of the cards. Without `claim` nothing is claimed, and any waiting is outside the queue.
    """
    started = time.monotonic()
    notifier = _Notifier()
    inventory = with_holders(look(), claim)
    try:
        while True:
            try:
                return _choose_and_claim(inventory, request, workload, claim)
            except NoCardError as error:
                if not request.wait or not error.transient:
                    raise
                reason = str(error)
            waited = time.monotonic() - started
            if waited >= request.wait:
                raise NoCardError(f"After waiting {duration(waited)}: {reason}")
            wanted = cards_worth_waiting_for(inventory, request, workload)
            if claim:
                # A waiting job holds no card, because two jobs that each held some could wait for each other for ever.
                claim.wait_for(inventory, wanted, request.card_flags)
            notifier.tell(len(queue_of(inventory, claim)) + 1 if claim else None, reason)
            _pause(inventory, claim, min(_POLL_SECONDS, request.wait - waited))
            with _heartbeat(claim):
                inventory = with_holders(look(), claim)
    finally:
        if claim:
            claim.leave_queue()


def book_or_borrow(look: Callable[[], Inventory], request: Request, workload: Workload, claim: Claim) -> Shortlist:
    """Like `book`. But if the request leaves the choice open and no card is free, it borrows memory or takes the CPU.

    It borrows only beside the user's own runs, on a card that no job is waiting for, and leaves them half of what is
    free. That card has `holders`, and its `free_mib` is the loan.
    """
    try:
        return book(look, request, workload, claim)
    except NoCardError:
        if request.gpus != "auto" or request.master is not None or request.wait or request.min_free_mib:
            raise
    inventory = with_holders(look(), claim)
    loans = [
        replace(card, free_mib=card.free_mib // 2) for card in inventory.visible if _is_held_only_by_this_user(card)
    ]
    loans = [card for card in loans if card.free_mib >= _MIN_LOAN_MIB and workload.fits(card, 1, 1, master=True)]
    for card in sorted(loans, key=lambda card: -card.free_mib):
        if claim.take(inventory, [card], share=True):
            note = f"No card is free, so using {gib(card.free_mib)} GiB of spare memory beside your run on {card}."
            return Shortlist((card,), notes=(note,), simulated=inventory.simulated)
    first = min((waiter for card in inventory.visible for waiter in card.waiters), default=None)
    ahead = f", and {first} comes first" if first else ""
    return Shortlist((), notes=(f"Using the CPU: no card is free{ahead}. --wait would wait for one.",))


class _Notifier:
    """Tells the user of a waiting job its place whenever that changes, and now and then why it waits."""

    def __init__(self) -> None:
        self._place: int | None = None
        self._reason = ""
        self._next_reminder = -math.inf

    def tell(self, place: int | None, reason: str) -> None:
        news = [f"Place {place} in the queue."] if place else []
        if reason != self._reason and time.monotonic() >= self._next_reminder:
            self._reason = reason
            self._next_reminder = time.monotonic() + _REMINDER_SECONDS
            news.append(reason)
        elif place == self._place:
            return
        self._place = place
        _log.warning(" ".join(["Waiting for cards.", *news]), extra=AS_IT_IS)


def _pause(inventory: Inventory, claim: Claim | None, seconds: float) -> None:
    """Sleeps for so long, or until the job is the first in line for some card for which it was not.

    When several cards come free together, each job thus follows the one before it without waiting for its next poll.
    """
    reserved = {card.uuid for card in inventory.cards if card.waiters}
    seen = None
    glances = math.ceil(seconds / _GLANCE_SECONDS)
    for _ in range(glances):
        time.sleep(seconds / glances)
        if reserved and (files := files_named(".claim")) != seen:
            seen = files
            if any(card.uuid in reserved and not card.waiters for card in with_holders(inventory, claim).cards):
                return


@contextmanager
def _heartbeat(claim: Claim | None) -> Iterator[None]:
    """Keeps the job's heartbeat going while it reads the cards, which can take minutes under --load-window.

    At other times the heartbeat comes from the loop itself. It thus stops if the job is stuck, as on a full pipe.
    """
    done = threading.Event()

    def beat() -> None:
        while claim and not done.wait(HEARTBEAT_SECONDS):
            claim.beat()

    thread = threading.Thread(target=beat, name="queue-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _choose_and_claim(inventory: Inventory, request: Request, workload: Workload, claim: Claim | None) -> Shortlist:
    """Chooses cards, and chooses again whenever another job has claimed one of them first."""
    # A run that plans again for the cards that it holds keeps them, even if another job has come to share one.
    if claim and isinstance(request.gpus, tuple) and claim.uuids.issuperset(request.gpus):
        request = replace(request, share_gpus=True)
    while True:
        chosen = shortlist(inventory, request, workload)
        if claim is None or not chosen.cards or claim.take(inventory, chosen.cards, request.share_gpus):
            return chosen
        inventory = with_holders(inventory, claim)


def _is_held_only_by_this_user(card: Card) -> bool:
    return not card.problem and {holder.user for holder in card.holders} == {user_name()}
