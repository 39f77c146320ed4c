"""The machines of a run. Under torchrun each has a launcher, and they agree through torchrun's store.

Of the processes that torchrun starts on a machine only the first goes on, so machines may differ in their cards.
"""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from dnnlib.errors import InputError, ReportedError
from dnnlib.text import first_few

_T = TypeVar("_T")
_MEETING_SECONDS = 600
_FAREWELL_SECONDS = 5


class Address(NamedTuple):
    host: str
    port: int
    prefix: str

    def open(self, serve: bool = False) -> Any:
        import torch.distributed  # only a run on several machines needs it in the launcher

        dist: Any = torch.distributed
        timeout = timedelta(seconds=_MEETING_SECONDS)
        store = dist.TCPStore(self.host, self.port, is_master=serve, timeout=timeout, wait_for_workers=False)
        return dist.PrefixStore(self.prefix, store)


def torchrun_setting(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


class Nodes:
    """Every launcher must make the same calls in the same order. A machine on its own needs no store."""

    def __init__(self) -> None:
        self.count, self._calls = torchrun_setting("GROUP_WORLD_SIZE", 1), 0
        self.number = torchrun_setting("GROUP_RANK", 0) if self.count > 1 else None
        self.address: Address | None = None
        if self.count > 1:
            prefix = f"stylegan2-hetero/{torchrun_setting('TORCHELASTIC_RESTART_COUNT', 0)}"
            self.address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), prefix)
            with _in_contact():
                self._store = self.address.open(
                    self.number == 0 and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
                )

    def gather(self, value: _T) -> list[_T]:
        """Only the first meeting has a time limit: after it a machine may be waiting for its cards."""
        if self.count == 1:
            return [value]
        self._calls += 1
        keys, started = [f"{self._calls}/{node}" for node in range(self.count)], time.monotonic()
        with _in_contact():
            self._store.set(f"{self._calls}/{self.number}", pickle.dumps(value))
            while not self._store.check(keys):
                self.check()
                if self._calls == 1 and time.monotonic() - started > _MEETING_SECONDS:
                    absent = [str(node) for node, key in enumerate(keys) if not self._store.check([key])]
                    raise ReportedError(
                        f"Node {first_few(absent)} did not start in {_MEETING_SECONDS} s. See its output."
                    )
                time.sleep(0.05)
            return [pickle.loads(self._store.get(key)) for key in keys]

    def decide(self, decision: Callable[[], _T]) -> _T:
        """The first machine decides for all."""
        decided: Any = self.gather(None if self.number else decision())[0]
        return decided

    def agree(self, settings: Mapping[str, object]) -> None:
        first, *others = self.gather(dict(settings))
        for node, theirs in enumerate(others, 1):
            if names := [name for name in first if theirs.get(name) != first[name]]:
                differences = [f"{name} ({first[name]} and {theirs.get(name)})" for name in names]
                raise InputError(f"Nodes 0 and {node} differ in {first_few(differences)}. Start all alike.")

    def check(self) -> None:
        """Raises the error that another machine has given up with."""
        with _in_contact():
            if self.count > 1 and self._store.check(["failure"]):
                node, text, status = pickle.loads(self._store.get("failure"))
                error = ReportedError(f"On node {node}: {text}")
                error.exit_status = status
                raise error

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error here ends the other machines too, with its message."""
        try:
            yield
        except BaseException as error:
            if self.count > 1:
                with suppress(RuntimeError):
                    self._give_up(str(error) or type(error).__name__, getattr(error, "exit_status", 1))
            raise

    def _give_up(self, text: str, status: int) -> None:
        if self._store.add("giving up", 1) == 1:
            self._store.set("failure", pickle.dumps((self.number, text, status)))
        deadline = time.monotonic() + _FAREWELL_SECONDS  # the store may end with this process
        while self._store.add("giving up", 0) < self.count and time.monotonic() < deadline:
            time.sleep(0.05)


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ReportedError(f"There is no contact with the other nodes: {str(error).splitlines()[0]}") from None
