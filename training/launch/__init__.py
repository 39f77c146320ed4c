"""Starts a task's ranks, watches them, and starts them again. None of this touches CUDA."""
