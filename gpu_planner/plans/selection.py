"""Chooses the cards of a run, and the master among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dnnlib.errors import InputError, NoCardError, ReportedError
from dnnlib.text import counted, first_few, printable
from gpu_planner.cards.card import HIDDEN, Card, Inventory, best_first, gib, in_rank_order, with_uuid_prefix
from gpu_planner.plans.request import CardName, Request, spell_gpus
from gpu_planner.plans.workload import Workload, room_mib
from gpu_planner.torch_builds import suitable_build

_MAX_CARDS_IN_MESSAGE = 16
_NO_FIT = "The run does not fit"
# A card is considered only if it can hold this share at a micro-batch of 1. It is the smallest share that needs
# gradient accumulation.
_PROBE_SHARE = 2


@dataclass(frozen=True)
class Shortlist:
    """The cards that may get a share of the batch. With no cards, the run uses the CPU."""

    # The cards are in rank order.
    cards: tuple[Card, ...]
    # These cards were not chosen, each for the reason beside it.
    skipped: tuple[tuple[Card, str], ...] = ()
    notes: tuple[str, ...] = ()
    simulated: bool = False
    # This is empty if the master was chosen for its memory.
    why_master: str = ""

    def without(self, reasons: Mapping[Card, str]) -> "Shortlist":
        rest = [card for card in self.cards if card not in reasons]
        master = self.cards[0] if self.cards[0] in rest else None
        return replace(self, cards=in_rank_order(rest, master), skipped=(*self.skipped, *reasons.items()))


def shortlist(inventory: Inventory, request: Request, workload: Workload) -> Shortlist:
    """Chooses the cards that the request allows and the workload fits, or raises an error that says why not."""
    if request.gpus == "cpu":
        return Shortlist((), notes=("Using the CPU: --gpus cpu asks for it.",))
    if not inventory.visible and request.gpus == "auto" and request.master is None:
        if request.min_free_mib:
            raise InputError(f"--min-free asks for a card. {_describe_visible(inventory)}")
        notes = (*inventory.notes, f"Using the CPU: {inventory.absence}.")
        return Shortlist((), notes=notes, simulated=inventory.simulated)
    named = None
    if request.master is not None:
        named = _find(inventory, request, request.master, f"--master-gpu {request.master}")
    if isinstance(request.gpus, tuple):
        offered = _listed(inventory, request, request.gpus, named)
    else:
        offered = _available(inventory, request, named)
    unfit = {card: _PROBE_SHARE for card in offered if not workload.fits(card, _PROBE_SHARE, 1, master=True)}
    chosen = [card for card in offered if card not in unfit]
    if named and named in unfit:
        raise nothing_fits(workload, {named: _PROBE_SHARE})
    if len(chosen) < request.least_cards:
        raise _too_few(inventory, request, workload, chosen, unfit)
    cards = in_rank_order(chosen[: request.most_cards], named)

    def why_skipped(card: Card) -> str:
        if inventory.hides(card):
            return HIDDEN
        if card in unfit:
            return shortfall(workload, card, _PROBE_SHARE)
        return request.obstacle(card) or "not chosen by --gpus"

    taken = set(cards)
    warnings = [f"Warning: {card} is {why}." for card in cards if (why := card.claim or request.obstacle(card))]
    return Shortlist(
        cards,
        skipped=tuple((card, why_skipped(card)) for card in inventory.cards if card not in taken),
        notes=(*inventory.notes, *warnings, *(_incompatibility_warnings(cards) if inventory.simulated else [])),
        simulated=inventory.simulated,
        why_master="--master-gpu names it" if named else "",
    )


def cards_worth_waiting_for(inventory: Inventory, request: Request, workload: Workload) -> list[Card]:
    """Returns the cards that the request could get if no other job were there. Raises if even then it would fail."""
    unclaimed = tuple(replace(card, holders=(), waiters=()) for card in inventory.cards)
    try:
        shortlist(replace(inventory, cards=unclaimed), request, workload)
    except NoCardError as error:
        if not error.transient:
            raise
    cards = inventory.visible
    if isinstance(request.gpus, tuple):
        cards = [card_named(inventory, name, f"--gpus {spell_gpus(request.gpus)}") for name in request.gpus]
    elif request.master is not None and request.most_cards == 1:
        cards = [card_named(inventory, request.master, f"--master-gpu {request.master}")]
    return [card for card in cards if _would_do(request, workload, card)]


def shortfall(workload: Workload, card: Card, share: int) -> str:
    """Returns why a card cannot hold even a micro-batch of 1, in words that complete "it is ..."."""
    need = (workload.need_mib(card, share, 1, master=True) or 0) + card.free_mib - room_mib(card)
    least = least_work(workload)
    if need <= card.free_mib:
        return f"unable to run {least} in a trial, with {gib(card.free_mib)} GiB free"
    is_least = share <= _PROBE_SHARE or workload.unit_size > 1
    work = f"{least} at a time" if is_least else f"its {share:,} of --batch, one at a time,"
    return f"too small: {work} needs {need / 1024:.2f} GiB, and {card.free_mib / 1024:.2f} GiB is free"


def least_work(workload: Workload) -> str:
    """Names the least that a card must hold at once."""
    return "one sample" if workload.unit_size == 1 else f"one unit of {workload.unit_size} samples"


def nothing_fits(workload: Workload, shares: Mapping[Card, int], lead: str = _NO_FIT) -> ReportedError:
    """Returns the error for cards that are too small: NoCardError if one would do when empty, else InputError."""
    reasons = [f"{card} is {shortfall(workload, card, share)}" for card, share in shares.items()]
    message = f"{lead}: {first_few(reasons, _MAX_CARDS_IN_MESSAGE)}. {workload.advice}".strip()
    if any(_would_fit(workload, card, share) for card, share in shares.items()):
        return NoCardError(message)
    return InputError(message)


def _incompatibility_warnings(cards: Sequence[Card]) -> list[str]:
    """Warns of simulated GPUs that could not train together if they were real."""
    try:
        suitable_build({card.capability for card in cards if card.capability}, None)
    except InputError as error:
        return [f"Warning, if these cards were real: {error}"]
    return []


def _would_fit(workload: Workload, card: Card, share: int) -> bool:
    return workload.fits(replace(card, free_mib=card.best_free_mib), share, 1, master=True)


def _would_do(request: Request, workload: Workload, card: Card) -> bool:
    """Says whether the card would serve the request once it is empty."""
    is_large_enough = card.best_free_mib >= (request.min_free_mib or 0)
    return not card.problem and is_large_enough and _would_fit(workload, card, _PROBE_SHARE)


def _listed(inventory: Inventory, request: Request, names: tuple[CardName, ...], master: Card | None) -> list[Card]:
    flag = f"--gpus {spell_gpus(names)}"
    chosen = [_find(inventory, request, name, flag) for name in names]
    if len(set(chosen)) < len(chosen):
        raise InputError(f"{flag} names a card twice.")
    if master and master not in chosen:
        raise InputError(f"--master-gpu names {master}, which {flag} leaves out. Add it there, or drop --master-gpu.")
    return chosen


def _available(inventory: Inventory, request: Request, master: Card | None) -> list[Card]:
    """Returns the cards that auto, all or a count may take: the named master, and then the best first."""
    visible = inventory.visible
    count = request.least_cards
    if count > len(visible):
        raise InputError(f"--gpus {request.gpus} needs {counted(count, 'card')}. {_describe_visible(inventory)}")
    if request.min_free_mib and sum(card.best_free_mib >= request.min_free_mib for card in visible) < count:
        too_few = "no card has" if count == 1 else f"fewer than {count} cards have"
        raise InputError(
            f"--min-free {gib(request.min_free_mib)}GiB: {too_few} that much to offer. {_describe_visible(inventory)}"
        )
    if request.gpus == "all":
        eligible = [_usable(request, card, "--gpus all") for card in visible if not card.problem]
    else:
        eligible = [card for card in visible if not request.obstacle(card)]
    return ([master] if master else []) + best_first(card for card in eligible if card != master)


def _too_few(
    inventory: Inventory, request: Request, workload: Workload, chosen: list[Card], unfit: dict[Card, int]
) -> ReportedError:
    count = request.least_cards
    taken = set(chosen)
    others = [card for card in inventory.visible if card not in taken and card not in unfit]
    # If no other card could take the place of those that are too small, their size is the cause to report.
    if isinstance(request.gpus, tuple) or not others:
        lead = f"--gpus {request.gpus}: only {len(chosen)} will do" if chosen else _NO_FIT
        return nothing_fits(workload, unfit, lead)
    reasons = [f"{card} is {request.obstacle(card)}" for card in others]
    reasons += [f"{card} is {shortfall(workload, card, _PROBE_SHARE)}" for card in unfit]
    shortage = f"--gpus {request.gpus}: only {len(chosen)} free" if chosen else "No card is free"
    could_come_free = [card for card in (*others, *unfit) if _would_do(request, workload, card)]
    error = NoCardError(f"{shortage}:{_one_to_a_line(reasons)}{_advice(request, could_come_free)}")
    error.transient = len(chosen) + len(could_come_free) >= count
    return error


def _one_to_a_line(reasons: list[str]) -> str:
    """Puts each reason on a line of its own, since each has commas and colons in it."""
    rest = len(reasons) - _MAX_CARDS_IN_MESSAGE
    lines = [*reasons[:_MAX_CARDS_IN_MESSAGE], *([f"and {rest:,} more"] if rest > 0 else [])]
    return "".join(f"\n  {printable(line)}" for line in lines)


def _advice(request: Request, could_come_free: list[Card]) -> str:
    if request.wait or not could_come_free:
        return ""
    merely_busy = any(card.busyness and not card.holders and not card.waiters for card in could_come_free)
    if request.min_free_mib or not merely_busy:
        return "\nAdd --wait to wait."
    same_batch = f", with{request.same_batch}," if request.same_batch else ""
    return f"\nAdd --wait to wait, or name a busy card in --gpus{same_batch} to use it anyway."


def _find(inventory: Inventory, request: Request, name: CardName, flag: str) -> Card:
    return _usable(request, card_named(inventory, name, flag), flag)


def card_named(inventory: Inventory, name: CardName, flag: str) -> Card:
    """Returns the visible card with that number or UUID. An error begins with `flag`."""
    visible = inventory.visible
    matches = with_uuid_prefix(visible, name) if isinstance(name, str) else [c for c in visible if c.number == name]
    if not matches:
        if meant := next((card for card in visible if card.index == name), None):
            raise InputError(
                f"{flag}: under CUDA_VISIBLE_DEVICES a number is a position in that list, and nvidia-smi's card {name} "
                f"is at {meant.position}. {_describe_visible(inventory)}"
            )
        raise InputError(f"{flag}: there is no card {name}. {_describe_visible(inventory)}")
    if len(matches) > 1:
        raise InputError(f"{flag}: {name} could be {first_few([str(card.uuid) for card in matches])}.")
    return matches[0]


def _usable(request: Request, card: Card, flag: str) -> Card:
    """Returns a card that the user asked for, or raises if anything but being busy stands in its way."""
    if card.problem:
        error = NoCardError(f"{flag}: {card} is {card.problem}.")
        error.transient = False
        raise error
    if card.waiters or (card.claim and not request.share_gpus):
        advice = " Add --wait to join the queue." if card.waiters else " Add --wait, or --share-gpus."
        raise NoCardError(
            f"{flag}: {card} is {printable(request.obstacle(card) or '')}.{'' if request.wait else advice}"
        )
    if request.min_free_mib and card.free_mib < request.min_free_mib:
        kind = InputError if card.best_free_mib < request.min_free_mib else NoCardError
        raise kind(f"{flag}: {card} is {request.obstacle(card)}.")
    return card


def _describe_visible(inventory: Inventory) -> str:
    if not inventory.visible:
        return f"None is visible: {inventory.absence}. Without that flag the CPU is used."
    cards = [f"{card.number} {card.name} ({gib(card.memory_mib)} GiB)" for card in inventory.visible]
    numbering = ", by position in CUDA_VISIBLE_DEVICES" if inventory.restricted else ""
    return f"Visible{numbering}: {first_few(cards, _MAX_CARDS_IN_MESSAGE)}."
