"""Small helpers without torch. Importing the package itself needs only the standard library."""

from dnnlib import util
from dnnlib.easydict import EasyDict

__all__ = ["EasyDict", "util"]
