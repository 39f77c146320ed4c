"""Two torchrun nodes, on this machine."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

from tests.support import ROOT
from tests.support.commands import with_faults

# This is torchrun's own entry point. The garbage collector would make its imports take twice as long.
_TORCHRUN = """
from dnnlib.imports import lasting_imports
with lasting_imports():
    from torch.distributed.run import main
main()
"""


def on_two_nodes(tmp_path, common_flags, *nodes, meanwhile=lambda processes: None, faults=(), env=None, restarts=0):
    """Each node is (processes, flags). Returns each one's status and output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        processes = []
        for number, (count, flags) in enumerate(nodes):
            torchrun = (
                f"--nnodes 2 --node-rank {number} --nproc-per-node {count} --master-addr 127.0.0.1 --master-port {port}"
                f" --max-restarts {1 if faults else restarts}"
            )
            command = [
                sys.executable,
                "-c",
                _TORCHRUN,
                *torchrun.split(),
                "--",  # or the torchrun of 2.14 takes --p for a flag of its own
                "train.py",
                *common_flags,
                *flags.split(),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            pipes["env"] = os.environ | (with_faults(tmp_path, *faults) if faults else {}) | (env or {})
            processes.append(
                stack.enter_context(subprocess.Popen([*command, "--outdir", tmp_path / str(number)], cwd=ROOT, **pipes))
            )
            stack.callback(processes[-1].terminate)
        meanwhile(processes)
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]
