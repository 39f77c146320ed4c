"""The command-line programs. Each declares its flags, refuses those that do not go together, and hands on the work.

A command imports that work inside its function, for two reasons. `--help` and refusals should not wait for NumPy or
torch, and torch must not be imported before a card has been chosen.
"""
