"""Measures the bytes a second that each of the project's kernels moves on the first card, beside a plain copy."""

import json

import click
import torch

from benchmarks.stepping import TimedBackend, stepper
from benchmarks.workloads import SIZES
from dnnlib.terminal import text_table
from torch_utils.kernels.calls import Call
from torch_utils.kernels.dispatch import kernels_for, using
from torch_utils.timing import Stopwatch

# This many of the card's clock cycles take under a millisecond, which is still far longer than a launch.
_HEAD_START_CYCLES = 1_000_000
# The copy is larger than any card's cache.
_COPY_BYTES = 1 << 28


class _QueuedBackend(TimedBackend):
    """Keeps the card busy while the host launches a kernel, so that the time is the kernel's alone."""

    def run(self, call: Call) -> None:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        super().run(call)


@click.command(help=__doc__)
@click.option("--resolution", type=click.Choice(list(map(str, SIZES))), default="1024")
@click.option("--nhwc", type=bool, help="Use channels-last. By default, as suits the card.")
@click.option("--json", "as_json", is_flag=True)
def bandwidth(resolution: str, nhwc: bool | None, as_json: bool) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("This needs a card, and a CUDA build of torch.")
    device = torch.device("cuda", 0)
    backend = kernels_for(device, torch.float32)
    # The first round compiles the kernels, and only the second is reported.
    for _ in range(2):
        with using(timed := _QueuedBackend(backend, device), device):
            stepper(int(resolution), device, nhwc)(1)
    times = sorted(timed.stopwatch.take_milliseconds().items(), key=lambda pair: -pair[1])
    kernels = {name: {"ms": round(ms, 3), "gb_per_sec": round(timed.traffic[name] / ms / 1e6, 1)} for name, ms in times}
    card = torch.cuda.get_device_name(device)
    copy = round(_copy_speed(device), 1)
    if as_json:
        click.echo(json.dumps({"card": card, "copy_gb_per_sec": copy, "kernels": kernels}, indent=2))
        return
    rows = [{"Kernel": name, "ms": found["ms"], "GB/s": found["gb_per_sec"]} for name, found in kernels.items()]
    title = f"One step with every phase, at {resolution} px on {card}, where a copy moves {copy} GB/s"
    click.echo(text_table(title, rows, words={"Kernel"}))


def _copy_speed(device: torch.device) -> float:
    """Returns the GB/s of a plain copy, counting reads and writes together, as for the kernels."""
    source, target = torch.zeros(2, _COPY_BYTES, dtype=torch.uint8, device=device)
    stopwatch = Stopwatch(device)
    # The first rounds warm the card up. The stopwatch keeps only the last time.
    for _ in range(4):
        with stopwatch.timing("copy"):
            target.copy_(source)
    return 2 * _COPY_BYTES / stopwatch.take_milliseconds()["copy"] / 1e6
