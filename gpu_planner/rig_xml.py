"""The output of `nvidia-smi -q -x` as a rig."""

import re
from dataclasses import replace
from xml.etree import ElementTree

from dnnlib.errors import InputError
from gpu_planner.cards import (
    DRAIN_PROBLEM,
    LOST_PROBLEM,
    MIG_PROBLEM,
    PROHIBITED_PROBLEM,
    REBOOT_PROBLEM,
    REMAP_PROBLEM,
    RESET_PROBLEM,
    Card,
)
from gpu_planner.catalogue import is_listed, model_typed, simulated_uuid, with_hardware
from gpu_planner.host import integrated_size

XML_ROOT = "nvidia_smi_log"

# A capture has no capability. For a card that is not in the catalogue, this is its architecture's commonest.
_CAPABILITIES = {
    "Maxwell": (5, 2),
    "Pascal": (6, 1),
    "Volta": (7, 0),
    "Turing": (7, 5),
    "Ampere": (8, 6),
    "Ada Lovelace": (8, 9),
    "Hopper": (9, 0),
    "Blackwell": (12, 0),
}
# A card that works may show these for a fan or a sensor, so they count only where its memory should be.
_FAILED_READINGS = ("ERR!", "Unknown Error")
_UNSIZED_PROBLEM = "of unknown size: it shares the host's memory, which a capture omits (`list --json` there has it)"


def cards_from_xml(text: str) -> list[Card]:
    # Cutting out the root drops prompts and warnings around it, and with them any entity definitions.
    start = text.index(f"<{XML_ROOT}")
    end = text.find(f"</{XML_ROOT}>")
    if end < start:
        raise InputError(f"the capture is cut short: </{XML_ROOT}> is missing")
    blank_lines = "\n" * text.count("\n", 0, start)  # so that an error gives the line's number in the file
    try:
        root = ElementTree.fromstring(f"{blank_lines}{text[start:end]}</{XML_ROOT}>")
    except ElementTree.ParseError as error:
        raise InputError(f"the XML is broken: {error}") from None
    return [_card(index, gpu) for index, gpu in enumerate(root.findall("gpu"))]


def _card(index: int, gpu: ElementTree.Element) -> Card:
    def text(path: str) -> str:
        return (gpu.findtext(path) or "").strip()

    def number(path: str, unit: str) -> int | None:
        return _number(text(path), unit)

    name = text("product_name") or "unknown"
    total = number("fb_memory_usage/total", "MiB") or 0
    free = number("fb_memory_usage/free", "MiB")
    if free is None:
        free = total - (number("fb_memory_usage/used", "MiB") or 0)
    integrated = Card(index, name, None, 0, 0).shares_host_memory
    if integrated:
        total, free = _integrated_memory(gpu, name, total)
    problem = None
    if unfitness := _unfitness(gpu):
        problem = unfitness
    elif text("mig_mode/current_mig") == "Enabled":
        problem = MIG_PROBLEM
    elif text("compute_mode") == "Prohibited":
        problem = PROHIBITED_PROBLEM
    elif integrated:
        problem = None if total else _UNSIZED_PROBLEM
    elif not total:
        problem = f"unreadable: its memory is given as '{text('fb_memory_usage/total')}'"
    elif text("fb_memory_usage/free") in _FAILED_READINGS and number("fb_memory_usage/used", "MiB") is None:
        problem = f"unreadable: its free memory is given as '{text('fb_memory_usage/free')}'"
    card = Card(
        index,
        name,
        text("uuid") if text("uuid").startswith("GPU-") else simulated_uuid(index),
        total,
        free_mib=max(0, min(free, total)),
        utilization=number("utilization/gpu_util", "%"),
        problem=problem,
        temperature=number("temperature/gpu_temp", "C"),
    )
    if not is_listed(card):
        card = replace(card, capability=_CAPABILITIES.get(text("product_architecture")))
    return with_hardware(card)


def _number(text: str | None, unit: str) -> int | None:
    match = re.fullmatch(rf"([0-9]{{1,9}})\s*{unit}", (text or "").strip())
    return int(match[1]) if match else None


def _integrated_memory(gpu: ElementTree.Element, name: str, stated_mib: int) -> tuple[int, int]:
    """Returns the size, or 0 if it is unknown, and the free MiB of a card that shares the host's memory."""
    model = model_typed(name)
    size = integrated_size(stated_mib) or (model.memory_mib if model else 0)
    used = sum(_number(field.text, "MiB") or 0 for field in gpu.iterfind("processes/process_info/used_memory"))
    return size, size - used


def _unfitness(gpu: ElementTree.Element) -> str | None:
    """Returns why the driver calls the card unfit, or None if it does not."""

    def said(path: str) -> set[str]:
        return {(field.text or "").strip().strip("[]").lower() for field in gpu.iterfind(path)}

    # An error that is about the whole card can stand in place of any field's value.
    anywhere = said(".//*")
    action = " ".join(said("gpu_recovery_action"))
    if "gpu is lost" in anywhere:
        return LOST_PROBLEM
    if "reboot" in action:
        return REBOOT_PROBLEM
    if "reset" in action or "yes" in said("gpu_reset_status/*"):
        return RESET_PROBLEM
    if action == "drain p2p":
        return DRAIN_PROBLEM
    if "gpu requires reset" in anywhere:
        return RESET_PROBLEM
    return REMAP_PROBLEM if "yes" in said("remapped_rows/remapped_row_failure") else None
