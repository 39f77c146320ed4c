"""Claims and sets up the device of a command that needs only one."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from dnnlib.errors import InputError, ReportedError, first_line, ran_out_of_memory
from dnnlib.text import printable
from gpu_planner.cards.card import Card, visible_devices
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import Claim
from gpu_planner.claims.waiting import book_or_borrow
from gpu_planner.plans.request import spell, take_request
from gpu_planner.plans.workload import Workload
from gpu_planner.torch_check import check_torch

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)


@contextmanager
def one_card(flags: dict[str, Any]) -> Iterator["torch.device"]:
    """Claims the best card that the flags of `choosing_options` allow. Enter it before torch is imported."""
    request = take_request(flags)
    rig = flags.pop("rig")
    if request.gpus == "all" or (request.stated_count or request.least_cards) > 1:
        raise InputError(f"--gpus {spell(request.gpus)}: this command uses one card. To name card 2, write --gpus 2,")
    with Claim() as claim:
        request = dataclasses.replace(request, at_most=1)
        chosen = book_or_borrow(lambda: discover(rig, window=request.load_window), request, Workload(), claim)
        notes = [*chosen.notes, *(f"Using {card}{', simulated on the CPU' if rig else ''}." for card in chosen.cards)]
        _log.info("\n".join(map(printable, notes)))
        card = chosen.cards[0] if chosen.cards and not rig else None
        if card:
            check_torch(chosen.cards)
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices(chosen.cards)
            os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # as in training/launch/rank.py
        try:
            yield _prepared_device(card)
        except (RuntimeError, MemoryError) as error:
            if not ran_out_of_memory(error):
                raise
            place = card or "the CPU"
            raise ReportedError(
                f"There is too little memory on {place}, even for one image at a time ({first_line(error)[:200]})."
            ) from error


def _prepared_device(card: Card | None) -> "torch.device":
    import torch

    from torch_utils.kernels.calls import KernelError
    from torch_utils.ops.enabling import enable_kernels

    device = torch.device("cuda", 0) if card else torch.device("cpu")
    if card:
        torch.cuda.set_device(device)
        if card.holders:  # The card is shared, so only its `free_mib` may be taken.
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(card.free_mib * 2**20 / total, 1.0), device)
        torch.backends.cudnn.allow_tf32 = False  # so that a seed's picture is the same on every card
    with suppress(KernelError):  # plain PyTorch gives the same pictures
        enable_kernels(device, [torch.float32, torch.float16] if card else [torch.float32])
    return device
