"""Works in micro-batches that shrink until they fit the memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from dnnlib.errors import ran_out_of_memory

_Result = TypeVar("_Result")


@dataclass
class ShrinkingMicroBatches:
    # The size is halved whenever memory runs out, and never grows again.
    size: int

    def over(self, indices: range, work: Callable[[range], _Result]) -> Iterator[tuple[range, _Result]]:
        """Yields consecutive micro-batches of `indices`, each with the result of `work` on it."""
        while part := indices[: self.size]:
            try:
                result = work(part)
            except Exception as error:
                if len(part) == 1 or not ran_out_of_memory(error):
                    raise
                self.size = len(part) // 2
            else:
                indices = indices[len(part) :]
                yield part, result
