"""StyleGAN2-ADA training. Its interface is `train.py`; the modules are internal to the project."""

__all__: list[str] = []

__version__ = "0.1.0"
