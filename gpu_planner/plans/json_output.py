"""Writes inventories, the queue and plans as JSON, for `--json` and plan.json. The keys are public, and must stay."""

import json
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from gpu_planner.cards.card import HIDDEN, Card, Inventory, Waiter
from gpu_planner.cards.links import Link
from gpu_planner.plans.plan import Estimate, Forecast, Plan, Price


def capability_text(card: Card) -> str | None:
    return "{}.{}".format(*card.capability) if card.capability else None


def status(inventory: Inventory, card: Card) -> str:
    return HIDDEN if inventory.hides(card) else card.obstacle or "free"


def waited_seconds(waiter: Waiter) -> float:
    return time.monotonic() - waiter.arrived


def waiting_since(waiter: Waiter) -> datetime:
    return datetime.fromtimestamp(time.time() - waited_seconds(waiter), timezone.utc)


def inventory_json(inventory: Inventory) -> str:
    """Returns the inventory as JSON, which is also a valid rig file."""
    cards = [
        {
            **_identity(card),
            "cuda_index": card.cuda_index,
            "capability": capability_text(card),
            "hardware": card.hardware._asdict() if card.hardware else None,
            "used_mib": card.used_mib,
            "free_mib": card.free_mib,
            "utilization": card.utilization,
            "temperature": card.temperature,
            "problem": card.problem,
            "status": status(inventory, card),
        }
        for card in inventory.cards
    ]
    return json.dumps({"simulated": inventory.simulated, "cards": cards, "notes": inventory.all_notes}, indent=2)


def queue_json(inventory: Inventory, waiters: Sequence[Waiter]) -> str:
    jobs = [
        {
            "place": waiter.place,
            "user": waiter.user,
            "pid": waiter.pid,
            "command": waiter.command,
            "request": waiter.request,
            "cards": [card.index for card in inventory.cards if card.uuid in waiter.uuids],
            "since": waiting_since(waiter).isoformat(timespec="seconds"),
            "waited_seconds": round(waited_seconds(waiter), 1),
            "suspended": waiter.suspended,
        }
        for waiter in waiters
    ]
    return json.dumps({"simulated": inventory.simulated, "queue": jobs}, indent=2)


def plan_json(plan: Plan) -> str:
    ranks = [
        {
            "rank": number,
            **_identity(rank.card),
            **_if_known(node=rank.node),
            "batch": rank.share,
            **_if_known(fakes=dict(rank.fakes) or None),
            "micro_batch": rank.micro_batch,
            **_if_known(predicted_mib=rank.predicted_mib),
            **_if_known(estimated_waiting=None if rank.waiting is None else round(rank.waiting, 3)),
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
        **_if_known(estimate=plan.estimate and _estimate(plan.estimate)),
        **_if_known(forecast=plan.forecast and _forecast(plan.forecast)),
    }
    return json.dumps(document, indent=2)


def _estimate(estimate: Estimate) -> dict[str, Any]:
    def figures(price: Price) -> dict[str, float]:
        values = {"sec_per_kimg": price.sec_per_kimg, "days": price.seconds / 86400, "of_sum": price.efficiency}
        return {name: float(f"{value:.4g}") for name, value in values.items()}

    better = [{"flags": flags, **figures(price)} for flags, price in estimate.better]
    document = {**figures(estimate.price), "measured": estimate.measured, "better": better}
    if estimate.without_invariant:
        document["sec_per_kimg_without_invariant"] = float(f"{estimate.without_invariant:.4g}")
    if estimate.link:
        document["link"] = link_document(estimate.link)
    if estimate.fewer_machines:
        nodes, price = estimate.fewer_machines
        document["fewer_machines"] = {"nodes": nodes, **figures(price)}
    return document


def _forecast(forecast: Forecast) -> dict[str, Any]:
    fields = forecast._asdict() | {"metrics_share": forecast.metrics_share}
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in fields.items()}


def link_document(link: Link) -> dict[str, Any]:
    return {"gb_per_sec": float(f"{link.bytes_per_sec / 1e9:.3g}"), "measured": link.measured}


def _identity(card: Card | None) -> dict[str, Any]:
    if card is None:
        return {"index": None, "uuid": None, "name": "CPU", "memory_mib": None}
    return {
        **_if_known(node=card.node),
        "index": card.index,
        **_if_known(position=card.position),
        "uuid": card.uuid,
        "name": card.name,
        "memory_mib": card.memory_mib,
    }


def _if_known(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
