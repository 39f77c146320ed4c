"""Gets cards for a job: chooses and claims some, and if none is free, waits or borrows spare memory on one."""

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
# A waiting job says why at most this often, and only if the reason has changed.
_REMINDER_SECONDS = 60
# Borrowed memory must hold a CUDA context, a generator and an image of 1024 px.
_MIN_LOAN_MIB = 1536

_log = logging.getLogger(__name__)


def book(look: Callable[[], Inventory], request: Request, workload: Workload, claim: Claim | None) -> Shortlist:
    """Chooses cards and claims them, waiting if the request allows.

    `look` takes a new reading of the cards. Without `claim` nothing is claimed.
    """
    started = time.monotonic()
    last_reason = ""
    last_reminder = -float("inf")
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
                # A waiting job holds no card, because two jobs that each held some could wait for each other for ever.
                claim.wait_for(inventory, _cards_to_wait_for(inventory, request))
            if str(error) != last_reason and waited - last_reminder >= _REMINDER_SECONDS:
                last_reason = str(error)
                last_reminder = waited
                _log.warning(f"Waiting for cards. {last_reason}", extra=AS_IT_IS)
            time.sleep(min(_POLL_SECONDS, request.wait - waited))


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
    loans = [
        replace(card, free_mib=card.free_mib // 2) for card in inventory.visible if _is_held_only_by_this_user(card)
    ]
    loans = [card for card in loans if card.free_mib >= _MIN_LOAN_MIB and workload.fits(card, 1, 1, master=True)]
    if not loans:
        return Shortlist((), notes=("Using the CPU: no card is free. --wait would wait for one.",))
    card = max(loans, key=lambda card: card.free_mib)
    claim.take(inventory, [card], share=True)
    note = f"No card is free, so using {gib(card.free_mib)} GiB of spare memory beside your run on {card}."
    return Shortlist((card,), notes=(note,), simulated=inventory.simulated)


def _cards_to_wait_for(inventory: Inventory, request: Request) -> list[Card]:
    if isinstance(request.gpus, tuple):
        return [card_named(inventory, name, "--gpus") for name in request.gpus]
    return [card for card in inventory.visible if card.best_free_mib >= (request.min_free_mib or 0)]


def _choose_and_claim(inventory: Inventory, request: Request, workload: Workload, claim: Claim | None) -> Shortlist:
    """Chooses cards, and chooses again whenever another job has claimed one of them first."""
    while True:
        chosen = shortlist(inventory, request, workload)
        if claim is None or not chosen.cards or claim.take(inventory, chosen.cards, request.share_gpus):
            return chosen
        inventory = with_holders(inventory, claim)


def _is_held_only_by_this_user(card: Card) -> bool:
    return not card.problem and {holder.user for holder in card.holders} == {user_name()}
