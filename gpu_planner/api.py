"""The planner's Python interface, for any program. See docs/reference/shared-machines.md."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dnnlib.errors import InputError
from gpu_planner.cards.card import Card, visible_devices
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import INHERITED_VARIABLE, Claim, with_holders
from gpu_planner.claims.waiting import book
from gpu_planner.plans.request import BALANCES, MAX_BATCH, Request, parse_gpus, parse_master, parse_size
from gpu_planner.plans.shares import RealsBalancer
from gpu_planner.plans.workload import Workload


@dataclass(frozen=True)
class Booking:
    """The cards that were claimed, and the environment variables with which a process uses them."""

    # The master comes first. On a machine without cards this is empty.
    cards: tuple[Card, ...]
    # A process that is to use the cards needs these variables before it starts CUDA.
    environment: dict[str, str]
    notes: tuple[str, ...]

    def shares(self, batch: int, balance: str = "vram") -> list[int]:
        """Returns each card's part of `batch`, which may be 0.

        `balance` is 'vram', 'even', or 'speed', which takes the speeds from the catalogue.
        """
        if balance not in BALANCES or not 1 <= batch <= MAX_BATCH:
            raise InputError(
                f"Expected a batch from 1 to {MAX_BATCH:,} and one of {BALANCES}, not {batch}, {balance!r}."
            )
        if not self.cards:
            return [batch]
        balancer = RealsBalancer(self.cards, batch, None, Workload())
        shares = balancer.by_speed() if balance == "speed" else balancer.in_proportion(by_memory=balance == "vram")
        return [shares.get(card, 0) for card in self.cards]


def list_cards(*, rig: str | None = None) -> list[Card]:
    """Returns the visible cards, with their load and the runs that have claimed them."""
    return with_holders(discover(rig)).visible


@contextmanager
def claim_cards(
    gpus: int | str | Sequence[int | str] = "auto",
    *,
    master: int | str = "auto",
    min_free: str | None = None,
    wait: bool | float = False,
    share: bool = False,
    rig: str | None = None,
) -> Iterator[Booking]:
    """Chooses cards as the flags of those names do, and holds them until the block or the process ends.

    Raises NoCardError if there are too few, and ValueError for a wrong argument.
    """
    request = Request(
        gpus=parse_gpus(str(gpus) if isinstance(gpus, int | str) else "".join(f"{name}," for name in gpus)),
        master=parse_master(str(master)),
        min_free_mib=None if min_free is None else parse_size(str(min_free)),
        wait=float("inf") if wait is True else float(wait),
        share_gpus=share,
    )
    with booked(request, rig) as booking:
        yield booking


@contextmanager
def booked(request: Request, rig: str | None, command: Sequence[str] = ()) -> Iterator[Booking]:
    """Does what `claim_cards` does, from a Request. Other users see `command` as the holder of the cards."""
    with Claim(command) as claim:
        chosen = book(lambda: discover(rig, window=request.load_window), request, Workload(), claim)
        environment = {"CUDA_VISIBLE_DEVICES": visible_devices(chosen.cards)}
        if claim.name:
            environment[INHERITED_VARIABLE] = claim.name
        yield Booking(chosen.cards, environment, chosen.notes)
