"""The developers' benchmarks, behind the figures in docs/performance.md: `python -m benchmarks --help`."""
