"""Compares a generator's fakes with the reals, to find a collapse, copies of reals, and augmentations that have leaked.

A run does that at each snapshot, and diagnose.py does it more thoroughly. The arithmetic is all on the host.
"""
