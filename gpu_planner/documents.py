"""Inventories and plans as JSON."""

import json
from typing import Any

from gpu_planner.cards import Card, Inventory
from gpu_planner.plan import Plan


def capability_text(card: Card) -> str | None:
    return card.capability and "{}.{}".format(*card.capability)


def status(inventory: Inventory, card: Card) -> str:
    return "hidden by CUDA_VISIBLE_DEVICES" if inventory.hides(card) else card.obstacle or "free"


def inventory_json(inventory: Inventory) -> str:
    """Also a valid rig file."""
    cards = [
        {
            **_identity(card),
            "cuda_index": card.cuda_index,
            "capability": capability_text(card),
            "used_mib": card.used_mib,
            "free_mib": card.free_mib,
            "utilization": card.utilization,
            "temperature": card.temperature,
            "problem": card.problem,
            "status": status(inventory, card),
        }
        for card in inventory.cards
    ]
    notes = [*inventory.notes, *([] if inventory.visible else [f"No card: {inventory.absence}."])]
    return json.dumps({"simulated": inventory.simulated, "cards": cards, "notes": notes}, indent=2)


def plan_json(plan: Plan) -> str:
    ranks = [
        {
            "rank": number,
            **_identity(rank.card),
            **({} if rank.node is None else {"node": rank.node}),
            "batch": rank.share,
            "micro_batch": rank.micro_batch,
            **({} if rank.predicted_mib is None else {"predicted_mib": rank.predicted_mib}),
            **({} if rank.waiting is None else {"estimated_waiting": round(rank.waiting, 3)}),
        }
        for number, rank in enumerate(plan.ranks)
    ]
    skipped = [{**_identity(card), "reason": reason} for card, reason in plan.skipped]
    document = {
        "batch": plan.batch,
        "simulated": plan.simulated,
        "ranks": ranks,
        "skipped": skipped,
        "notes": plan.notes,
    }
    return json.dumps(document, indent=2)


def _identity(card: Card | None) -> dict[str, Any]:
    if card is None:
        return {"index": None, "uuid": None, "name": "CPU", "memory_mib": None}
    position = {} if card.position is None else {"position": card.position}
    node = {} if card.node is None else {"node": card.node}
    return {
        **node,
        "index": card.index,
        **position,
        "uuid": card.uuid,
        "name": card.name,
        "memory_mib": card.memory_mib,
    }
