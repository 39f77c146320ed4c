"""Measures a generator's variety, copies and leaks against what the reals show among themselves, and judges them.

docs/reference/diagnosis.md says how the limits here were chosen, and `python -m benchmarks diagnosis` tries them.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# The axes along which an image is flipped.
Flip = tuple[int, ...]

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
_COLLAPSED_VARIETY = 0.3

# An image is a copy if its nearest real's relative distance is below this share of what is usual among the reals.
_COPY_DISTANCE = 0.7
# A finding needs this share of the fakes, beyond the share of the reals that look the same.
_EXCESS_OF_COPIES = 0.15
_EXCESS_OF_LEAKS = 0.25


class Described(NamedTuple):
    """Images in the forms in which they are compared. Without an extractor, the features have a width of 0."""

    thumbnails: Tensor
    features: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Described"]) -> "Described":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def part(self, start: int, stop: int) -> "Described":
        return Described(self.thumbnails[start:stop], self.features[start:stop])


class Copies(NamedTuple):
    """Each fake's nearest reals as [fakes, neighbours], with their relative distances, and whether it is a copy."""

    reals: Indices
    distances: NDArray[np.float32]
    is_copy: NDArray[np.bool_]
    share_of_reals: float


class Examination(NamedTuple):
    """The reals in it are given by their indices in the dataset."""

    figures: Figures
    # This is None if copies could not be looked for.
    copies: Copies | None
    # The clearest comes first.
    leaks: list[Leak]


class _Space:
    """One way of measuring the distance between two images, with what a sample of the reals shows in it."""

    def __init__(self, vectors: Callable[[Described, Flip], Tensor], flips: list[Flip], sample: Described) -> None:
        self._vectors = vectors
        self._flips = flips
        reals = self.vectors(sample)
        self.real_pairs = torch.cdist(reals, reals)
        # The second term is above the rounding of a distance between equal images.
        self.twin_distance = float(_TWIN_DISTANCE * self.real_pairs.median() + 1e-3 * reals.norm(dim=1).max())
        # The first examination finds each of the sample's nearest other reals, in the pass that it makes for the fakes.
        self.nearest_of_reals = self.search(sample, ignored_within=self.twin_distance)

    def vectors(self, images: Described) -> Tensor:
        return self._vectors(images, ())

    def search(self, images: Described, ignored_within: float = -1) -> Nearest:
        return Nearest(torch.stack([self._vectors(images, flip) for flip in self._flips]), ignored_within)


class Examiner:
    """Examines any number of generators against one dataset. Making it reads up to `MAX_KEPT_REALS` images."""

    def __init__(
        self,
        dataset: Dataset,
        read: Callable[[Indices], Iterable[Pixels]],
        extract: Callable[[Pixels], Tensor] | None = None,
        reads_all: bool = False,
    ) -> None:
        """`read` yields the pixels of those images, in order.

        Images are always compared as thumbnails, and with `extract` by its features too. Those see more of what an
        image shows, but are so moved by a generator's flaws that they miss copies that the thumbnails find.

        Copies can be found only among all the reals. With `reads_all`, each examination reads those that are not kept.
        """
        count = len(dataset.names)
        self._dataset = dataset
        self._read = read
        self._extract = extract
        # Each image comes once, in a random order, and where training flips the images, so are some of these.
        self._order = random_reals(dataset, range(count)) + count * (np.arange(count) % (len(dataset) // count))
        self._kept_count = count if count <= MAX_KEPT_REALS else _KEPT_OF_MANY
        self._kept = Described.joined(map(self.describe, read(self._order[: self._kept_count])))
        sample = self._kept.part(0, _SAMPLE)
        self._spaces = [_Space(lambda images, flip: images.thumbnails.flip(flip).flatten(1), flips_of(dataset), sample)]
        if extract:
            # An extractor's features hardly change with a flip.
            self._spaces.append(_Space(lambda images, _: images.features, [()], sample))
        self._can_judge = count >= MIN_REALS and self._spaces[0].real_pairs.max() > self._spaces[0].twin_distance
        self._finds_copies = reads_all or self._kept_count == count
        self._has_searched = False

    def describe(self, pixels: Pixels) -> Described:
        return Described(thumbnails(pixels), self._extract(pixels) if self._extract else torch.empty(len(pixels), 0))

    def examine(self, fakes: Described, labelled_as: Indices, p: float) -> Examination:
        """`labelled_as` has for each fake the index of a real with its label. `p` is that of ADA, or 0."""
        if not self._can_judge:
            return Examination(Figures(), None, [])
        sample = fakes.part(0, _SAMPLE)
        variety = min(self._varieties(sample, labelled_as[:_SAMPLE]), default=None)
        has_collapsed = variety is not None and variety < _COLLAPSED_VARIETY

        copies = self._copies(fakes) if self._finds_copies else None
        has_copied = copies and _excess(copies.is_copy.mean(), copies.share_of_reals) >= _EXCESS_OF_COPIES

        leaks = [one._replace(real=int(self._order[one.real])) for one in self._leak_search.leaks(sample.thumbnails, p)]
        leak, leak_among_reals = len(leaks) / len(sample.thumbnails), self._leak_search.share_of_reals(p)
        # Collapsed fakes are all one piece of evidence, which is too little where a leak is unlikely.
        has_leaked = _excess(leak, leak_among_reals) >= _EXCESS_OF_LEAKS and (p >= LEAKING_P or not has_collapsed)
        kinds = collections.Counter(kind for one in leaks for kind in one.change.kinds)

        found: dict[Finding, object] = {"collapse": has_collapsed, "copies": has_copied, "leak": has_leaked}
        figures = Figures(
            variety=variety,
            copies=float(copies.is_copy.mean()) if copies else None,
            copies_among_reals=copies.share_of_reals if copies else None,
            leak=leak,
            leak_among_reals=leak_among_reals,
            leak_kind=kinds.most_common(1)[0][0] if has_leaked else None,
            findings=[finding for finding, is_found in found.items() if is_found],
        )
        return Examination(figures, copies, leaks)

    @functools.cached_property
    def _leak_search(self) -> LeakSearch:
        return LeakSearch(self._kept.thumbnails, self._dataset.mirror, self._dataset.mirror_y)

    def _varieties(self, fakes: Described, labelled_as: Indices) -> Iterator[float]:
        """Yields the variety in each space in which the reals have some.

        It compares pairs of one class where there are enough, so that the classes cannot hide a collapse of each.
        """
        labels = self._dataset.labels.values
        sides = labelled_as, self._order[: min(self._kept_count, _SAMPLE)]
        pairs = [torch.ones(len(side), len(side), dtype=torch.bool).triu(1) for side in sides]
        classes = 1
        if labels.ndim == 1:
            alike = [torch.from_numpy(labels[side] == labels[side, None]) for side in sides]
            if min((mask & same).sum() for mask, same in zip(pairs, alike, strict=True)) >= _MIN_PAIRS:
                pairs = [mask & same for mask, same in zip(pairs, alike, strict=True)]
                classes = len(np.unique(labels))
        # Even a generator that draws every real equally often draws the same one twice now and then.
        share = min(max(_CLOSE_PAIRS, 4 * classes / len(self._order)), 0.5)
        for space in self._spaces:
            if (of_reals := space.real_pairs[pairs[1]].quantile(share)) > space.twin_distance:
                vectors = space.vectors(fakes)
                yield float(torch.cdist(vectors, vectors)[pairs[0]].quantile(share) / of_reals)

    def _copies(self, fakes: Described) -> Copies | None:
        """A fake is a copy if it is one in any space. Its neighbours are from that space, or else from the last."""
        searches = self._search(fakes)
        # These are [space, real], [space, fake, neighbour] and [space, 1].
        of_reals = torch.stack([space.nearest_of_reals.relative_distances()[:, 0] for space in self._spaces])
        distances = torch.stack([search.relative_distances() for search in searches])
        of_reals = of_reals[:, of_reals.isfinite().all(0)]
        if of_reals.shape[1] < MIN_REALS:
            return None
        limits = _COPY_DISTANCE * of_reals.median(1, keepdim=True).values
        is_copy = distances[:, :, 0] < limits
        chosen = torch.where(is_copy[0], 0, len(searches) - 1), torch.arange(distances.shape[1])
        places = torch.stack([search.places for search in searches])[chosen]
        share_of_reals = float((of_reals < limits).any(0).double().mean())
        # If nine reals are the very picture that a fake is, its distances are 0 / 0.
        shown = distances[chosen].nan_to_num(1)
        return Copies(self._order[places.numpy()], shown.numpy(), is_copy.any(0).numpy(), share_of_reals)

    def _search(self, fakes: Described) -> list[Nearest]:
        """Returns the fakes' nearest reals in each space, from one pass over the reals."""
        searches = [space.search(fakes) for space in self._spaces]
        kept = (self._kept.part(start, start + _REALS_AT_ONCE) for start in range(0, self._kept_count, _REALS_AT_ONCE))
        for reals in itertools.chain(kept, map(self.describe, self._read(self._order[self._kept_count :]))):
            for space, search in zip(self._spaces, searches, strict=True):
                search.add(space.vectors(reals))
                if not self._has_searched:
                    space.nearest_of_reals.add(space.vectors(reals))
        self._has_searched = True
        return searches


def random_reals(dataset: Dataset, places: Sequence[int]) -> Indices:
    """Returns the unflipped reals at those places of one fixed random order, which repeats without end."""
    count = len(dataset.names)
    return shuffled(0, 0, count)[np.array(places) % count]


def flips_of(dataset: Dataset) -> list[Flip]:
    """Returns the axes of each flip under which an image still counts as the same one."""
    return [(), (-1,), *([(-2,), (-2, -1)] if dataset.mirror_y else [])]


def in_parts(indices: Indices, dataset: Dataset) -> list[Indices]:
    """Divides the indices into parts whose pixels take little memory."""
    size = min(max(_BYTES_AT_ONCE // dataset.shape.values, 1), _REALS_AT_ONCE)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _excess(of_fakes: float, of_reals: float) -> float:
    """Returns the share of the fakes that have some trait, among those that would not have had it if they were real."""
    return (of_fakes - of_reals) / (1 - of_reals) if of_reals < 1 else 0
