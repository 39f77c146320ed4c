"""The mathematics of a step, the same on any split: losses, draws, the optimiser and the state."""
