"""Makes sure, before launch, that the installed torch can run on the chosen cards.

With the wrong build torch.cuda.is_available() is true, and only the first kernel fails.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from dnnlib.errors import InputError, ReportedError
from dnnlib.text import first_few
from gpu_planner.cards.card import Card, visible_devices
from gpu_planner.cards.cuda import ask_cuda
from gpu_planner.torch_builds import has_code_for, suitable_build

# This runs in a child process, so that the launcher stays out of CUDA. None of it creates a context. The garbage
# collector is off because it slows the import of torch.
_PROBE_SCRIPT = """
import gc, json
gc.disable()
import torch
gc.freeze()
cuda = torch.version.cuda, torch.cuda.is_available(), torch.cuda.get_arch_list()
try:
    cudnn = torch.backends.cudnn.version() or 0, None
except RuntimeError as error:
    # Torch has loaded a cuDNN that does not suit it or the cards.
    cudnn = 0, str(error)
print(json.dumps([torch.__version__, *cuda, *cudnn]))
"""
_FIRST_CUDNN_FOR_TURING_ONLY = 91100
_TURING = (7, 5)


def check_torch(cards: Sequence[Card]) -> str | None:
    """Returns torch's version if it can run on the cards, or None without cards. Otherwise raises with the cure."""
    if not cards:
        return None
    visible = visible_devices(cards)
    cuda = ask_cuda(os.environ, visible)
    if cuda.error:
        raise InputError(
            f"CUDA cannot use {first_few(list(map(str, cards)))}: {cuda.error}. See whether nvidia-smi works."
        )
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": visible}
    answer = subprocess.run([sys.executable, "-c", _PROBE_SCRIPT], env=environment, capture_output=True, text=True)
    if answer.returncode:
        raise ReportedError(f"torch cannot be imported: {(answer.stderr.strip().splitlines() or ['it crashed'])[-1]}")
    version, cuda_version, starts, architectures, cudnn, cudnn_error = json.loads(answer.stdout.splitlines()[-1])

    capabilities = {card: cuda.cards[card.uuid] for card in cards if card.uuid in cuda.cards}
    lacking = [card for card, capability in capabilities.items() if not has_code_for(architectures, capability)]
    old = [str(card) for card, capability in capabilities.items() if capability < _TURING]
    # Older releases of torch do not check this themselves.
    if cudnn >= _FIRST_CUDNN_FOR_TURING_ONLY and old:
        cudnn_error = f"cuDNN {cudnn} has no code for {first_few(old)}."
    if starts and not lacking and not cudnn_error:
        return version
    if not cuda_version:
        problem = "was built without CUDA"
    elif not starts:
        problem = f"cannot start CUDA {cuda_version} on this driver"
    elif lacking:
        problem = "has no code for " + first_few(["{} (sm_{}{})".format(card, *capabilities[card]) for card in lacking])
    else:
        problem = f"cannot use the cuDNN that it loads: {cudnn_error.strip()}\nTake any other cuDNN off LD_LIBRARY_PATH"
    build = suitable_build(capabilities.values(), cuda.version)
    raise InputError(f"torch {version} {problem}. Install a build that suits these cards:\n    {build.install_line}")
