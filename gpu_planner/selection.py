"""Chooses the cards of a run, and the master among them."""

from dnnlib.errors import InputError, NoCardError
from dnnlib.text import counted, first_few
from gpu_planner.cards import Card, Inventory, gib, with_uuid_prefix
from gpu_planner.request import CardName, Request, spell

_CARDS_IN_A_MESSAGE = 16


def choose(inventory: Inventory, request: Request) -> list[Card]:
    """The chosen cards in rank order: the master, then the others by number."""
    named = None if request.master is None else _find(inventory, request.master, f"--master-gpu {request.master}")
    if isinstance(request.gpus, tuple):
        chosen = _listed(inventory, request.gpus, named)
    else:
        chosen = _available(inventory, request, named)
    master = named or max(chosen, key=lambda card: (card.memory_mib, card.free_mib // 1024, -card.number))
    return [master, *sorted((card for card in chosen if card != master), key=lambda card: card.number)]


def best_first(cards: list[Card]) -> list[Card]:
    return sorted(cards, key=lambda card: (-card.memory_mib, card.utilization or 0, card.used_mib // 1024, card.number))


def why_master(chosen: list[Card], request: Request) -> str:
    master, *others = chosen
    if request.master is not None:
        return "--master-gpu names it"
    if not others:
        return "it is the only card in use"
    rivals = [card for card in others if card.memory_mib == master.memory_mib]
    if not rivals:
        return f"it has the most memory, {gib(master.memory_mib)} GiB"
    tied = any(card.free_mib // 1024 == master.free_mib // 1024 for card in rivals)
    return f"of the {gib(master.memory_mib)} GiB cards it {'comes first' if tied else 'has the most memory free'}"


def _listed(inventory: Inventory, names: tuple[CardName, ...], master: Card | None) -> list[Card]:
    flag = f"--gpus {spell(names)}"
    chosen = [_find(inventory, name, flag) for name in names]
    if len(set(chosen)) < len(chosen):
        raise InputError(f"{flag} names a card twice.")
    if master and master not in chosen:
        raise InputError(f"--master-gpu names {master}, which {flag} leaves out. Add it there, or drop --master-gpu.")
    return chosen


def _available(inventory: Inventory, request: Request, master: Card | None) -> list[Card]:
    visible, count = inventory.visible, request.stated_count
    if (count or 1) > len(visible):
        raise InputError(f"--gpus {request.gpus} needs {counted(count or 1, 'card')}. {_on_offer(inventory)}")
    eligible = [card for card in visible if not (card.problem if request.gpus == "all" else card.obstacle)]
    chosen = ([master] if master else []) + best_first([card for card in eligible if card != master])
    if len(chosen) < (count or 1):
        reasons = first_few(
            [f"{card} is {card.obstacle}" for card in visible if card not in chosen], _CARDS_IN_A_MESSAGE
        )
        shortage = f"--gpus {count}: only {len(chosen)} free" if chosen else "No card is free"
        busy = any(card.obstacle and not card.problem for card in visible)
        raise NoCardError(f"{shortage}: {reasons}.{' To use a busy card anyway, name it in --gpus.' if busy else ''}")
    return chosen[:count]


def _find(inventory: Inventory, name: CardName, flag: str) -> Card:
    visible = inventory.visible
    matches = with_uuid_prefix(visible, name) if isinstance(name, str) else [c for c in visible if c.number == name]
    if not matches:
        raise InputError(f"{flag}: there is no card {name}. {_on_offer(inventory)}")
    if len(matches) > 1:
        raise InputError(f"{flag}: {name} could be {first_few([str(card.uuid) for card in matches])}.")
    if matches[0].problem:
        raise NoCardError(f"{flag}: {matches[0]} is {matches[0].problem}.")
    return matches[0]


def _on_offer(inventory: Inventory) -> str:
    if not inventory.visible:
        return f"None is visible: {inventory.absence}. Without that flag the CPU is used."
    cards = [f"{card.number} {card.name} ({gib(card.memory_mib)} GiB)" for card in inventory.visible]
    numbering = ", by position in CUDA_VISIBLE_DEVICES" if inventory.restricted else ""
    return f"Visible{numbering}: {first_few(cards, _CARDS_IN_A_MESSAGE)}."
