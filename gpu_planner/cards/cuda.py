"""The cards as the CUDA driver sees them. run.py uses this, so it must need only the standard library."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpu_planner.cards.card import Capability

# Without persistence mode, waking eight cards takes many seconds.
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CudaView:
    """The driver's answer: the cards that it lists, or an error."""

    # This maps each UUID to the card's capability, in CUDA's order.
    cards: dict[str, Capability] = field(default_factory=dict)
    # This is the newest CUDA that the driver supports.
    version: tuple[int, int] | None = None
    error: str | None = None
    # This is False if the error only means that the machine has no card.
    installed: bool = True


def ask_cuda(environment: Mapping[str, str], visible: str | None = None) -> CudaView:
    """Returns CUDA's view of the cards with CUDA_VISIBLE_DEVICES set to `visible`, or by default unset."""
    child = {key: value for key, value in environment.items() if key != "CUDA_VISIBLE_DEVICES"}
    if visible is not None:
        child["CUDA_VISIBLE_DEVICES"] = visible
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_probe.py"))]
    try:
        output = subprocess.run(command, env=child, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True).stdout
    except subprocess.TimeoutExpired:
        return CudaView(error=f"the driver gave no answer in {_TIMEOUT_SECONDS} s")
    except subprocess.CalledProcessError as error:
        return CudaView(error=f"asking the driver ended with status {error.returncode}")
    # Drivers that virtualise a card print banners first, so only the last line is the answer.
    answer = json.loads(output.splitlines()[-1])
    if "error" in answer:
        return CudaView(**answer)
    cards = {card["uuid"]: (card["capability"][0], card["capability"][1]) for card in answer["cards"]}
    return CudaView(cards, version=(answer["version"] // 1000, answer["version"] % 1000 // 10))
