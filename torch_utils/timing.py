"""Times the phases without making the host wait for the card."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# The card may still be working on the latest spans, so this many are never read before the end.
_RECENT_SPANS = 256


class Stopwatch:
    """Keeps the latest time of each name, or with `totals` their sum."""

    def __init__(self, device: torch.device, totals: bool = False) -> None:
        self._on_card = device.type == "cuda"
        self._spans: dict[str, list[tuple[Any, Any]]] = {}
        self.totals = totals
        self._earlier: dict[str, float] = {}

    @contextmanager
    def timing(self, name: str, continuing: bool = False) -> Iterator[None]:
        """Times the block. If it is `continuing` the name's latest time, it adds to that."""
        start = self._now()
        yield
        spans = self._spans.setdefault(name, [])
        if not (self.totals or continuing):
            spans.clear()
        spans.append((start, self._now()))
        # The older spans have ended, so adding them up does not wait for the card.
        if len(spans) > 2 * _RECENT_SPANS:
            self._earlier[name] = self._earlier.get(name, 0) + self._sum(spans[:-_RECENT_SPANS])
            del spans[:-_RECENT_SPANS]

    def take_milliseconds(self) -> dict[str, float]:
        """Returns the time of each name that was timed since the last call. This waits for the card's work.

        It does not wait for the whole card, as that takes in any all-reduce that is under way on NCCL's stream. A rank
        would then wait for the others here, where nobody counts that as waiting.
        """
        spans = self._spans
        earlier = self._earlier
        self._spans = {}
        self._earlier = {}
        if self._on_card:
            torch.cuda.current_stream().synchronize()
        return {name: earlier.get(name, 0) + self._sum(pairs) for name, pairs in spans.items()}

    def _sum(self, spans: list[tuple[Any, Any]]) -> float:
        if not self._on_card:
            return sum(end - start for start, end in spans) * 1000
        spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in spans)

    def _now(self) -> Any:
        if not self._on_card:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
