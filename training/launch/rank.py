"""Runs a task as one rank, with the environment that it needs: in a process of its own, or in the launcher's."""

import gc
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dnnlib.child_process import linked_to_parent
from dnnlib.errors import InputError
from dnnlib.processes import private_folder
from dnnlib.signals import exiting_stop_signals, handling, ignore_stop_signals
from gpu_planner.cards.card import Card, visible_devices
from gpu_planner.cards.cuda import ask_cuda
from training.launch.health import Heartbeat, failure_from, heartbeat_file
from training.launch.task import Attempt, Placement, RankContext, Task, Transport

# The launcher pickles the task, the placement and the attempt into this file of the launch's private folder.
TASK_FILE = "task"
# This variable caps the workspace of cuDNN's convolutions, in MiB.
WORKSPACE_VARIABLE = "CUDNN_CONV_WSCAP_DBG"
# Ranks on the CPU get these settings. Without them glibc hands each large tensor's memory back to the system, and the
# next tensor starts with page faults.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}

_MIN_WORKSPACE_MIB = 256
# An OpenMP thread checks this often for its next task before it sleeps, which takes about 0.2 ms. With libgomp's own
# 300,000, a thread whose partner has lost its core to other work holds on to its own for milliseconds.
_SPIN_COUNT = 10_000
_NO_TRITON_VARIABLE = "TORCH_DISABLE_NATIVE_JIT"


def rank_environment(placement: Placement, attempt: Attempt, rank: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns a rank's environment. The user's own variables take precedence, except for CUDA_VISIBLE_DEVICES."""
    defaults = {
        "OMP_NUM_THREADS": str(placement.threads),
        # A rank uses NumPy only for 3x3 matrices, which gain nothing by threads.
        "OPENBLAS_NUM_THREADS": "1",
        # On drivers before CUDA 13, NCCL's cuMem host memory crashes between cards without peer access. With it off,
        # NCCL uses /dev/shm.
        "NCCL_CUMEM_HOST_ENABLE": "0",
        # From 2.13 torch hands some ops to Triton, which Pascal cannot run. The project's own code avoids those ops,
        # but a user's extension or a later torch may not.
        _NO_TRITON_VARIABLE: "1",
    }
    if attempt.address is None or attempt.address.loopback:
        # Otherwise Gloo listens wherever the host name points.
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if attempt.transport is Transport.NCCL_WITHOUT_PEERS:
        defaults["NCCL_P2P_DISABLE"] = "1"
    if placement.compute.deterministic:
        defaults |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"}
    if placement.cards and (own := placement.plan.ranks[rank].card):
        # Left alone, cuDNN's autotuner tries workspaces several times as large as the step's own peak.
        # The cap bears on which algorithm is chosen, so in a deterministic run it must not depend on free memory.
        memory_mib = own.memory_mib if placement.compute.deterministic else own.free_mib
        # In an invariant run it must not depend on the card either.
        eighth = 0 if placement.compute.invariant else memory_mib // 8
        defaults[WORKSPACE_VARIABLE] = str(max(eighth, _MIN_WORKSPACE_MIB))
    else:
        defaults |= ALLOCATOR_SETTINGS
        # Threads that only take free cores may as well spin. And the count would override the user's own policy.
        if not placement.follows_free_cores and "OMP_WAIT_POLICY" not in inherited:
            defaults["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    return {**defaults, **inherited, "CUDA_VISIBLE_DEVICES": visible_devices(_visible_cards(placement, attempt, rank))}


def main(link: str, folder: str, number_text: str) -> None:
    """Is the whole life of a rank's process. `link` names its connection to the launcher."""
    number = int(number_text)
    with linked_to_parent(link) as send:
        task, placement, attempt = pickle.loads(Path(folder, TASK_FILE).read_bytes())
        try:
            card = placement.card_of(number)
            ordinal = _visible_cards(placement, attempt, number).index(card) if card else None
            _run(task, placement, attempt, number, ordinal, Path(folder), send)
        except Exception as error:
            # This is sent while the connections are still open, so that it is older than the reports of the peers.
            send("failure", failure_from(error, number, placement.name_rank(number, task.title)))
            sys.stdout.flush()
            # An orderly exit could wait for ever on a collective.
            os._exit(1)
        # An orderly exit would also wait for a loader worker that is stuck so that not even SIGKILL has ended it.
        if multiprocessing.active_children():
            sys.stdout.flush()
            os._exit(0)


def run_in_process(task: Task, placement: Placement, attempt: Attempt, receive: Callable[[str, Any], Any]) -> None:
    """Runs a plan's only rank here. Nothing watches or restarts it, and its errors keep their tracebacks."""
    if len(placement.plan.ranks) > 1 or placement.node is not None:
        plan = placement.plan
        # The default batch follows a number in --gpus, so the advice names the batch too.
        raise InputError(
            f"--in-process runs one rank, and the plan has {len(plan.ranks)}. Add --gpus 1 --batch {plan.batch}."
        )
    ordinal = None
    # This process may have started CUDA already, so all its cards stay visible.
    if card := placement.card_of(0):
        ordinal = list(ask_cuda(os.environ, os.environ.get("CUDA_VISIBLE_DEVICES")).cards).index(str(card.uuid))
    environment = rank_environment(placement, attempt, 0, os.environ)
    added = {name: value for name, value in environment.items() if name not in os.environ}
    added.pop("CUDA_VISIBLE_DEVICES", None)
    # If the run were the first to import torch, this would change the caller's own ops for good.
    added.pop(_NO_TRITON_VARIABLE, None)
    with _borrowing_process(added), private_folder("sg2-run-") as folder:
        _run(task, placement, attempt, 0, ordinal, folder, receive, own_process=False)


def _visible_cards(placement: Placement, attempt: Attempt, rank: int) -> tuple[Card, ...]:
    """Returns the cards that CUDA shows a rank, in order. NCCL needs to see all of the machine's that the run uses.

    Under Gloo a rank sees only its own, since Gloo's threads would each open a context on the first.
    """
    own = placement.card_of(rank)
    return (own,) if own and attempt.transport is Transport.GLOO else placement.cards


def _run(
    task: Task,
    placement: Placement,
    attempt: Attempt,
    number: int,
    ordinal: int | None,
    folder: Path,
    send: Callable[[str, Any], Any],
    own_process: bool = True,
) -> None:
    with Heartbeat(heartbeat_file(folder, number)) as heartbeat:
        rank = RankContext(
            number=number,
            placement=placement,
            attempt=attempt,
            cuda_ordinal=ordinal,
            meeting_file=folder / "meeting",
            heartbeat=heartbeat,
            send=send,
            own_process=own_process,
        )
        # Under --in-process, a signal that would have ended the launcher stops the rank in order instead.
        with handling(exiting_stop_signals(), lambda signal: rank.stop.set(128 + signal)):
            result = task.run(rank)
    if own_process:
        # Python drops its handlers as it exits, and a late signal would then make a finished rank look killed.
        ignore_stop_signals()
    if number == 0:
        send("result", result)
    if rank.stop.status:
        send("stopped", rank.stop.status)


@contextmanager
def _borrowing_process(variables: dict[str, str]) -> Iterator[None]:
    """Sets the variables for the block. Afterwards the environment and torch's settings are as they were."""
    with ExitStack() as undo:
        # Torch sets TORCHINDUCTOR_CACHE_DIR by itself when it is imported.
        for name in {*variables, "TORCHINDUCTOR_CACHE_DIR"} - set(os.environ):
            undo.callback(os.environ.pop, name, None)
        # The rank imports torch within `lasting_imports`, which freezes the garbage collector's objects.
        if not gc.get_freeze_count():
            undo.callback(gc.unfreeze)
        os.environ.update(variables)
        from torch_utils.settings import restoring_settings

        with restoring_settings():
            yield
