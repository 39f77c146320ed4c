"""Inventories and plans as plain-text tables, the same on a terminal and in a log."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dnnlib.text import printable
from gpu_planner.cards import Card, Inventory, gib
from gpu_planner.documents import capability_text, status
from gpu_planner.plan import Plan

_WORDS = {"Card", "UUID", "Status"}  # the other columns are numbers
_UNDERLINED_HEADER = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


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
    return _render("Cards (simulated)" if inventory.simulated else "Cards", rows, notes)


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
    return _render(title, rows, [*plan.notes, *skipped])


def _description(card: Card) -> dict[str, object]:
    return {"Card": card.name, "UUID": card.uuid and card.uuid[:12], "Memory": f"{gib(card.memory_mib)} GiB"}


def _placed(card: Card) -> dict[str, object]:
    return {"Index": card.index, **({} if card.position is None else {"Position": card.position}), **_description(card)}


def _render(title: str, rows: Sequence[dict[str, object]], notes: Sequence[str]) -> str:
    screen = io.StringIO()
    if rows:
        table = Table(box=_UNDERLINED_HEADER, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading in rows[0]:
            table.add_column(heading, justify="left" if heading in _WORDS else "right")
        for row in rows:
            table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row.values()))
        Console(file=screen, width=240, color_system=None, force_jupyter=False).print(table)
    lines = [title, *(line.rstrip() for line in screen.getvalue().splitlines()), *map(printable, notes)]
    return "\n".join(lines)
