"""Finds images that are far likelier among the reals once one of ADA's transforms has been undone.

The transforms that can leak are those that hide what they were applied to at p = 1: turns, flips, the inversion of
brightness, and changes of hue. Shifts, scalings and changes of contrast stay centred on the original, and do not.

A Student's t-distribution is fitted to the reals' coarse layout: to their brightness on a few rings about the centre,
and another to their colours there. That learns such things as that the sky is on top and blue, which no single nearest
neighbour can tell. On rings a turn only reorders the values, so no turn is favoured for blurring the image.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# The rings' radii and the width of a point on them, as shares of the image's shorter side.
_RADII = (0.1, 0.22, 0.34, 0.44)
_POINT_SIGMA = 0.05
_TURNS = 12
_HUES = 6
# These rows are the grey axis, about which ADA turns hues, and two axes across it.
_COLOUR_AXES = F.normalize(torch.tensor([[1.0, 1, 1], [1, -1, 0], [1, 1, -2]]), dim=1)

# Few degrees of freedom give heavy tails, so an image that is merely odd is little evidence of anything.
_DEGREES_OF_FREEDOM = 4
# The covariance is drawn towards a sphere, as if there were this many more reals that were plain noise.
_IMAGINED_REALS = 8
# This variance, in pixels of -1..1, is added too. Some reals never vary, as in a black border, but fakes always do.
_LEAST_VARIANCE = 1e-3
# A kind of change is named only if it makes the image this much likelier, in nats, as more freedom always helps a bit.
_PRICE_OF_A_CHANGE = 2.0

_FOLDS = 4
_JUDGED_REALS = 128
# An image has leaked if the evidence is above this, in nats, and above that against all but this share of the reals.
_LEAST_EVIDENCE = 6.0
_SUSPECTED_REALS = 0.1
# Karras et al. saw no leak below this p, and the smudges of a young generator are likelier upside down as often as not.
# So there a fake counts only if the change explains this share of how unlikely it is beside the usual real, and if it
# has more contrast than this share of the reals.
LEAKING_P = 0.8
_EXPLAINED = 0.6
_BLANK_REALS = 0.05


class Change(NamedTuple):
    """What seems to have been done to an image: a flip, then a turn anticlockwise in degrees, and to its colours."""

    mirrored: bool
    angle: int
    inverted: bool
    tinted: bool

    @property
    def kinds(self) -> list[str]:
        """Its parts in a word each. A flip is named only if it is not part of a turn."""
        parts = {"inverted": self.inverted, "turned": self.angle, "mirrored": self.mirrored and not self.angle}
        return [kind for kind, is_part in (parts | {"tinted": self.tinted}).items() if is_part]

    def __str__(self) -> str:
        turn = f"{'mirrored and ' if self.mirrored else ''}turned by about {min(self.angle, 360 - self.angle)} degrees"
        return ", ".join(turn if kind == "turned" else kind for kind in self.kinds)


_POSES = [(mirrored, turn * 360 // _TURNS) for mirrored in (False, True) for turn in range(_TURNS)]


class Suspicions(NamedTuple):
    """For each image, the likeliest change, which may be none."""

    changes: list[Change]
    # How much likelier the image is with that change undone than as it is, in nats, less the price of the change.
    evidence: Tensor
    # The log-likelihood of the image as it is.
    likelihood: Tensor
    # Its brightness on the rings, with the change undone.
    restored: Tensor


class _Density:
    """A t-distribution that is fitted to some rows."""

    def __init__(self, rows: Tensor) -> None:
        count, self._width = rows.shape
        self.mean = rows.mean(0)
        covariance = rows.T.cov(correction=0)
        sphere = (covariance.diagonal().mean() * _IMAGINED_REALS / count + _LEAST_VARIANCE) * torch.eye(self._width)
        self._whitening = torch.linalg.cholesky(covariance + sphere).inverse().T

    def log_likelihood(self, rows: Tensor) -> Tensor:
        """Leaves out a term that is the same for all rows."""
        squares = torch.linalg.vector_norm((rows - self.mean) @ self._whitening, dim=-1).square()
        return -(_DEGREES_OF_FREEDOM + self._width) / 2 * torch.log1p(squares / _DEGREES_OF_FREEDOM)


class Layout:
    """Knows what the thumbnails of some reals are like, and suspects others of being changed ones."""

    def __init__(self, reals: Tensor, mirror: bool, mirror_y: bool) -> None:
        rings = _on_rings(reals)
        # Training on these poses was asked for, so they are no change.
        usual = {(False, 0): True, (True, 0): mirror, (True, 180): mirror_y, (False, 180): mirror and mirror_y}
        self._is_usual = torch.tensor([usual.get(pose, False) for pose in _POSES])
        self._brightness = _Density(rings[:, 0])
        self._colours = _Density(rings[:, 1:].flatten(1)) if rings.shape[1] > 1 else None

    def suspect(self, images: Tensor) -> Suspicions:
        posed = _on_rings(images)[:, :, _pose_orders()].movedim(2, 0)
        # These are [pose, inverted, image] and [pose, tinted, image]. The two distributions are independent.
        signs = torch.tensor([1, -1]).view(2, 1, 1)
        of_brightness = self._brightness.log_likelihood(posed[:, None, :, 0] * signs)
        of_colours = self._colour_likelihoods(posed[:, :, 1:])
        price = _PRICE_OF_A_CHANGE * torch.arange(2)[:, None]
        best_brightness, inverted = (of_brightness - price).max(1)
        best_colours, tinted = (of_colours - price[: of_colours.shape[1]]).max(1)
        best, pose = (best_brightness + best_colours - _PRICE_OF_A_CHANGE * ~self._is_usual[:, None]).max(0)
        as_it_is = (of_brightness[:, 0] + of_colours[:, 0])[self._is_usual].amax(0)

        each = torch.arange(len(images))
        inverted, tinted = inverted[pose, each], tinted[pose, each]
        named_poses = pose.masked_fill(self._is_usual[pose], 0)
        changes = [
            Change(_POSES[number][0], _POSES[number][1], bool(is_inverted), bool(is_tinted))
            for number, is_inverted, is_tinted in torch.stack([named_poses, inverted, tinted], 1).tolist()
        ]
        return Suspicions(changes, best - as_it_is, as_it_is, restored=posed[pose, each, 0] * signs[inverted, 0])

    def _colour_likelihoods(self, posed: Tensor) -> Tensor:
        """A tint is either a turn of an image's hues, or one cast over all the images."""
        if not self._colours:
            return torch.zeros(len(posed), 1, posed.shape[1])
        cast = posed[0].mean((0, 2)) - self._colours.mean.view(2, -1).mean(1)
        across = torch.stack([-posed[:, :, 1], posed[:, :, 0]], 2)
        angles = [2 * math.pi * hue / _HUES for hue in range(1, _HUES)]
        restored = [posed, posed - cast[:, None], *(posed * math.cos(by) + across * math.sin(by) for by in angles)]
        as_it_is, *tints = (self._colours.log_likelihood(each.flatten(2)) for each in restored)
        return torch.stack([as_it_is, torch.stack(tints).amax(0)], 1)


class Leak(NamedTuple):
    """A fake that looks like a changed real, and the real that it is then most like. Both are given by their places."""

    fake: int
    change: Change
    real: int


class LeakSearch:
    """Tells which fakes have leaked, by evidence that few of the reals would give against themselves."""

    def __init__(self, reals: Tensor, mirror: bool, mirror_y: bool) -> None:
        self._layout = Layout(reals, mirror, mirror_y)
        self._brightness = _on_rings(reals)[:, 0]
        # A real must be judged by a layout that was fitted without it, as a fake is.
        folds = torch.arange(len(reals)) % _FOLDS
        self._of_reals = [
            Layout(reals[folds != fold], mirror, mirror_y).suspect(reals[folds == fold][: _JUDGED_REALS // _FOLDS])
            for fold in range(_FOLDS)
        ]
        evidence = torch.cat([each.evidence for each in self._of_reals])
        self._least_evidence = max(float(evidence.quantile(1 - _SUSPECTED_REALS)), _LEAST_EVIDENCE)
        self._usual_likelihood = float(torch.cat([each.likelihood for each in self._of_reals]).median())
        self._least_contrast = float(self._brightness.std(1).quantile(_BLANK_REALS))

    def share_of_reals(self, p: float) -> float:
        return float(torch.cat([self._have_leaked(each, p) for each in self._of_reals]).double().mean())

    def leaks(self, fakes: Tensor, p: float) -> list[Leak]:
        """Returns the fakes that have leaked at that p of ADA, the clearest first."""
        suspicions = self._layout.suspect(fakes)
        order = suspicions.evidence.argsort(descending=True)
        leaked = order[self._have_leaked(suspicions, p)[order]]
        reals = torch.cdist(suspicions.restored[leaked], self._brightness).argmin(1)
        return [Leak(at, suspicions.changes[at], real) for at, real in torch.stack([leaked, reals], 1).tolist()]

    def _have_leaked(self, suspicions: Suspicions, p: float) -> Tensor:
        is_suspect = suspicions.evidence > self._least_evidence
        if p >= LEAKING_P:
            return is_suspect
        has_contrast = suspicions.restored.std(1) >= self._least_contrast
        is_explained = suspicions.evidence >= _EXPLAINED * (self._usual_likelihood - suspicions.likelihood)
        return is_suspect & has_contrast & is_explained


def _on_rings(images: Tensor) -> Tensor:
    """Returns [N, planes, points]: the brightness, and for colour images two more planes across it."""
    points = images.flatten(2) @ _ring_weights(*images.shape[2:])
    return _COLOUR_AXES @ points if images.shape[1] == 3 else points


@functools.cache
def _ring_weights(height: int, width: int) -> Tensor:
    """Returns [pixels, points]. Each ring begins at the top, and goes anticlockwise."""
    side = min(height, width)
    angles = torch.arange(_TURNS) * 2 * math.pi / _TURNS
    points = -torch.tensor(_RADII).view(-1, 1, 1) * torch.stack([angles.cos(), angles.sin()], 1)
    pixels = torch.cartesian_prod(*((torch.arange(length) - (length - 1) / 2) / side for length in (height, width)))
    squares = (pixels[:, None] - points.flatten(0, 1)).square().sum(2)
    weights = (-squares / (2 * _POINT_SIGMA**2)).softmax(0)
    # Arithmetic on the tiniest floats is very slow.
    return weights * (weights > 1e-6)


@functools.cache
def _pose_orders() -> Tensor:
    """Returns [poses, points]: for each pose, the order of the points that undoes it."""
    places = torch.arange(_TURNS)
    on_a_ring = [((-places if mirrored else places) + angle * _TURNS // 360) % _TURNS for mirrored, angle in _POSES]
    return (torch.stack(on_a_ring)[:, None] + _TURNS * torch.arange(len(_RADII))[:, None]).flatten(1)
