"""Inventories and plans as tables."""

from dnnlib.tables import text_table
from gpu_planner.cards import Card, Inventory, gib
from gpu_planner.documents import capability_text, status
from gpu_planner.plan import Plan

_WORDS = {"Card", "UUID", "Status"}


def inventory_table(inventory: Inventory) -> str:
    rows = [
        {
            "nvidia-smi": card.index,
            "CUDA": card.cuda_index,
            **({"Position": card.position} if inventory.restricted else {}),
            **_description(card),
            "Free": f"{gib(card.free_mib)} GiB",
            "Load": None if card.utilization is None else f"{card.utilization}%",
            "Capability": capability_text(card),
            "Status": status(inventory, card),
        }
        for card in inventory.cards
    ]
    notes = [*inventory.notes, *([] if inventory.visible else [f"No card: {inventory.absence}."])]
    return text_table("Cards (simulated)" if inventory.simulated else "Cards", rows, notes, words=_WORDS)


def plan_table(plan: Plan) -> str:
    rows = [
        {
            "Rank": number,
            **(_placed(rank.card) if rank.card else {"Card": "CPU"}),
            "Share": rank.share,
            "Micro-batch": rank.micro_batch,
        }
        for number, rank in enumerate(plan.ranks)
    ]
    skipped = [f"Left out {card}: {reason}." for card, reason in plan.skipped]
    title = f"Plan for a batch of {plan.batch}{' (simulated)' if plan.simulated else ''}"
    return text_table(title, rows, [*plan.notes, *skipped], words=_WORDS)


def _description(card: Card) -> dict[str, object]:
    return {"Card": card.name, "UUID": card.uuid and card.uuid[:12], "Memory": f"{gib(card.memory_mib)} GiB"}


def _placed(card: Card) -> dict[str, object]:
    return {"Index": card.index, **({} if card.position is None else {"Position": card.position}), **_description(card)}
