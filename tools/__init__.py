"""The developers' scripts."""
