"""Sharing a machine: claiming cards, waiting for them, giving one back, and growing onto free ones."""
