"""Runs metrics on the ranks, during training or for calc_metrics.py."""
