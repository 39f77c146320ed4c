"""Shares of a step's samples, and how a whole number is split in proportion to weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Split(NamedTuple):
    """Each rank's samples in each pass of a step, in rank order. A rank may have none in a pass."""

    reals: tuple[int, ...]  # the samples that are loaded, which make up the batch
    fakes: Mapping[str, tuple[int, ...]]  # the samples that any card can generate, by the name of their pass

    def fakes_of(self, rank: int) -> dict[str, int]:
        return {name: shares[rank] for name, shares in self.fakes.items()}

    def __str__(self) -> str:
        rows = {"reals": self.reals, **self.fakes}
        return ", ".join(f"{name} {'/'.join(map(str, shares))}" for name, shares in rows.items() if any(shares))


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` by the largest remainder method, with ties to the earlier weight. It uses no floating point."""
    whole = sum(weights)
    quotas = [divmod(total * weight, whole) for weight in weights]
    shares = [floor for floor, _ in quotas]
    for place in sorted(range(len(quotas)), key=lambda place: -quotas[place][1])[: total - sum(shares)]:
        shares[place] += 1
    return shares


def apportion_at_least_one(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` like `apportion`, but gives 1 to any weight that would get 0. Needs `total >= len(weights)`."""
    places = list(range(len(weights)))
    while True:
        shares = apportion(total - (len(weights) - len(places)), [weights[place] for place in places])
        served = {place: share for place, share in zip(places, shares, strict=True) if share}
        if len(served) == len(places):
            return [served.get(place, 1) for place in range(len(weights))]
        places = list(served)


def in_proportion_to(reals: Sequence[int], counts: Mapping[str, int]) -> Split:
    """Returns the split in which so many fakes of each pass are shared as the reals are."""
    return Split(tuple(reals), {name: tuple(apportion(count, reals)) for name, count in counts.items()})
