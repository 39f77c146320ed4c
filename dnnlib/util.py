"""The names that StyleGAN2-ADA programs and snapshots expect in this module."""

from dnnlib.downloads import open_url
from dnnlib.easydict import EasyDict

__all__ = ["EasyDict", "open_url"]
