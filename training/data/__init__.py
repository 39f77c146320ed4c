"""Datasets, and the way of their images to the ranks."""
