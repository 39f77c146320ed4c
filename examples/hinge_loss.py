"""The hinge loss, in place of the logistic one: python train.py --extend examples/hinge_loss.py

Each function gets the discriminator's logits, one for each sample, and returns each sample's loss.
"""

from torch import Tensor


def real_loss(logits: Tensor) -> Tensor:
    return (1 - logits).relu()


def fake_loss(logits: Tensor) -> Tensor:
    return (1 + logits).relu()


def generator_loss(logits: Tensor) -> Tensor:
    return -logits
