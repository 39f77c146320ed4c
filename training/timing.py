"""Times the phases without making the host wait for the card."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Keeps the latest time of each name, or with `totals` their sum."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self._spans: dict[str, list[tuple[Any, Any]]] = {}
        self.totals = False

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        spans = self._spans.setdefault(name, [])
        spans[len(spans) if self.totals else 0 :] = [(start, self._now())]

    def take_milliseconds(self) -> dict[str, float]:
        """For the names timed since the last call. This waits for the card."""
        spans, self._spans = self._spans, {}
        if not self._on_card:
            return {name: sum(end - start for start, end in pairs) * 1000 for name, pairs in spans.items()}
        torch.cuda.synchronize()
        return {name: sum(start.elapsed_time(end) for start, end in pairs) for name, pairs in spans.items()}

    def _now(self) -> Any:
        if not self._on_card:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
