"""The machines of a run. Under torchrun each has a launcher, and they agree through torchrun's store.

Of the processes that torchrun starts on a machine only the first goes on, so machines may differ in their cards.
"""

import logging
import os
import pickle
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar

from dnnlib.errors import InputError, ReportedError
from dnnlib.imports import lasting_imports
from dnnlib.text import first_few

_T = TypeVar("_T")

# The machines wait this long for each other to start.
_MEETING_SECONDS = 600
# After a stop they wait less, because if torchrun restarts all of them, it does so at once.
_MEETING_SECONDS_AFTER_A_STOP = 15
# The store has just answered when a launcher connects to it, so a longer wait means that it has gone since.
_CONNECTING_SECONDS = 10
# Large values are sent in pieces, because the store takes 8 MiB at most.
_PIECE_BYTES = 1 << 22
_EXIT_TIMEOUT_SECONDS = 5
# A launcher that has waited this long for another says so.
_WAIT_NOTICE_SECONDS = 5
_HEARTBEAT_SECONDS = 1
# A machine counts as lost after this long without a heartbeat.
_SILENCE_SECONDS = 90

_log = logging.getLogger(__name__)


class Address(NamedTuple):
    """Where to find the store through which several machines communicate."""

    host: str
    port: int
    prefix: str
    # Whether all the nodes are on this machine.
    loopback: bool = False

    def open(self, serve: bool = False, seconds: float = _MEETING_SECONDS) -> Any:
        """Returns the store. Torch tries to connect for `seconds`, and no signal can interrupt that."""
        # The launcher imports torch only for a run on several machines.
        with lasting_imports():
            import torch.distributed

        dist: Any = torch.distributed
        timeout = timedelta(seconds=seconds)
        store = dist.TCPStore(self.host, self.port, is_master=serve, timeout=timeout, wait_for_workers=False)
        store.set_timeout(timedelta(seconds=_MEETING_SECONDS))
        return dist.PrefixStore(self.prefix, store)

    def wait_for_store(self, seconds: float) -> None:
        """Waits until the store takes connections. Unlike `open`, it ends at a signal."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return socket.create_connection((self.host, self.port), _SILENCE_SECONDS).close()
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise ReportedError(
                        f"Nothing answers at {self.host}:{self.port} ({error.strerror or error}). "
                        "The first node has been stopped, or cannot be reached."
                    ) from None
            time.sleep(_HEARTBEAT_SECONDS)


def torchrun_setting(name: str, default: int) -> int:
    """Reads one of torchrun's variables. Other programs use the same names, so it counts only under torchrun."""
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


class Nodes:
    """The launchers of all machines. Each must make the same calls in the same order. A lone machine needs no store."""

    def __init__(self) -> None:
        self.count = torchrun_setting("GROUP_WORLD_SIZE", 1)
        self._calls = 0
        self.number = torchrun_setting("GROUP_RANK", 0) if self.count > 1 else None
        self.address: Address | None = None
        if self.count > 1:
            self._launches = 0
            self.address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), "stylegan2-hetero")
            with _reporting_lost_contact():
                torchrun_serves = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
                serves = self.number == 0 and not torchrun_serves
                # Torchrun opens its own store before it starts anything, so that one is tried only once.
                if not serves:
                    self.address.wait_for_store(0 if torchrun_serves else _MEETING_SECONDS)
                self._server = self.address.open(serves, _CONNECTING_SECONDS)
                self._tokens = self._meet(self._server)
                self.address = self.address._replace(prefix=f"{self.address.prefix}/{b''.join(self._tokens).decode()}")
                self._store = self.address.open(seconds=_CONNECTING_SECONDS)
            # This holds each node's count of heartbeats, and when that last changed.
            self._beats: dict[int, tuple[int, float]] = {}
            self._left = threading.Event()
            self._heartbeat_thread = threading.Thread(target=self._beat, daemon=True)
            self._heartbeat_thread.start()

    def __enter__(self) -> "Nodes":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        """Tells the others that this machine has left. The first machine leaves last, since it has the store."""
        if self.count > 1:
            self._left.set()
            # A thread that is inside torch when Python exits aborts the process.
            self._heartbeat_thread.join(_EXIT_TIMEOUT_SECONDS)
            # If the store or another machine has gone, there is nobody to tell or to wait for.
            with suppress(RuntimeError, ReportedError):
                self._store.set(f"left/{self.number}", "")
                waits_for_others = self.number == 0 and kind is None
                while waits_for_others and not self._store.check([f"left/{node}" for node in range(self.count)]):
                    self.check()
                    time.sleep(0.05)

    def fresh_address(self) -> Address | None:
        """Returns an address whose keys no earlier launch of the ranks has used, or None on a lone machine."""
        if self.address is None:
            return None
        self._launches += 1
        return self.address._replace(prefix=f"{self.address.prefix}/launch {self._launches}")

    def signal(self, event: Literal["failure", "stop"]) -> None:
        """Tells the other machines of something that has happened in this launch."""
        if self.count > 1:
            with _reporting_lost_contact():
                self._store.set(f"{event} {self._launches}", "")

    def note_stop(self) -> None:
        """Records a stop for any launchers that torchrun starts next, so that they do not wait long for this node."""
        if self.count > 1:
            with suppress(RuntimeError):
                self._server.set("stopped", "")

    def signalled(self, event: Literal["failure", "stop"]) -> bool:
        self.check()
        with _reporting_lost_contact():
            return self.count > 1 and self._store.check([f"{event} {self._launches}"])

    def gather(self, value: _T, meanwhile: Callable[[], None] = lambda: None) -> list[_T]:
        """Returns every machine's value. It waits while the others live, since one may be waiting for its cards."""
        if self.count == 1:
            return [value]
        self._calls += 1
        keys = [f"{self._calls}/{node}" for node in range(self.count)]
        notice_at = time.monotonic() + _WAIT_NOTICE_SECONDS
        with _reporting_lost_contact():
            data = pickle.dumps(value)
            for start in range(0, len(data), _PIECE_BYTES):
                self._store.set(f"{keys[self.number or 0]}/{start}", data[start : start + _PIECE_BYTES])
            self._store.set(keys[self.number or 0], str(len(data)))
            while not self._store.check(keys):
                self.check()
                meanwhile()
                if time.monotonic() > notice_at:
                    absent = [str(node) for node, key in enumerate(keys) if not self._store.check([key])]
                    _log.info(f"Waiting for node {first_few(absent)}.")
                    notice_at = float("inf")
                time.sleep(0.05)
            return list(map(self._fetch, keys))

    def decide(self, decision: Callable[[], _T]) -> _T:
        """Calls `decision` on the first machine, and returns its result on all."""
        decided: Any = self.gather(None if self.number else decision())[0]
        return decided

    def agree(self, settings: Mapping[str, object]) -> None:
        """Raises InputError unless all machines have the same settings."""
        hosts, (first, *others) = zip(*self.gather((socket.gethostname(), dict(settings))), strict=True)
        if self.address and len(set(hosts)) == 1 and re.match(r"localhost$|127\.", self.address.host):
            self.address = self.address._replace(loopback=True)
        for node, theirs in enumerate(others, 1):
            if names := [name for name in first if theirs.get(name) != first[name]]:
                differences = [f"{name} ({first[name]} and {theirs.get(name)})" for name in names]
                raise InputError(f"Nodes 0 and {node} differ in {first_few(differences)}. Start all alike.")

    def check(self) -> None:
        """Raises the error that another machine has given up with, or says that one has fallen silent."""
        if self.count == 1:
            return
        with _reporting_lost_contact():
            if self._store.check(["failure"]):
                node, text, status = pickle.loads(self._store.get("failure"))
                error = ReportedError(f"On node {node}: {text}")
                error.exit_status = status
                raise error
            for node in (node for node in range(self.count) if not self._store.check([f"left/{node}"])):
                if self._server.get(f"token/{node}") != self._tokens[node]:
                    raise ReportedError(f"Node {node} has been restarted.")
                beats = self._store.add(f"alive/{node}", 0)
                if self._beats.get(node, (-1, 0))[0] != beats:
                    self._beats[node] = beats, time.monotonic()
                if time.monotonic() - self._beats[node][1] > (limit := _SILENCE_SECONDS if beats else _MEETING_SECONDS):
                    raise ReportedError(f"Node {node} has not answered for {limit} s. See its output.")

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes an error or a stop in the block end the other machines too, with its message."""
        try:
            yield
        except KeyboardInterrupt:
            self.note_stop()
            self._give_up("it was stopped.", 130)
            raise
        except SystemExit as stop:
            self.note_stop()
            self._give_up("it was stopped.", stop.code)
            raise
        except Exception as error:
            self._give_up(str(error), getattr(error, "exit_status", 1))
            raise

    def _fetch(self, key: str) -> Any:
        starts = range(0, int(self._store.get(key)), _PIECE_BYTES)
        return pickle.loads(b"".join(self._store.get(f"{key}/{start}") for start in starts))

    def _meet(self, store: Any) -> list[bytes]:
        """Returns a fresh token of each launcher, to tell this start from earlier ones.

        The store outlasts restarts, which torchrun's agents may count unequally.
        """
        store.set(f"token/{self.number}", secrets.token_hex(4))
        # Torchrun restarts a launcher after a stop too, even if a node's own torchrun has gone for good.
        after_a_stop = store.check(["stopped"])
        deadline = time.monotonic() + (_MEETING_SECONDS_AFTER_A_STOP if after_a_stop else _MEETING_SECONDS)

        def values(kind: str) -> list[bytes]:
            keys = [f"{kind}/{node}" for node in range(self.count)]
            # The keys are checked first, because no signal can interrupt a `get` that waits.
            return list(map(store.get, keys)) if store.check(keys) else []

        while time.monotonic() < deadline and not store.check(["abandoned"]):
            if tokens := values("token"):
                store.set(f"seen/{self.number}", name := b"".join(tokens))
                if values("seen") == [name] * self.count:
                    store.delete_key("stopped")
                    return tokens
            time.sleep(0.05)
        if after_a_stop:
            store.set("abandoned", "")
            raise ReportedError("The run has been stopped, and not all the nodes have come back. So this one ends too.")
        raise ReportedError(f"The other nodes have not all started after {_MEETING_SECONDS} s.")

    def _beat(self) -> None:
        with suppress(RuntimeError):
            while not self._left.is_set():
                self._store.add(f"alive/{self.number}", 1)
                self._left.wait(_HEARTBEAT_SECONDS)

    def _give_up(self, text: str, status: object) -> None:
        """Leaves a message and an exit status for the other machines. Only the first machine to give up does so."""
        if self.count == 1:
            return
        with suppress(RuntimeError):
            if self._store.add("giving up", 1) == 1:
                self._store.set("failure", pickle.dumps((self.number, text, status)))
            # The store may end with this process, so the others get a moment to read the message.
            deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
            while self._store.add("giving up", 0) < self.count and time.monotonic() < deadline:
                time.sleep(0.05)


@contextmanager
def _reporting_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ReportedError(f"There is no contact with the other nodes: {str(error).splitlines()[0]}") from None
