"""Times the phases without making the host wait for the card."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Keeps the latest time of each name."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self._spans: dict[str, tuple[Any, Any]] = {}

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self._spans[name] = start, self._now()

    def take_milliseconds(self) -> dict[str, float]:
        """For the names timed since the last call. This waits for the card."""
        spans, self._spans = self._spans, {}
        if not self._on_card:
            return {name: (end - start) * 1000 for name, (start, end) in spans.items()}
        torch.cuda.synchronize()
        return {name: start.elapsed_time(end) for name, (start, end) in spans.items()}

    def _now(self) -> Any:
        if not self._on_card:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
