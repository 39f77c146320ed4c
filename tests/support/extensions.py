"""Extensions that several suites train with."""

from tests.support import ROOT

HINGE, DIFFAUGMENT, ARRAY = (ROOT / f"examples/{name}.py" for name in ("hinge_loss", "diffaugment", "array_dataset"))

# The functions that no example has. They use all of the context that CUDA graphs can follow.
_OTHERS = """

def image_loss(images, context):
    noise = context.normal("noise", *images.shape[1:])
    weight = 1 if context.labels is None else 1 + context.labels[:, 0]
    return weight * (images - noise).square().mean((1, 2, 3))


def lr_factor(kimg):
    return 1 / (1 + 100 * kimg)
"""


def every_function(folder):
    """Writes a file with the hinge loss, DiffAugment, an image loss and a schedule, and returns its path."""
    path = folder / "everything.py"
    path.write_text(HINGE.read_text() + DIFFAUGMENT.read_text() + _OTHERS)
    return path
