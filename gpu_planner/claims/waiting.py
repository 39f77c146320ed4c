"""Looks at the cards, chooses and claims some, and waits for them if asked to.

Finds a place for a short job while longer ones hold every card.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from dnnlib.errors import NoCardError
from dnnlib.terminal import AS_IT_IS
from dnnlib.text import duration
from gpu_planner.cards.card import Card, Inventory, gib
from gpu_planner.claims.claims import Claim, user_name, with_holders
from gpu_planner.plans.request import Request
from gpu_planner.plans.selection import Shortlist, card_named, shortlist
from gpu_planner.plans.workload import Workload

_POLL_SECONDS = 1.0
_REMINDER_SECONDS = 60  # at most one line in so long, and only when the reason has changed

_log = logging.getLogger(__name__)


def book(look: Callable[[], Inventory], request: Request, workload: Workload, claim: Claim | None) -> Shortlist:
    """Chooses cards and claims them, waiting if the request allows.

    `look` reads the cards afresh. Without `claim` nothing is claimed.
    """
    started = time.monotonic()
    said = ""
    said_at = -float("inf")
    while True:
        inventory = with_holders(look(), claim)
        try:
            return _choose_and_claim(inventory, request, workload, claim)
        except NoCardError as error:
            waited = time.monotonic() - started
            if not request.wait or not error.transient:
                raise
            if waited >= request.wait:
                raise NoCardError(f"After waiting {duration(waited)}: {error}") from None
            if claim:
                # It keeps none meanwhile: two runs that each held some cards could wait for ever.
                claim.wait_for(inventory, _of_use(inventory, request))
            if str(error) != said and waited - said_at >= _REMINDER_SECONDS:
                said = str(error)
                said_at = waited
                _log.warning(f"Waiting for cards. {said}", extra=AS_IT_IS)
            time.sleep(min(_POLL_SECONDS, request.wait - waited))


def _of_use(inventory: Inventory, request: Request) -> list[Card]:
    if isinstance(request.gpus, tuple):
        return [card_named(inventory, name, "--gpus") for name in request.gpus]
    return [card for card in inventory.visible if card.best_free_mib >= (request.min_free_mib or 0)]


def _choose_and_claim(inventory: Inventory, request: Request, workload: Workload, claim: Claim | None) -> Shortlist:
    while True:
        chosen = shortlist(inventory, request, workload)
        if claim is None or not chosen.cards or claim.take(inventory, chosen.cards, request.share_gpus):
            return chosen
        inventory = with_holders(inventory, claim)


_LEAST_LOAN_MIB = 1536  # for a context, a generator and an image of 1024 px


def book_or_borrow(look: Callable[[], Inventory], request: Request, workload: Workload, claim: Claim) -> Shortlist:
    """Like `book`. But if the request leaves the choice open and no card is free, it borrows memory or takes the CPU.

    It borrows only beside the user's own runs, and leaves them half of what is free. That card has `holders`, and its
    `free_mib` is the loan.
    """
    try:
        return book(look, request, workload, claim)
    except NoCardError:
        if request.gpus != "auto" or request.master is not None or request.wait or request.min_free_mib:
            raise
    inventory = with_holders(look(), claim)
    loans = [replace(card, free_mib=card.free_mib // 2) for card in inventory.visible if _is_the_users(card)]
    loans = [card for card in loans if card.free_mib >= _LEAST_LOAN_MIB and workload.fits(card, 1, 1, master=True)]
    if not loans:
        return Shortlist((), notes=("Using the CPU: no card is free. --wait would wait for one.",))
    card = max(loans, key=lambda card: card.free_mib)
    claim.take(inventory, [card], share=True)
    note = f"No card is free, so using {gib(card.free_mib)} GiB of spare memory beside your run on {card}."
    return Shortlist((card,), notes=(note,), simulated=inventory.simulated)


def _is_the_users(card: Card) -> bool:
    return not card.problem and {holder.user for holder in card.holders} == {user_name()}
