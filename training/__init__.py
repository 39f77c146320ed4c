"""StyleGAN2-ADA training. Its interface is the commands; the modules are internal to the project."""

from pathlib import Path

from dnnlib.version import VERSION

__all__: list[str] = []

__version__ = VERSION

SOURCE_ROOT = Path(__file__).parents[1]  # has all the project's packages: a checkout, or site-packages
