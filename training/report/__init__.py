"""The run's report.html, made from the files in its folder alone. Never imports torch."""

from training.report.page import Report

__all__ = ["Report"]
