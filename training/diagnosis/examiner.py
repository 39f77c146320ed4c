"""Measures a generator's variety, copies and leaks against what the reals show among themselves, and judges them.

docs/reference/diagnosis.md says how the limits here were chosen, and `python -m benchmarks diagnosis` tries them.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from training.data.dataset import Dataset
from training.data.loader import Indices, shuffled
from training.diagnosis.leaks import LEAKING_P, Leak, LeakSearch
from training.diagnosis.neighbours import Nearest
from training.diagnosis.thumbnails import thumbnails
from training.rundir.health import Figures, Finding

Pixels = NDArray[np.uint8]

# A dataset of up to this many images is kept whole, as thumbnails. Of a larger one, fewer are kept.
MAX_KEPT_REALS = 2048
_KEPT_OF_MANY = 512
# Variety and leaks are measured on so many fakes, and the reals' own figures on so many reals.
_SAMPLE = 256
MIN_REALS = 8
_BYTES_AT_ONCE = 1 << 26
_REALS_AT_ONCE = 512
# Two reals are the same picture if their distance is below this share of the median distance between reals.
_TWIN_DISTANCE = 0.02

# Variety is the distance that this share of all pairs is within. It drops if the fakes are all alike, if they fall into
# fewer than 20 heaps, or if one heap has a quarter of them.
_CLOSE_PAIRS = 0.05
_MIN_PAIRS = 50
_COLLAPSED_VARIETY = 0.35

# An image is a copy if its nearest real's relative distance is below this share of what is usual among the reals.
_COPY_DISTANCE = 0.7
# A finding needs this share of the fakes, beyond the share of the reals that look the same.
_EXCESS_OF_COPIES = 0.15
_EXCESS_OF_LEAKS = 0.25


class Described(NamedTuple):
    """Images in the forms in which they are compared."""

    thumbnails: Tensor
    features: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Described"]) -> "Described":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Examination(NamedTuple):
    figures: Figures
    # The dataset's indices of each fake's nearest reals, and their relative distances. There are none if no copies were
    # looked for.
    nearest: Indices
    distances: NDArray[np.float32]
    is_copy: NDArray[np.bool_]
    # The clearest comes first. Their reals are given by their indices in the dataset.
    leaks: list[Leak]


class Examiner:
    """Examines any number of generators against one dataset. Making it reads up to `MAX_KEPT_REALS` images."""

    def __init__(
        self,
        dataset: Dataset,
        read: Callable[[Indices], Iterable[Pixels]],
        extract: Callable[[Pixels], Tensor] | None = None,
        reads_all: bool = False,
    ) -> None:
        """`read` yields the pixels of those images, in order. `extract` gives features, in place of the thumbnails.

        Copies can be found only among all the reals. With `reads_all`, each examination reads those that are not kept.
        """
        count = len(dataset.names)
        self._dataset = dataset
        self._read = read
        self._extract = extract
        self._finds_copies = count >= MIN_REALS and (reads_all or count <= MAX_KEPT_REALS)
        # Each image comes once, in a random order, and where training flips the images, so are some of these.
        self._order = shuffled(0, 0, count) + count * (np.arange(count) % (len(dataset) // count))
        self._kept = Described.joined(map(self.describe, read(self._order[: _kept_of(count)])))
        self._sample = Described(*(each[:_SAMPLE] for each in self._kept))
        self._real_distances: Tensor | None = None
        self._real_pairs = torch.cdist(self._sample.features, self._sample.features)
        self._leak_search = None
        if count >= MIN_REALS and self._real_pairs.max() > self._twin_distance:
            self._leak_search = LeakSearch(self._kept.thumbnails, dataset.mirror, dataset.mirror_y)

    def describe(self, pixels: Pixels) -> Described:
        small = thumbnails(pixels)
        return Described(small, self._extract(pixels) if self._extract else small.flatten(1))

    def examine(self, fakes: Described, labelled_as: Indices, p: float) -> Examination:
        """`labelled_as` has for each fake the index of a real with its label. `p` is that of ADA, or 0."""
        variety = self._variety(fakes.features[:_SAMPLE], labelled_as[:_SAMPLE])

        copies = copies_among_reals = None
        distances, places = torch.empty(len(fakes.features), 0), torch.empty(len(fakes.features), 0, dtype=torch.int64)
        is_copy = torch.zeros(len(fakes.features), dtype=torch.bool)
        if self._finds_copies:
            nearest, of_reals = self._search(fakes)
            distances, places = nearest.relative_distances(), nearest.places
            if len(of_reals) >= MIN_REALS:
                limit = _COPY_DISTANCE * of_reals.median()
                is_copy = distances[:, 0] < limit
                copies, copies_among_reals = _share(is_copy), _share(of_reals < limit)

        leak = leak_among_reals = None
        leaks = []
        if self._leak_search:
            judged = fakes.thumbnails[:_SAMPLE]
            leaks = [each._replace(real=int(self._order[each.real])) for each in self._leak_search.leaks(judged, p)]
            leak, leak_among_reals = len(leaks) / len(judged), self._leak_search.share_of_reals(p)

        has_collapsed = variety is not None and variety < _COLLAPSED_VARIETY
        found: dict[Finding, bool] = {
            "collapse": has_collapsed,
            "copies": _excess(copies, copies_among_reals) >= _EXCESS_OF_COPIES,
            # Collapsed fakes are all one piece of evidence, which is too little where a leak is unlikely.
            "leak": _excess(leak, leak_among_reals) >= _EXCESS_OF_LEAKS and (p >= LEAKING_P or not has_collapsed),
        }
        kinds = collections.Counter(kind for each in leaks for kind in each.change.kinds)
        figures = Figures(
            variety=variety,
            copies=copies,
            copies_among_reals=copies_among_reals,
            leak=leak,
            leak_among_reals=leak_among_reals,
            leak_kind=kinds.most_common(1)[0][0] if found["leak"] else None,
            findings=[finding for finding, is_found in found.items() if is_found],
        )
        return Examination(figures, self._order[places.numpy()], distances.numpy(), is_copy.numpy(), leaks)

    def _variety(self, fakes: Tensor, labelled_as: Indices) -> float | None:
        """Compares pairs of one class where there are enough, so that the classes cannot hide a collapse of each."""
        labels = self._dataset.labels.values
        sides = labelled_as, self._order[: len(self._real_pairs)]
        pairs = [torch.ones(len(side), len(side), dtype=torch.bool).triu(1) for side in sides]
        classes = 1
        if labels.ndim == 1:
            alike = [torch.from_numpy(labels[side] == labels[side, None]) for side in sides]
            if min((mask & same).sum() for mask, same in zip(pairs, alike, strict=True)) >= _MIN_PAIRS:
                pairs = [mask & same for mask, same in zip(pairs, alike, strict=True)]
                classes = len(np.unique(labels))
        if len(self._order) < MIN_REALS:
            return None
        # Even a generator that draws every real equally often draws the same one twice now and then.
        share = min(max(_CLOSE_PAIRS, 4 * classes / len(self._order)), 0.5)
        of_reals = self._real_pairs[pairs[1]].quantile(share)
        if of_reals <= self._twin_distance:
            return None
        return float(torch.cdist(fakes, fakes)[pairs[0]].quantile(share) / of_reals)

    @property
    def _twin_distance(self) -> float:
        # The second term is above the rounding of a distance between equal images.
        return float(_TWIN_DISTANCE * self._real_pairs.median() + 1e-3 * self._sample.features.norm(dim=1).max())

    def _search(self, fakes: Described) -> tuple[Nearest, Tensor]:
        """Returns the fakes' nearest reals, and the relative distances of some reals to their nearest other ones."""
        searches = [Nearest(self._views(fakes))]
        if self._real_distances is None:
            searches.append(Nearest(self._views(self._sample), ignored_within=self._twin_distance))
        for features in self._all_features():
            for search in searches:
                search.add(features)
        if self._real_distances is None:
            distances = searches[1].relative_distances()[:, 0]
            self._real_distances = distances[distances.isfinite()]
        return searches[0], self._real_distances

    def _all_features(self) -> Iterator[Tensor]:
        yield from self._kept.features.split(_REALS_AT_ONCE)
        if len(others := self._order[len(self._kept.features) :]):
            yield from (self.describe(pixels).features for pixels in self._read(others))

    def _views(self, images: Described) -> Tensor:
        """A flipped copy is a copy. An extractor's features hardly change with a flip, so they need no second view."""
        if self._extract:
            return images.features[None]
        return torch.stack([images.thumbnails.flip(axes).flatten(1) for axes in flips_of(self._dataset)])


def flips_of(dataset: Dataset) -> list[tuple[int, ...]]:
    """Returns the axes of each flip under which an image still counts as the same one."""
    return [(), (-1,), *([(-2,), (-2, -1)] if dataset.mirror_y else [])]


def in_parts(indices: Indices, dataset: Dataset) -> list[Indices]:
    """Divides the indices into parts whose pixels take little memory."""
    size = min(max(_BYTES_AT_ONCE // dataset.shape.values, 1), _REALS_AT_ONCE)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _kept_of(count: int) -> int:
    return count if count <= MAX_KEPT_REALS else _KEPT_OF_MANY


def _share(flags: Tensor) -> float:
    return float(flags.double().mean())


def _excess(of_fakes: float | None, of_reals: float | None) -> float:
    """Returns the share of the fakes that have some trait, among those that would not have had it if they were real."""
    if of_fakes is None or of_reals is None or of_reals == 1:
        return 0
    return (of_fakes - of_reals) / (1 - of_reals)
