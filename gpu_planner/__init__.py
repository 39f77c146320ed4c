"""Finds and chooses cards, and splits a batch among them. Its interface is `python -m gpu_planner`."""

__all__: list[str] = []
