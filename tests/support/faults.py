"""Injects faults into real ranks, through the hook in training/worker/fault_injection.py.

FAULTS is a list such as "1 3 die;0 5 stop": a rank, the step before which it strikes (or "any"), and the name of a
function below, with any arguments. Each strikes once in all, which a file in the folder FAULTS_MET records.

With SAMPLE_SECONDS, each pass of the discriminator also waits so long for each sample, as if for a card.
"""

import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from training.launch.task import StopFlag
from training.networks.discriminator import Discriminator
from training.scoring.sampling import FakeImages
from training.worker import checkpointer, evaluator, grids


def _replace(owner, name, value):
    """Replaces an attribute for good. It fails if there is none, so a renaming cannot switch a fault off."""
    assert hasattr(owner, name), f"{owner} has no {name}"
    setattr(owner, name, value)


def _launcher():
    """Returns the id of the process that started this rank. An orphan's parent is a stranger, and is left alone."""
    link = sys.orig_argv[4]  # It follows Python, -c, the program and the source's root, and reads PID:DESCRIPTOR.
    if (launcher := int(link.partition(":")[0])) != os.getppid():
        os._exit(1)
    return launcher


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(trainer):
    time.sleep(3600)


def freeze(trainer):
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_workers(trainer):
    """They stand still, as in a read from a dead NFS server."""
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGSTOP)


def stop_after(trainer, seconds):
    threading.Timer(float(seconds), os.kill, (os.getpid(), signal.SIGTERM)).start()


def pace(trainer, speed):
    """From now on the rank works at that part of its full speed, as a hot card does."""
    trainer._process_group.waiting.__self__.pace = float(speed)


def throttle(trainer, speed):
    """From now on the card of SAMPLE_SECONDS works at that part of its full speed."""
    os.environ["CARD_SPEED"] = speed


def seem_slow(trainer, factor):
    """The rank reports so many times its work. This is for fake cards, whose clocks cannot tell work from waiting."""
    clock = trainer._process_group.waiting.__self__
    clock.lap = lambda: float(factor) * type(clock).lap(clock)


def stop(trainer):
    signal.raise_signal(signal.SIGTERM)


def tell(trainer, *names):
    """Sends those signals to the launcher and all its offspring, as a scheduler does. Numbers are pauses."""
    import psutil

    launcher = psutil.Process(_launcher())
    for name in [*names, "0.3"]:
        if name.startswith("SIG"):
            for process in (launcher, *launcher.children(recursive=True)):
                process.send_signal(signal.Signals[name])
        else:
            time.sleep(float(name))


def run_out_of_time_and_die(trainer):
    _replace(StopFlag, "is_set", lambda flag: flag.set(124) or True)
    _replace(checkpointer, "write_checkpoint", lambda *_: die(trainer))


def move(trainer, source, destination, seconds=None):
    """For good, or for so long."""
    os.rename(source, destination)
    if seconds:
        threading.Timer(float(seconds), os.rename, (destination, source)).start()


def remove(trainer, folder):
    shutil.rmtree(folder)


def fill_disk(trainer, seconds):
    """For so long this rank cannot make a file in the run's folder. The temporary folder has room."""
    end = time.monotonic() + float(seconds)
    _replace(checkpointer, "_TRYING_SECONDS", 4)

    def refuse(event, arguments):
        creates = event == "open" and str(arguments[0]).startswith("/proc/self/fd/") and arguments[2] & os.O_CREAT
        if creates and time.monotonic() < end:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(refuse)


def kill_launcher(trainer):
    os.kill(_launcher(), signal.SIGKILL)
    time.sleep(3600)


def out_of_memory(trainer):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def out_of_memory_in_the_grid(trainer):
    _replace(grids, "generate", lambda *_: out_of_memory(trainer))


def lose_card(trainer, rig, index):
    document = json.loads(Path(rig).read_text())
    document["cards"][int(index)]["problem"] = "lost"
    Path(rig).write_text(json.dumps(document))
    raise RuntimeError("CUDA error: unspecified launch failure")


def limit_files(trainer, size):
    """Writing past it fails as on a full disk, in the temporary folder too."""
    _replace(checkpointer, "_TRYING_SECONDS_WITHOUT_A_COPY", 1)
    for pid in (os.getpid(), _launcher()):  # The launcher writes the logs.
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (int(size), resource.RLIM_INFINITY))


def break_metrics(trainer):
    _replace(FakeImages, "pixels", lambda *_: 1 / 0)


def stop_in_metrics(trainer):
    evaluate = evaluator.evaluate
    _replace(evaluator, "evaluate", lambda *arguments, **options: stop(trainer) or evaluate(*arguments, **options))


def drift(trainer):
    trainer.flush()
    trainer.state.g_optimiser.weights[5] += 1


def spoil_weights(trainer):
    trainer.state.ema_weights[0] = float("nan")


def saturate(trainer):
    trainer.state.augment_pipe.p.fill_(1)


def overflow(trainer, steps):
    """In the generator's gradient, for so many steps."""
    state, end = trainer.state, trainer.state.step + int(steps)
    bias = state.G.synthesis.b4.conv1.bias.requires_grad_()
    bias.register_hook(lambda gradient: gradient * float("nan") if state.step < end else gradient)


def leave_on_host(trainer):
    trainer.state.ema_weights = trainer.state.ema_weights.cpu()


def skip_a_sum(trainer):
    process_group = trainer._process_group

    def skip(tensor):
        del process_group.start_sum
        return lambda: None

    process_group.start_sum = skip


def mistake(trainer):
    trainer.state.pl_mean.view(7)


def before_opening_device():
    if "SAMPLE_SECONDS" not in os.environ:
        return
    trunk = Discriminator.trunk

    def slow_trunk(D, images, numerics):
        time.sleep(len(images) * float(os.environ["SAMPLE_SECONDS"]) / float(os.environ.get("CARD_SPEED", 1)))
        return trunk(D, images, numerics)

    _replace(Discriminator, "trunk", slow_trunk)


def before_step(trainer, rank):
    for number, fault in enumerate(filter(None, os.environ["FAULTS"].split(";"))):
        target, when, name, *arguments = fault.split()
        met = Path(os.environ["FAULTS_MET"], f"fault-{number}")
        if int(target) == rank and when in ("any", str(trainer.state.step)) and not met.exists():
            met.touch()
            globals()[name](trainer, *arguments)
