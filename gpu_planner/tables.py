"""Inventories and plans as tables."""

import re

from dnnlib.tables import text_table
from gpu_planner.cards import Card, Inventory, gib
from gpu_planner.documents import capability_text, status
from gpu_planner.plan import Plan

_WORDS = {"Card", "UUID", "Status", "Run", "In use", "Predicted memory"}
_BAR_WIDTH = 16


def inventory_table(inventory: Inventory) -> str:
    rows = [
        {
            **_numbers(inventory, card),
            **_description(card),
            "Free": f"{gib(card.free_mib)} GiB",
            "Load": _with_unit(card.utilization, "%"),
            "Capability": capability_text(card),
            "Status": status(inventory, card),
        }
        for card in inventory.cards
    ]
    return _cards_table(inventory, rows)


def watch_table(inventory: Inventory, narrow: bool) -> str:
    """`narrow` leaves room for every column on a terminal of 80."""
    rows = [
        {
            **{"smi" if narrow and key == "nvidia-smi" else key: n for key, n in _numbers(inventory, card).items()},
            "Card": re.sub("^(NVIDIA |GeForce |Tesla )+", "", card.name)[:10] if narrow else card.name,
            "In use": f"{gib(card.used_mib)}/{gib(card.memory_mib)} GiB"
            if narrow
            else _bar(card.used_mib, card.memory_mib),
            "Load": _with_unit(card.utilization, "%"),
            "Temp": _with_unit(card.temperature, " C"),
            "Rank": ", ".join(str(holder.rank) for holder in card.holders) or None,
            "Run": card.problem or "; ".join(f"{h.user}, pid {h.pid}: {h.command}" for h in card.holders) or None,
        }
        for card in inventory.cards
    ]
    return _cards_table(inventory, rows)


def plan_table(plan: Plan) -> str:
    positions = any(card.position is not None for card in plan.cards)
    rows = [
        {
            "Rank": number,
            **({} if rank.node is None else {"Node": rank.node}),
            **(_placed(rank.card, positions) if rank.card else {"Card": "CPU"}),
            "Share": rank.share,
            "Micro-batch": rank.micro_batch,
            **(
                {"Predicted memory": _bar(rank.predicted_mib, rank.card.free_mib)}
                if rank.card and rank.predicted_mib
                else {}
            ),
            **({} if rank.waiting is None else {"Waiting": f"{rank.waiting:.0%}"}),
        }
        for number, rank in enumerate(plan.ranks)
    ]
    guesses = [words for words in ("Predicted memory", "Waiting") if words in rows[0]]
    label = [f"{' and '.join(guesses).capitalize()} {'are estimates' if guesses[1:] else 'is an estimate'}."]
    skipped = [f"Left out {card}: {reason}." for card, reason in plan.skipped]
    title = f"Plan for a batch of {plan.batch}{' (simulated)' if plan.simulated else ''}"
    return text_table(title, rows, [*(label if guesses else []), *plan.notes, *skipped], words=_WORDS)


def _cards_table(inventory: Inventory, rows: list[dict[str, object]]) -> str:
    notes = [*inventory.notes, *([] if inventory.visible else [f"No card: {inventory.absence}."])]
    return text_table("Cards (simulated)" if inventory.simulated else "Cards", rows, notes, words=_WORDS)


def _numbers(inventory: Inventory, card: Card) -> dict[str, object]:
    position = {"Position": card.position} if inventory.restricted else {}
    return {"nvidia-smi": card.index, "CUDA": card.cuda_index, **position}


def _bar(mib: int, whole_mib: int) -> str:
    filled = min(round(_BAR_WIDTH * mib / max(whole_mib, 1)), _BAR_WIDTH)
    return f"[{'#' * filled:.<{_BAR_WIDTH}}] {mib / 1024:4.1f} of {gib(whole_mib)} GiB"


def _with_unit(value: int | None, unit: str) -> str | None:
    return None if value is None else f"{value}{unit}"


def _description(card: Card) -> dict[str, object]:
    return {"Card": card.name, "UUID": card.uuid and card.uuid[:12], "Memory": f"{gib(card.memory_mib)} GiB"}


def _placed(card: Card, positions: bool) -> dict[str, object]:
    position = {"Position": card.position} if positions else {}
    return {"Index": card.index, **position, **_description(card)}
