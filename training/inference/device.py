"""Claims one card for a command that draws, and opens the generator on it. Importing this does not import torch."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dnnlib.errors import InputError, ReportedError, first_line, ran_out_of_memory
from dnnlib.text import printable
from gpu_planner.cards.card import Card, visible_devices
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import Claim
from gpu_planner.claims.waiting import book_or_borrow
from gpu_planner.plans.request import CardSettings, request_of, spell
from gpu_planner.plans.workload import Workload
from gpu_planner.torch_check import check_torch
from training.snapshots.sources import snapshot_file

if TYPE_CHECKING:
    import torch

    from training.inference.generator import ImageGenerator

_log = logging.getLogger(__name__)


@contextmanager
def open_generator(network: str, cards: CardSettings) -> Iterator["ImageGenerator"]:
    """Loads the generator that `--network` names onto the best free card. Enter it before torch is imported."""
    path = snapshot_file("--network", network)
    with one_card(cards) as device:
        from training.inference.generator import ImageGenerator

        yield ImageGenerator(path, device, cards.batch_gpu)


@contextmanager
def one_card(cards: CardSettings) -> Iterator["torch.device"]:
    """Claims the best card that the settings allow. It sets variables that torch reads once, so enter it first."""
    request = request_of(cards)
    rig = cards.rig
    if request.gpus == "all" or (request.stated_count or request.least_cards) > 1:
        raise InputError(f"--gpus {spell(request.gpus)}: this command uses one card. To name card 2, write --gpus 2,")
    with Claim() as claim:
        request = dataclasses.replace(request, at_most=1, max_micro_batch=None)
        chosen = book_or_borrow(lambda: discover(rig, window=request.load_window), request, Workload(), claim)
        notes = [*chosen.notes, *(f"Using {card}{', simulated on the CPU' if rig else ''}." for card in chosen.cards)]
        _log.info("\n".join(map(printable, notes)))
        card = chosen.cards[0] if chosen.cards and not rig else None
        if card:
            check_torch(chosen.cards)
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_devices(chosen.cards)
            # Ranks set this too, and training/launch/rank.py gives the reason.
            os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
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
        if card.holders:
            # Another run is using this card, so take no more than the memory that it can spare.
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(card.free_mib * 2**20 / total, 1.0), device)
        # Only some cards have TF32, and a seed should give the same picture on all of them.
        torch.backends.cudnn.allow_tf32 = False
    # Plain PyTorch draws the same pictures, so kernels that do not build are not worth a warning.
    with suppress(KernelError):
        enable_kernels(device, [torch.float32, torch.float16] if card else [torch.float32])
    return device
