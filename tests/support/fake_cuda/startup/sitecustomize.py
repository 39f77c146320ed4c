"""Runs first in every Python process of a fake rig. It touches the project only to compute values, and to count."""

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[4]
_HOLLOW = bool(os.environ.get("FAKE_HOLLOW"))
_TIMED_SUMS_FROM = 1_000_000


def _start_computing(torch):
    from tests.support.fake_cuda import preloaded, values

    preloaded.computes.value = not _HOLLOW
    if not _HOLLOW:
        values.compute_from_now_on()
    # NCCL's ten minutes, shortened so that a test can outlast them.
    torch.distributed.distributed_c10d.default_pg_nccl_timeout = timedelta(seconds=2)


def _give_kernels_twins(module):
    from tests.support.fake_cuda.preloaded import announce_twin

    load = module.CudaBackend._load

    def load_with_twin(backend, call, launch):
        from tests.support.fake_cuda.twins import compile_for_host

        announce_twin(compile_for_host(module.cuda_source(call.source, call.dtype, launch.defines)), type(call))
        return load(backend, call, launch)

    module.CudaBackend._load = load_with_twin


def _with_values(function):
    """A hollow run still has to pass the project's checks of its kernels and links."""

    @functools.wraps(function)
    def computed(*arguments):
        from tests.support.fake_cuda import preloaded, values

        preloaded.computes.value = True
        try:
            with values.real_values:
                return function(*arguments)
        finally:
            preloaded.computes.value = False

    return computed


def _check_kernels_with_values(module):
    module._check = _with_values(module._check)


def _adapt_collectives(module):
    group = module.ProcessGroup
    if _HOLLOW:
        group.check_links = _with_values(group.check_links)
    time_sums = group.time_sums

    def uncounted(*arguments):
        """The number of timed sums depends on this machine's speed, so they must not shift the faults' numbers."""
        from tests.support.fake_cuda.preloaded import ledger

        counted, ledger.collectives = ledger.collectives, _TIMED_SUMS_FROM
        try:
            return time_sums(*arguments)
        finally:
            ledger.collectives = counted

    group.time_sums = uncounted


def _count_steps(module):
    """Adds a line for each step to the machine's file `steps`."""
    from tests.support.fake_cuda.preloaded import ledger

    step, cuda = module.Worker.step, sys.modules["torch"].cuda

    def counted(worker, request):
        line, before = {"rank": worker.rank.number, "step": worker.trainer.state.step}, ledger.counts()
        outcome = step(worker, request)
        line |= {name: count - before[name] for name, count in ledger.counts().items()}
        with open(Path(os.environ["FAKE_FOLDER"], "steps"), "a") as file:
            print(json.dumps(line | {"reserved_mib": cuda.max_memory_reserved() >> 20}), file=file)
        return outcome

    module.Worker.step = counted


class _AfterImport:
    """An import hook that calls a function with each of some modules, once it has been imported."""

    def __init__(self, hooks):
        self._hooks = hooks

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self._hooks else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_call(module):
                execute(module)
                if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
                    self._hooks[name](module)

            spec.loader.exec_module = execute_and_call
        return spec


_hooks = {
    "torch": _start_computing,
    "torch_utils.kernels.cuda": _give_kernels_twins,
    "torch_utils.collectives": _adapt_collectives,
}
if _HOLLOW:
    _hooks["torch_utils.ops.selfcheck"] = _check_kernels_with_values
    _hooks["training.worker.setup"] = _count_steps
# A hook on a module that has moved would never run, and the tests would go on without it. Python only prints an
# ordinary exception from this file, so the process is ended instead.
for _name in _hooks.keys() - {"torch"}:
    if not _ROOT.joinpath(*_name.split(".")).with_suffix(".py").is_file():
        print(f"{__file__} has a hook for {_name}, but there is no such module.", file=sys.stderr, flush=True)
        os._exit(1)
sys.meta_path.insert(0, _AfterImport(_hooks))
