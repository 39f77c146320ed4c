import click

from benchmarks.counts import counts
from benchmarks.kernels import kernels
from benchmarks.loader import loader
from benchmarks.ranks import ranks

click.Group(commands=[counts, kernels, loader, ranks])(prog_name="python -m benchmarks")
