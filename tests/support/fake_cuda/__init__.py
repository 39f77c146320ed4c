"""A fake CUDA, on which the project's GPU code runs without a card. docs/internals/testing.md describes it."""
