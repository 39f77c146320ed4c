"""The commands besides train.py."""
