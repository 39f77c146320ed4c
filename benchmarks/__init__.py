"""The developers' benchmarks, behind the figures in docs/internals/performance.md: `python -m benchmarks --help`."""
