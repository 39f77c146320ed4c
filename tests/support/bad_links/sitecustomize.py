"""Gives the ranks an "NCCL" that is Gloo with a fault, and makes the launcher try it for stand-ins too.

BAD_LINKS has the fault with peer-to-peer copies, and the one without: wrong, hangs, crashes or none.
"""

import gc
import os
import sys
import time

if sys.orig_argv[1:2] == ["-c"]:  # a rank
    gc.disable()  # The rank turns it on again after its own imports.
    import torch.distributed as dist

    _fault = os.environ["BAD_LINKS"].split()["NCCL_P2P_DISABLE" in os.environ]
    _start, _sum = dist.init_process_group, dist.all_reduce

    def _init_process_group(backend, device_id, **settings):
        faulty = backend == "nccl" and settings["rank"] == 1
        if faulty and _fault == "hangs":
            time.sleep(600)
        if faulty and _fault == "crashes":
            os.abort()
        if faulty and _fault == "wrong":
            dist.all_reduce = lambda tensor, **options: _sum(tensor.clone(), **options)
        _start("gloo", **settings)

    dist.init_process_group = _init_process_group
else:
    sys.path.insert(0, os.getcwd())
    from training.launch import launcher

    launcher._transports = lambda task, placement: list(launcher.Transport)
    launcher._LINK_SECONDS = 5 if "hangs" in os.environ["BAD_LINKS"] else 90
