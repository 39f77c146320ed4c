"""Times each 3x3 convolution of a step both ways: the library's, and Winograd's."""

import math
from collections import Counter

import click

from benchmarks.stepping import as_a_rank, stepper
from benchmarks.workloads import SIZES
from dnnlib.terminal import text_table
from torch_utils.ops.conv_choice import Problem, Way, choosing, suits_a_card, suits_the_cpu
from torch_utils.timing import Stopwatch

_ROUNDS = 5


@click.command(help=__doc__)
@click.option("--resolution", type=click.Choice(list(map(str, SIZES))), default="128")
@click.option("--cuda", is_flag=True, help="Run on the first card, instead of one CPU thread.")
def convolutions(resolution: str, cuda: bool) -> None:
    device = as_a_rank(cuda)
    rule = suits_a_card if cuda else suits_the_cpu
    stopwatch = Stopwatch(device)
    times: dict[Problem, list[float]] = {}
    uses: Counter[Problem] = Counter()

    def time_both(problem: Problem, *ways: Way) -> bool:
        uses[problem] += 1
        if problem not in times:
            best = times[problem] = [math.inf, math.inf]
            for place in [0, 1] * _ROUNDS:
                with stopwatch.timing("way"):
                    ways[place]()
                best[place] = min(best[place], stopwatch.take_milliseconds()["way"])
        return False

    with choosing(time_both, device):
        stepper(int(resolution), device, None)(1)
    rows = [
        {
            "Pass": f"{problem.geometry.name}, weights" if problem.for_weights else problem.geometry.name,
            "Shape": f"{problem.samples} x {problem.inputs} to {problem.outputs}, {problem.size[0]} px",
            "Uses": uses[problem],
            "Library ms": f"{library:.2f}",
            "Winograd ms": f"{own:.2f}",
            "Ratio": f"{library / own:.2f}",
            "Fixed rule": "Winograd" if rule(problem) else "library",
        }
        for problem, (library, own) in sorted(times.items(), key=lambda pair: pair[0][:7])
    ]
    title = f"A step with every phase at {resolution} px, the best of {_ROUNDS}"
    click.echo(text_table(title, rows, words={"Pass", "Shape", "Fixed rule"}))
