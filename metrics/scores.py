"""Computes scores from features, one row for each image.

The features stay on the host, and go to `device` in parts. Long computations call `pause` every so often.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Pause = Callable[[], None]

# For precision and recall, a sample's radius reaches to its third nearest neighbour.
_NEIGHBOURS = 3
_INCEPTION_SPLITS = 10
# Distances are computed for this many rows against as many at a time, which takes 64 MiB.
_TILE_ROWS = 4096


class FeatureMoments:
    """The sum of (1, x)(1, x)' over the rows x. It holds their count, sum and products, so that parts simply add."""

    def __init__(self) -> None:
        self._sums = torch.zeros((), dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        rows = torch.nn.functional.pad(features.double(), (1, 0), value=1)
        self._sums = torch.addmm(self._sums.to(rows.device), rows.T, rows)

    def sums(self) -> Array:
        return self._sums.cpu().numpy()


def frechet_distance(first: Array, second: Array) -> float:
    """Returns the Frechet distance between the two Gaussians that have these `FeatureMoments.sums`."""
    mean_a, root_a = _gaussian(first)
    mean_b, root_b = _gaussian(second)
    # These singular values sum to the trace of sqrt(A B). Taking that root itself is ill-conditioned with few images.
    shared = np.linalg.svd(root_a.T @ root_b, compute_uv=False).sum()
    distance = sum(np.square(part).sum() for part in (mean_a - mean_b, root_a, root_b)) - 2 * shared
    return max(float(distance), 0.0)


def _gaussian(sums: Array) -> tuple[Array, Array]:
    """Returns the mean, and R such that R R' is the covariance (divided by N)."""
    mean = sums[0, 1:] / sums[0, 0]
    products = sums[1:, 1:] / sums[0, 0]
    variances, axes = np.linalg.eigh(products - np.outer(mean, mean))
    # Variances that are only rounding errors are dropped: a square root would raise them from 1e-16 to 1e-8.
    significant = variances > 1e-15 * np.trace(products)
    return mean, axes[:, significant] * np.sqrt(variances[significant])


def kernel_distance(
    reals: Array, fakes: Array, subsets: Iterable[tuple[Array, Array]], device: torch.device, pause: Pause
) -> float:
    """Returns KID: the unbiased squared MMD, averaged over the subsets.

    Each subset is a pair of equally long arrays: row numbers of the reals, and of the fakes.
    """

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    values = []
    for real_rows, fake_rows in subsets:
        x, y = (torch.from_numpy(rows).to(device).double() for rows in (reals[real_rows], fakes[fake_rows]))
        within = (kernel(x, x) + kernel(y, y)).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1))
        values.append(float(within - 2 * kernel(x, y).mean()))
        pause()
    return float(np.mean(values))


def neighbour_radii(features: Array, device: torch.device, pause: Pause) -> Array:
    """Returns each row's distance to its third nearest neighbour."""
    radii = []
    for _, rows in _tiles(features, device):
        # One more is kept, since the nearest of all is the row itself.
        nearest = rows.new_full((len(rows), _NEIGHBOURS + 1), torch.inf)
        for _, others in _tiles(features, device):
            nearest = torch.cat([nearest, torch.cdist(rows, others)], 1).topk(_NEIGHBOURS + 1, largest=False).values
            pause()
        radii.append(nearest[:, -1].cpu().numpy())
    return np.concatenate(radii)


def precision_recall(
    reals: Array, real_radii: Array, fakes: Array, device: torch.device, pause: Pause
) -> tuple[float, float]:
    """Returns the fraction of the fakes within some real's radius, and of the reals within some fake's."""
    real_radius, fake_radius = (
        torch.from_numpy(radii).to(device) for radii in (real_radii, neighbour_radii(fakes, device, pause))
    )
    recalled, precise = (torch.zeros_like(radius, dtype=torch.bool) for radius in (real_radius, fake_radius))
    for real, real_rows in _tiles(reals, device):
        for fake, fake_rows in _tiles(fakes, device):
            distances = torch.cdist(real_rows, fake_rows)
            precise[fake] |= (distances <= real_radius[real, None]).any(0)
            recalled[real] |= (distances <= fake_radius[fake]).any(1)
            pause()
    return int(precise.sum()) / len(fakes), int(recalled.sum()) / len(reals)


def _tiles(features: Array, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(features), _TILE_ROWS):
        span = slice(start, start + _TILE_ROWS)
        yield span, torch.from_numpy(features[span]).to(device).float()


def inception_score(logits: Array) -> tuple[float, float]:
    """Returns the mean and the standard deviation of the Inception score over ten consecutive splits."""
    scores = []
    for split in range(_INCEPTION_SPLITS):
        rows = logits[split * len(logits) // _INCEPTION_SPLITS : (split + 1) * len(logits) // _INCEPTION_SPLITS]
        classes = torch.from_numpy(rows).double().softmax(1)
        # The mean divergence from the marginal is the marginal's entropy less the mean entropy.
        information = torch.special.entr(classes.mean(0)).sum() - torch.special.entr(classes).sum(1).mean()
        scores.append(float(information.exp()))
    return float(np.mean(scores)), float(np.std(scores))


def trimmed_mean(values: Array) -> float:
    """Returns the mean of the values from the 1st percentile to the 99th, each rounded outwards to a value."""
    low, high = np.percentile(values, 1, method="lower"), np.percentile(values, 99, method="higher")
    return float(values[(low <= values) & (values <= high)].mean(dtype=np.float64))
