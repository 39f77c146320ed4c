"""Formats inventories, the queue and plans as tables for the terminal, and redraws the cards live for `watch`."""

import itertools
import re
import sys
import time
from collections.abc import Sequence

from rich.live import Live
from rich.text import Text

from dnnlib.terminal import text_table
from dnnlib.text import counted, duration, first_few, rough_duration
from gpu_planner.cards.card import HIDDEN, Card, Inventory, Waiter, gib
from gpu_planner.cards.discovery import discover, refresh
from gpu_planner.claims.claims import queue_of, with_holders
from gpu_planner.plans.json_output import capability_text, status, waited_seconds, waiting_since
from gpu_planner.plans.plan import Estimate, Plan, Rank

_TEXT_COLUMNS = {"Card", "UUID", "Status", "Run", "In use", "Predicted memory", "Since", "Wants", "Could use"}
_BAR_WIDTH = 16

_WIDE_TERMINAL_COLUMNS = 140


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
    """Returns the table of `watch`. With `narrow`, every column fits on a terminal that is 80 characters wide."""
    table = _cards_table(inventory, [_watch_row(inventory, card, narrow) for card in inventory.cards])
    waiters = queue_of(inventory)
    return f"{table}\n\n{queue_table(inventory, waiters, narrow)}" if waiters else table


def queue_table(inventory: Inventory, waiters: Sequence[Waiter], narrow: bool = False) -> str:
    simulated = " (simulated)" if inventory.simulated else ""
    if not waiters:
        return f"No job is waiting for cards{simulated}."
    notes = ["A suspended job keeps its place, but others pass it."] if any(one.suspended for one in waiters) else []
    rows = [_queue_row(inventory, waiter, narrow) for waiter in waiters]
    return text_table(f"Queue{simulated}", rows, notes, words=_TEXT_COLUMNS)


def plan_table(plan: Plan) -> str:
    passes = [name for name, shares in plan.split.fakes.items() if any(shares)]
    positions = any(card.position is not None for card in plan.cards)
    rows = [_rank_row(number, rank, positions, passes) for number, rank in enumerate(plan.ranks)]
    notes = [*plan.notes, *(f"Left out {card}: {reason}." for card, reason in plan.skipped if reason != HIDDEN)]
    if hidden := sum(reason == HIDDEN for _, reason in plan.skipped):
        notes.append(f"Left out {counted(hidden, 'card')} {HIDDEN}.")
    if estimates := [heading for heading in ("Predicted memory", "Waiting") if heading in rows[0]]:
        verdict = "are estimates" if len(estimates) > 1 else "is an estimate"
        notes.insert(0, f"{' and '.join(estimates).capitalize()} {verdict}.")
    if passes:
        notes.insert(0, f"Each step's fakes are listed by phase: {' + '.join(passes)}.")
    title = f"Plan for a batch of {plan.batch}{' (simulated)' if plan.simulated else ''}"
    table = text_table(title, rows, notes, words=_TEXT_COLUMNS)
    return f"{table}\n\n{times_table(plan, plan.estimate)}" if plan.estimate else table


def times_table(plan: Plan, estimate: Estimate) -> str:
    now = estimate.price
    source = "measured in trials" if estimate.measured else "estimated"
    if plan.simulated and plan.cards and not estimate.measured:
        source += " for real cards"
    title = f"Time ({source}): {_format_seconds(now.sec_per_kimg)} s/kimg, and {rough_duration(now.seconds)} to finish."
    if len(plan.cards) > 1 or estimate.better:
        title += f" Efficiency: {now.efficiency:.0%} of the cards' combined speed."
    rows = [
        {
            "Faster with": flags,
            "s/kimg": _format_seconds(price.sec_per_kimg),
            "Time": rough_duration(price.seconds),
            "Saves": rough_duration(now.seconds - price.seconds),
            "Efficiency": f"{price.efficiency:.0%}",
        }
        for flags, price in estimate.better
    ]
    if usual := estimate.without_invariant:
        price_of_it = f"costs {max(now.sec_per_kimg / usual - 1, 0):.0%} more time"
        title += f"\n--invariant {price_of_it}: without it, the estimate is {_format_seconds(usual)} s/kimg."
    if estimate.link and estimate.link.measured:
        title += f"\nGradients travel at {estimate.link} (measured)."
    if estimate.fewer_machines:
        nodes, price = estimate.fewer_machines
        which = f"Node{'s' if len(nodes) > 1 else ''} {first_few(list(map(str, nodes)), 16)}"
        alone = f"{_format_seconds(price.sec_per_kimg)} s/kimg with --batch {plan.batch}"
        title += f"\nFewer machines would be faster. {which} alone would take {alone}."
    batches = (re.search(r"--batch (\d+)", flags) for flags, _ in estimate.better)
    notes = []
    if any(found and int(found[1]) != plan.batch for found in batches):
        notes.append(f"A batch other than {plan.batch} changes what is learned, a little. The other flags do not.")
    return text_table(f"{title}\n" if rows else title, rows, notes, words={"Faster with"})


def watch(rig: str | None, interval: float, count: int | None) -> None:
    """Shows the cards and the queue every `interval` seconds: redrawn on a terminal, and appended elsewhere."""
    inventory = discover(rig, window=0)
    with Live(auto_refresh=False) as live:
        for shown in itertools.count(1):
            table = watch_table(
                with_holders(inventory), narrow=sys.stdout.isatty() and live.console.width < _WIDE_TERMINAL_COLUMNS
            )
            if sys.stdout.isatty():
                live.update(Text(table, no_wrap=True, overflow="ellipsis"), refresh=True)
            else:
                print(table, end="\n\n", flush=True)
            if shown == count:
                return
            time.sleep(interval)
            inventory = discover(rig) if rig else refresh(inventory)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:,.0f}" if seconds >= 100 else f"{seconds:.3g}"


def _watch_row(inventory: Inventory, card: Card, narrow: bool) -> dict[str, object]:
    if narrow:
        name = re.sub("^(NVIDIA |GeForce |Tesla )+", "", card.name)[:10]
        in_use = f"{gib(card.used_mib)}/{gib(card.memory_mib)} GiB"
    else:
        name = card.name
        in_use = _bar(card.used_mib, card.memory_mib)
    return {
        **_numbers(inventory, card, "smi" if narrow else "nvidia-smi"),
        "Card": name,
        "In use": in_use,
        "Load": _with_unit(card.utilization, "%"),
        "Temp": _with_unit(card.temperature, " C"),
        "Rank": ", ".join(str(holder.rank) for holder in card.holders) or None,
        "Run": card.problem or "; ".join(f"{h.user}, pid {h.pid}: {h.command}" for h in card.holders) or None,
    }


def _queue_row(inventory: Inventory, waiter: Waiter, narrow: bool) -> dict[str, object]:
    indices = [str(card.index) for card in inventory.cards if card.uuid in waiter.uuids]
    could_use = "any card" if indices and len(indices) == len(inventory.cards) else first_few(indices, 8)
    row = {
        "Place": waiter.place,
        "Since": f"{waiting_since(waiter).astimezone():%Y-%m-%d %H:%M:%S}",
        "Waited": duration(waited_seconds(waiter)),
        "Wants": waiter.request,
        "Could use": could_use or None,
        "Run": f"{waiter.user}, pid {waiter.pid}{' (suspended)' if waiter.suspended else ''}: {waiter.command}",
    }
    return {heading: value for heading, value in row.items() if not narrow or heading not in ("Since", "Could use")}


def _rank_row(number: int, rank: Rank, positions: bool, passes: list[str]) -> dict[str, object]:
    row: dict[str, object] = {"Rank": number}
    if rank.node is not None:
        row["Node"] = rank.node
    row |= _card_columns(rank.card, positions) if rank.card else {"Card": "CPU"}
    if passes:
        row["Reals loaded"] = rank.share
        row["Fakes generated"] = " + ".join(f"{rank.fakes[name]:2}" for name in passes)
    else:
        row["Share"] = rank.share
    row["Micro-batch"] = rank.micro_batch
    if rank.card and rank.predicted_mib:
        row["Predicted memory"] = _bar(rank.predicted_mib, rank.card.free_mib)
    if rank.waiting is not None:
        row["Waiting"] = f"{rank.waiting:.0%}"
    return row


def _cards_table(inventory: Inventory, rows: list[dict[str, object]]) -> str:
    return text_table(
        "Cards (simulated)" if inventory.simulated else "Cards", rows, inventory.all_notes, words=_TEXT_COLUMNS
    )


def _numbers(inventory: Inventory, card: Card, index_heading: str = "nvidia-smi") -> dict[str, object]:
    position = {"Position": card.position} if inventory.restricted else {}
    return {index_heading: card.index, "CUDA": card.cuda_index, **position}


def _bar(mib: int, whole_mib: int) -> str:
    filled = min(round(_BAR_WIDTH * mib / max(whole_mib, 1)), _BAR_WIDTH)
    return f"[{'#' * filled:.<{_BAR_WIDTH}}] {mib / 1024:4.1f} of {gib(whole_mib)} GiB"


def _with_unit(value: int | None, unit: str) -> str | None:
    return None if value is None else f"{value}{unit}"


def _description(card: Card) -> dict[str, object]:
    return {"Card": card.name, "UUID": card.uuid and card.uuid[:12], "Memory": f"{gib(card.memory_mib)} GiB"}


def _card_columns(card: Card, positions: bool) -> dict[str, object]:
    position = {"Position": card.position} if positions else {}
    return {"Index": card.index, **position, **_description(card)}
