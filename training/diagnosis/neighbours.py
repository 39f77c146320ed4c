"""Finds the nearest reals of some images, in one pass over any number of reals and in constant memory."""

import math

import torch
from torch import Tensor

# An image is measured against its nearest real, and that distance against those of so many further ones.
FURTHER = 8


class Nearest:
    """The nearest of the reals that have been added so far, for each of some images, and the nearest first."""

    def __init__(self, views: Tensor, ignored_within: float = -1) -> None:
        """`views` is [views, images, features], and the closest view of an image counts, such as its flip.

        Reals within the distance `ignored_within` are passed over, so that a real does not find itself or its twin.
        """
        self._views = views
        self._ignored_within = ignored_within
        self._count = 0
        # Each of these is [images, neighbours]. A place is a real's number in the order in which they were added.
        self.distances = torch.empty(views.shape[1], 0)
        self.places = torch.empty(views.shape[1], 0, dtype=torch.int64)

    def add(self, reals: Tensor) -> None:
        distances = torch.cdist(self._views, reals).amin(0)
        distances.masked_fill_(distances <= self._ignored_within, math.inf)
        new, places = distances.topk(min(1 + FURTHER, len(reals)), largest=False)
        merged = torch.cat([self.distances, new], 1)
        self.distances, order = merged.topk(min(1 + FURTHER, merged.shape[1]), largest=False)
        self.places = torch.cat([self.places, places + self._count], 1).gather(1, order)
        self._count += len(reals)

    def relative_distances(self) -> Tensor:
        """Returns the distances as shares of the median distance of the further neighbours.

        A new image lies between several reals, so the first of these is not far below 1, however blurred or sharp the
        image is. A copy is much nearer to one real than to the others. It is NaN where too few reals are known.
        """
        further = self.distances[:, 1:].nan_to_num(posinf=math.nan)
        return self.distances / further.nanmedian(1, keepdim=True).values
