"""Claims on cards, so that runs that start together take different ones.

A machine's jobs leave notices for each other in one folder. A notice is a JSON file, and is live for as long as its
writer has it locked, so the system ends it when the writer dies. Others only ever read it, which works between users.
Anyone may have put anything in the folder, so nothing that is read from it is trusted.

A claim is one notice that lists all of a job's cards, so a job gets all of them or none. A job that is waiting has a
claim too, which holds no card and lists those that it is waiting for. The other kind of notice is a request to give a
card back, which is in gpu_planner/claims/elastic.py.
"""

import dataclasses
import fcntl
import getpass
import hashlib
import json
import os
import secrets
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import try_lock
from gpu_planner.cards.card import Card, Holder, Inventory

FOLDER_VARIABLE = "GPU_PLANNER_LOCK_DIR"
# This names a claim whose cards count as this process's own, as those of `python -m gpu_planner run` do for its
# command.
INHERITED_VARIABLE = "GPU_PLANNER_CLAIM"

# The folder does not follow TMPDIR, which differs between users.
_DEFAULT_FOLDER = "/tmp/gpu-planner-claims"
_LOCK_TIMEOUT_SECONDS = 30
_MAX_NOTICE_BYTES = 1 << 20
_MAX_TEXT_LENGTH = 80


class Posted(NamedTuple):
    """A notice of this process. It is live until its file is closed."""

    path: Path
    file: BinaryIO


class Notice(NamedTuple):
    """A notice as read from the folder, with its file's user id and modification time."""

    document: dict[str, Any]
    live: bool
    owner: int
    changed: float


def claims_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)


@contextmanager
def exclusive_access() -> Iterator[None]:
    """Lets one process at a time post notices. The lock is on the folder, which every user can open."""
    folder = claims_folder()
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            while not try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise ReportedError(
                        f"Some process has kept {folder} locked for {_LOCK_TIMEOUT_SECONDS} s. Is it stopped?"
                    )
                time.sleep(0.01)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(
            f"Cannot claim cards in {folder}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE} to a local folder that all users of this machine can write to."
        ) from None


def post(suffix: str, document: Mapping[str, object]) -> Posted:
    """Writes a live notice. Call it with `exclusive_access`."""
    path = claims_folder() / f"{os.getpid()}-{secrets.token_hex(4)}{suffix}"
    file = path.open("xb", buffering=0)
    # Other users must be able to read it, whatever the umask.
    os.fchmod(file.fileno(), 0o644)
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(json.dumps(document).encode())
    return Posted(path, file)


def files_named(suffix: str) -> list[Path]:
    try:
        return sorted(path for path in claims_folder().iterdir() if path.suffix == suffix)
    except OSError:
        return []


def read_notice(path: Path) -> Notice | None:
    try:
        with _opened(path) as file:
            status = os.fstat(file.fileno())
            live = _is_locked(file)
            document = json.loads(file.read(_MAX_NOTICE_BYTES))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    return Notice(document, live, status.st_uid, status.st_mtime) if isinstance(document, dict) else None


def remove_ended(suffix: str, older_than: float = 0) -> None:
    """Deletes the notices that are not live, and are `older_than` seconds old. Those of other users stay."""
    for path in files_named(suffix):
        with suppress(OSError), _opened(path) as file:
            if not _is_locked(file) and (not older_than or time.time() - os.fstat(file.fileno()).st_mtime > older_than):
                path.unlink()


def with_holders(inventory: Inventory, own: "Claim | None" = None) -> Inventory:
    """Returns the inventory with each card's holders, apart from `own` and an inherited claim. It changes no file."""
    scope = scope_of(inventory)
    holders = defaultdict(list)
    ignored = {own.name if own else None, os.environ.get(INHERITED_VARIABLE)}
    for path in files_named(".claim"):
        if path.name not in ignored:
            for uuid, holder in _holders(path, scope):
                holders[uuid].append(holder)
    cards = (dataclasses.replace(card, holders=tuple(holders[card.uuid or ""])) for card in inventory.cards)
    return dataclasses.replace(inventory, cards=tuple(cards))


def awaited_cards(inventory: Inventory) -> set[str]:
    """Returns the UUIDs of the cards that some job is waiting for."""
    scope = scope_of(inventory)
    lists = (_live_claim(path, scope).get("awaits") for path in files_named(".claim"))
    return {str(uuid) for uuids in lists if isinstance(uuids, list) for uuid in uuids}


class Claim:
    """This process's claim on cards. It holds none at first.

    The claim ends with this process, whatever becomes of its children. A child may use the cards if INHERITED_VARIABLE
    names the claim.
    """

    def __init__(self, command: Iterable[str] = ()) -> None:
        words = list(command) or [os.path.basename(sys.argv[0]), *sys.argv[1:]]
        line = shlex.join(words)
        self._command = line if len(line) <= _MAX_TEXT_LENGTH else f"{line[: _MAX_TEXT_LENGTH - 3]}..."
        self._scope = ""
        self._held: Posted | None = None
        self._awaited: list[str] = []
        # A process that will give a card back on request sets this before it takes any.
        self.releases = False

    @property
    def name(self) -> str | None:
        return self._held.path.name if self._held else None

    def take(self, inventory: Inventory, cards: Iterable[Card], share: bool) -> bool:
        """Holds those cards in place of any others. Returns False if another run has claimed one of them first."""
        ranks = {card: rank for rank, card in enumerate(cards)}
        self._scope = scope_of(inventory)
        with exclusive_access():
            uuids = {card.uuid for card in ranks}
            if not share and any(c.holders and c.uuid in uuids for c in with_holders(inventory, self).cards):
                return False
            self._write(ranks)
        return True

    def add(self, inventory: Inventory, held: Sequence[Card], more: Sequence[Card]) -> bool:
        """Holds `more` besides `held`. Returns False if another job has claimed one of them, or is waiting for it."""
        uuids = {card.uuid for card in more}
        with exclusive_access():
            taken = {card.uuid for card in with_holders(inventory, self).cards if card.holders}
            if uuids & (taken | awaited_cards(inventory)):
                return False
            self._write({card: rank for rank, card in enumerate([*held, *more])})
        return True

    def keep_only(self, ranks: Mapping[Card, int]) -> None:
        """Gives back all cards but these, and records which rank is on each."""
        if self._held:
            with exclusive_access():
                self._write(ranks)

    def wait_for(self, inventory: Inventory, cards: Iterable[Card]) -> None:
        """Gives back all cards, and lists those that it waits for, so that no running job grows onto them."""
        awaited = [str(card.uuid) for card in cards]
        if not self._held or awaited != self._awaited:
            self._scope = scope_of(inventory)
            with exclusive_access():
                self._write({}, awaited)

    def release(self) -> None:
        self._awaited = []
        if self._held:
            path, file = self._held
            self._held = None
            with suppress(OSError):
                path.unlink()
            file.close()

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _write(self, ranks: Mapping[Card, int], awaited: Sequence[str] = ()) -> None:
        document = {"user": user_name(), "pid": os.getpid(), "command": self._command, "scope": self._scope}
        cards = {"ranks": {card.uuid: rank for card, rank in ranks.items()}, "awaits": awaited}
        # The new claim is posted before the old one ends, so that the cards that stay are never seen to be free.
        held = post(".claim", {**document, **cards, "releases": self.releases})
        self.release()
        self._held = held
        self._awaited = list(awaited)
        remove_ended(".claim")


def scope_of(inventory: Inventory) -> str:
    """Returns a key that is equal for claims that can clash: real cards share one, and each simulated rig has one."""
    if not inventory.simulated:
        return ""
    cards = [(card.name, card.uuid, card.memory_mib, card.node) for card in inventory.cards]
    return hashlib.sha256(repr(cards).encode()).hexdigest()[:16]


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # In a container the user may have no name.
        return f"user {os.getuid()}"


def _live_claim(path: Path, scope: str) -> dict[str, Any]:
    notice = read_notice(path)
    return notice.document if notice and notice.live and notice.document.get("scope") == scope else {}


def _holders(path: Path, scope: str) -> list[tuple[str, Holder]]:
    claim = _live_claim(path, scope)
    try:
        who = str(claim["user"])[:_MAX_TEXT_LENGTH], int(claim["pid"]), str(claim["command"])[:_MAX_TEXT_LENGTH]
        return [(uuid, Holder(*who, int(rank), bool(claim.get("releases")))) for uuid, rank in claim["ranks"].items()]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return []


def _opened(path: Path) -> BinaryIO:
    """Opens a file unless it is a symbolic link, and without waiting on a pipe."""
    return open(
        path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    )


def _is_locked(file: BinaryIO) -> bool:
    return not try_lock(file.fileno(), fcntl.LOCK_SH)
