"""Reads snapshots, and holds the source that they carry. The writer is `persistence`, a name that files record."""
