import click

from benchmarks.balance import balance
from benchmarks.bandwidth import bandwidth
from benchmarks.batch_start import batch_start
from benchmarks.conversion import conversion
from benchmarks.convolutions import convolutions
from benchmarks.counts import counts
from benchmarks.diagnosis import diagnosis
from benchmarks.estimates import estimates
from benchmarks.fakes import fakes
from benchmarks.first_run import first_run
from benchmarks.following import following
from benchmarks.host import host
from benchmarks.kernels import kernels
from benchmarks.learning import learning
from benchmarks.loader import loader
from benchmarks.long_run import long_run
from benchmarks.memory import memory
from benchmarks.ranks import ranks
from benchmarks.rounding import rounding
from benchmarks.versus import versus

click.Group(
    commands=[
        balance,
        bandwidth,
        batch_start,
        conversion,
        convolutions,
        counts,
        diagnosis,
        estimates,
        fakes,
        first_run,
        following,
        host,
        kernels,
        learning,
        loader,
        long_run,
        memory,
        ranks,
        rounding,
        versus,
    ]
)(prog_name="python -m benchmarks")
